"""The simulator's own price list, so that a mistake in turnmill's costs shows as a difference."""

import math

from msgspec import Struct

from turnmill.codec import Json

SEARCH_DOLLARS = 0.01


class Usage(Struct, frozen=True):
    """`input_tokens` leaves out cached tokens. `cache_write_tokens` includes the 1-hour writes."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_1h_tokens: int = 0
    web_searches: int = 0

    @property
    def all_input_tokens(self) -> int:
        return self.input_tokens + self.cache_read_tokens + self.cache_write_tokens


class Tariff(Struct, frozen=True):
    """Dollars per million tokens. A prompt over `long_prompt` tokens multiplies them all."""

    input: float
    output: float
    cache_read: float
    long_prompt: float = math.inf
    long_factor: float = 1


SONNET = Tariff(2, 10, 0.1)
TARIFFS = {
    "claude-sonnet-5-6": SONNET,
    "claude-haiku-5-5": Tariff(0.1, 0.5, 0.01, long_prompt=100_000, long_factor=5),
    "gpt-5": Tariff(1.25, 10, 0.125),
    "gpt-5-mini": Tariff(0.25, 2, 0.025),
}


def surcharge(reply: Json, body: Json, batched: bool) -> float:
    """Mark a reply as an account's own settings would, and return what multiplies its price.

    An Anthropic workspace keeps calls in the US, and an OpenAI project gives them priority.
    """
    if reply.get("type") == "message":
        reply["usage"]["inference_geo"] = geo = body.get("inference_geo", "us")
        return 1.1 if geo == "us" else 1
    if batched or body.get("service_tier", "auto") != "auto":
        return 1
    reply["service_tier"] = "priority"
    return 2


def cost(
    model: str, usage: Usage, batched: bool, regional: bool = False, factor: float = 1
) -> float:
    tariff = TARIFFS.get(model, SONNET)
    short_writes = usage.cache_write_tokens - usage.cache_write_1h_tokens
    dollars = (
        tariff.input * (usage.input_tokens + 1.25 * short_writes + 2 * usage.cache_write_1h_tokens)
        + tariff.cache_read * usage.cache_read_tokens
        + tariff.output * usage.output_tokens
    ) / 1e6
    if usage.all_input_tokens > tariff.long_prompt:
        dollars *= tariff.long_factor
    if regional:
        dollars *= 1.1
    return dollars * factor * (0.5 if batched else 1) + SEARCH_DOLLARS * usage.web_searches
