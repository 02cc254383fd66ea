"""Sets up a vendor's SDK with no retries, no telemetry and only the model's own credentials."""

import os
from typing import Any

import httpx2

from turnmill.codec import Json
from turnmill.providers.model import Model


class _Quiet:
    def platform_headers(self) -> dict[str, str]:
        """These describe the machine to the vendor, and are slow to merge into every request."""
        return {}


def open_sdk(model: Model, url: str, key: str | None, http: httpx2.AsyncClient) -> Any:
    settings: Json = {
        # Given no key at all, an SDK would look for the vendor's own.
        "api_key": key or "none",
        "base_url": url,
        "max_retries": 0,
        "timeout": None,
        "http_client": http,
    }
    if model.vendor == "anthropic":
        import anthropic

        class AsyncAnthropic(_Quiet, anthropic.AsyncAnthropic):
            pass

        headers = _withheld(model, key, anthropic.omit)
        return AsyncAnthropic(**settings, default_headers=headers, open_telemetry=False)

    import openai

    class AsyncOpenAI(_Quiet, openai.AsyncOpenAI):
        pass

    return AsyncOpenAI(**settings, default_headers=_withheld(model, key, openai.omit))


def request_options(model: Model, key: str | None, stream: bool) -> Json:
    """Each of these that is left out costs the SDK a deep copy of its default."""
    # llama.cpp closes the connection after a stream without saying so, and the next call is lost.
    headers: Json = {"Connection": "close"} if stream else {}
    if model.vendor == "openai" and not key:
        from openai import omit

        # This SDK goes without a key only if each request says so.
        headers["Authorization"] = omit
    return {"max_retries": 0, "timeout": None, "headers": headers, "params": {}}


def _withheld(model: Model, key: str | None, omit: Any) -> dict[str, Any]:
    """Headers that the environment holds for the vendor are not for a model's own host."""
    if not model.base_url:
        return {}
    custom = os.environ.get(f"{model.vendor.upper()}_CUSTOM_HEADERS", "").splitlines()
    names = [line.partition(":")[0].strip() for line in custom if ":" in line]
    if model.vendor == "openai":
        names += ["OpenAI-Organization", "OpenAI-Project"]
    return dict.fromkeys(names, omit) | {"Authorization": f"Bearer {key}" if key else omit}
