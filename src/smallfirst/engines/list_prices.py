"""The published prices of hosted models, from the data that genai-prices ships. Nothing is fetched."""

import os
import re
from contextlib import suppress
from functools import cache
from typing import Any

from smallfirst.core.prices import LongInput, Prices, TokenPrices
from smallfirst.core.progress import log
from smallfirst.core.signature import Signature

# Only their makers run these, so the name tells the price at any address. An open model may be the user's own.
CLOSED = re.compile(r"(gpt-\d|chatgpt-|o\d(-|$)|claude-|gemini-|grok-)")
NAMES = {
    "per_million_input_tokens": "input_mtok",
    "per_million_output_tokens": "output_mtok",
    "per_million_cached_tokens": "cache_read_mtok",
    "per_million_cache_write_tokens": "cache_write_mtok",
}


def list_prices(signature: Signature) -> Prices | None:
    if not signature.server:
        return None
    named = os.environ.get("ANTHROPIC_BASE_URL" if signature.engine == "anthropic" else "OPENAI_BASE_URL")
    return list_prices_of(signature.model, signature.server.base_url or named)


@cache
def list_prices_of(model: str, address: str | None = None) -> Prices | None:
    listed = _listed(model, address)
    # Audio has a price of its own, for tokens that a recording does not count apart.
    if not listed or not listed.input_mtok or not listed.output_mtok or re.search("transcribe|audio|realtime", model):
        return None
    rates = {ours: rate for ours, theirs in NAMES.items() if (rate := getattr(listed, theirs, None)) is not None}
    base = {name: float(getattr(rate, "base", rate)) for name, rate in rates.items()}
    tiers = {name: rate.tiers[0] for name, rate in rates.items() if getattr(rate, "tiers", None)}
    long_input = None
    if tiers:
        dearer = TokenPrices(**base | {name: float(tier.price) for name, tier in tiers.items()})
        long_input = LongInput(above=min(tier.start for tier in tiers.values()), prices=dearer)
    prices = Prices(**base, long_input=long_input)
    log.info(
        f"{model} is priced at ${prices.per_million_input_tokens:g} for a million input tokens and "
        f"${prices.per_million_output_tokens:g} for output, as genai-prices lists it. Give others in models.toml."
    )
    return prices


def _listed(model: str, address: str | None) -> Any:
    name = model.rpartition("/")[2].casefold()
    is_closed = CLOSED.match(name)
    if not is_closed and not (address or "").startswith("https:"):
        return None
    from genai_prices import Usage, calc_price

    with suppress(LookupError):
        if address:
            return calc_price(Usage(), model, provider_api_url=address).model_price
    with suppress(LookupError):
        if is_closed:
            return calc_price(Usage(), name).model_price
    return None
