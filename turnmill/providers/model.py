"""Which model to call, where, and at what price."""

import math
import os
import re
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from turnmill.codec import dumps
from turnmill.errors import DefinitionError
from turnmill.redaction import remember

DEFAULT_MODEL = "anthropic:claude-sonnet-5-6"

_VENDORS = {"anthropic": "anthropic", "openai": "openai", "openai-chat": "openai"}
_KEY_VARIABLES = {
    "anthropic": ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    "openai": ("OPENAI_API_KEY",),
}
# A long word with digits or capitals among its letters, or one that follows a prefix like `gsk_`.
_RANDOM = re.compile(
    r"(?=[^\W_]{16})[^\W_]*?(\d[A-Za-z]|[a-z][A-Z]{2})|^[a-z]{2,6}_(?=\w*[A-Z])[^\W_]{12}"
)
_RESERVED_OPTIONS = {
    "the conversation is built from the agent's prompts and the ledger": (
        "messages input system instructions prompt conversation previous_response_id store"
    ),
    "use the agent's tools": "tools tool_choice functions function_call",
    "use the agent's max_tokens": "max_tokens max_output_tokens max_completion_tokens",
    "each call takes one reply, and streams it when it is long": (
        "stream stream_options background n"
    ),
    "use the model's name": "model",
    "use Model(cache=...)": "cache_control prompt_cache_options",
}


class Price(Struct, frozen=True, kw_only=True):
    """Dollars per million tokens. Cached tokens cost the same as input unless stated."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        for field in self.__struct_fields__:
            value = getattr(self, field)
            if value is None and field.startswith("cache"):
                continue
            if not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise DefinitionError(
                    f"Price({field}={value!r}) is not a price. "
                    "Give dollars per million tokens, zero or more."
                )


class Model(Struct, frozen=True, omit_defaults=True):
    """A model named `format:name`, with what a bare name cannot say.

    It is stored with the batch, so it holds the name of a key's variable and never a key. With a
    `base_url` and no `api_key_env`, no key is sent: the provider's own key is not for other hosts.
    """

    name: str
    base_url: str | None = None
    api_key_env: str | None = None
    options: dict[str, Any] = {}
    price: Price | None = None
    context_window: int | None = None
    timeout: float | None = None
    cache: bool = True
    strict: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.format not in _VENDORS or not self.id.strip():
            raise DefinitionError(
                f"The model name {self.name!r} is not of the form format:name. Start it with "
                f"anthropic:, openai: or openai-chat:, as in {DEFAULT_MODEL!r}."
            )
        if self.base_url is not None:
            _check_url(self.base_url, f"The base_url of {self.name}")
        # The value is not quoted back: the usual mistake is to pass the key itself.
        if self.api_key_env is not None and not re.fullmatch(r"[A-Za-z_]\w*", self.api_key_env):
            raise DefinitionError(
                f"The api_key_env of {self.name} is not a variable's name. Put the key in an "
                "environment variable, and give that variable's name."
            )
        if not isinstance(self.price, Price | None):
            raise DefinitionError(f"The price of {self.name} must be Price(input=..., output=...).")
        for field, value in ("timeout", self.timeout), ("context_window", self.context_window):
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise DefinitionError(f"The {field} of {self.name} must be a number above zero.")
        self._check_options()

    def _check_options(self) -> None:
        for advice, names in _RESERVED_OPTIONS.items():
            for name in self.options.keys() & names.split():
                raise DefinitionError(f"{self.name} cannot take the option {name!r}: {advice}.")
        try:
            dumps(self.options)
        except TypeError as error:
            raise DefinitionError(f"The options of {self.name} must be JSON: {error}.") from None

    @property
    def format(self) -> str:
        return self.name.partition(":")[0]

    @property
    def id(self) -> str:
        """The name that the server knows."""
        return self.name.partition(":")[2]

    @property
    def vendor(self) -> str:
        """Whose SDK speaks this format."""
        return _VENDORS[self.format]

    @property
    def endpoint(self) -> str | None:
        """The base URL, from the model or the SDK's own variable. None is the vendor's API."""
        return self.base_url or os.environ.get(f"{self.vendor.upper()}_BASE_URL") or None


def api_key(model: Model) -> str | None:
    """The key to send, or None for a server that is called without one."""
    if model.base_url and not model.api_key_env:
        return None
    variables = (model.api_key_env,) if model.api_key_env else _KEY_VARIABLES[model.vendor]
    for variable in variables:
        if key := os.environ.get(variable, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise DefinitionError(
                    f"{variable} holds characters that no key has. Copy the key again."
                )
            remember(key)
            return key
    refuse_key_as_variable(model)
    raise DefinitionError(
        f"{model.name} needs a key, and {variables[0]} is not set. "
        "Export it, or put it in a .env file."
    )


def refuse_key_as_variable(model: Model) -> None:
    """Many keys could be a variable's name, but a name is made of words and a key is random."""
    name = model.api_key_env or ""
    if name not in os.environ and _RANDOM.search(name):
        raise DefinitionError(
            f"The api_key_env of {model.name} looks like a key, and no variable has that name. "
            "Put the key in an environment variable, and give that variable's name."
        )


def require_key(model: Model) -> None:
    """Refuse a model that this process's environment gives no way to call."""
    api_key(model)
    if not model.base_url and model.endpoint:
        _check_url(model.endpoint, f"{model.vendor.upper()}_BASE_URL")


def _check_url(url: str, what: str) -> None:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not url.isprintable():
        raise DefinitionError(f"{what} is not a URL such as http://127.0.0.1:8080/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise DefinitionError(
            f"{what} holds credentials or a query, which are not safe to store or log. "
            "Remove them, and name the key's variable with api_key_env."
        )
