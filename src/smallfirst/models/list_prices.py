"""The published prices of hosted models, from the data that genai-prices ships. Nothing is fetched."""

import os
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import groupby
from typing import Any

from smallfirst.core.model_signature import Signature
from smallfirst.core.prices import LongInput, OffPeak, Prices, Rates, TokenPrices
from smallfirst.core.progress import log
from smallfirst.core.spending import TIER_FIELDS

# Only their makers run these, so the name tells the price at any address. An open model may be the user's own.
CLOSED = re.compile(r"(gpt-\d|chatgpt-|o\d(-|$)|claude-|gemini-|grok-|text-embedding-)")
NAMES = {
    "per_million_input_tokens": "input_mtok",
    "per_million_output_tokens": "output_mtok",
    "per_million_cached_tokens": "cache_read_mtok",
    "per_million_cache_write_tokens": "cache_write_mtok",
    "per_million_cache_write_1h_tokens": "cache_write_1h_mtok",
}


def list_prices(signature: Signature) -> Prices | None:
    if not signature.server:
        return None
    named = os.environ.get("ANTHROPIC_BASE_URL" if signature.engine == "anthropic" else "OPENAI_BASE_URL")
    return list_prices_of(signature.model, signature.server.base_url or named)


@lru_cache(maxsize=1024)  # a gateway's clients name models too
def list_prices_of(model: str, address: str | None = None) -> Prices | None:
    listed = _listed(model, address)
    if not listed or re.search("transcribe|audio|realtime", model):
        return None  # audio has a price of its own, for tokens that a recording does not count apart
    midnight = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    by_hour = {half / 2: _rates(listed.get_prices(midnight + timedelta(hours=half / 2))) for half in range(48)}
    peak = max(by_hour.values(), key=lambda rates: rates.per_million_output_tokens)
    if not peak.per_million_input_tokens or not (peak.per_million_output_tokens or "embedding" in model):
        return None
    spans = ((rates, list(hours)) for rates, hours in groupby(by_hour, by_hour.__getitem__))
    off_peak = [OffPeak(start=hours[0], end=hours[-1] + 0.5, prices=rates) for rates, hours in spans if rates != peak]
    tiers = {
        variant.when[name]: rates
        for variant in listed.price_variants or ()
        for name in TIER_FIELDS
        if name in variant.when and (rates := _rates(listed.get_prices(midnight, variant.when))) != peak
    }
    prices = Prices(**dict(peak), tiers=tiers, off_peak=tuple(off_peak))
    log.info(
        f"{model} is priced at ${prices.per_million_input_tokens:g} for a million input tokens and "
        f"${prices.per_million_output_tokens:g} for output, as genai-prices lists it. Give others in models.toml."
    )
    return prices


def _rates(listed: Any) -> Rates:
    rates = {ours: rate for ours, theirs in NAMES.items() if (rate := getattr(listed, theirs, None)) is not None}
    base = {name: float(getattr(rate, "base", rate)) for name, rate in rates.items()}
    steps = {name: rate.tiers[0] for name, rate in rates.items() if getattr(rate, "tiers", None)}
    dearer = TokenPrices(**base | {name: float(step.price) for name, step in steps.items()})
    long_input = LongInput(above=min(step.start for step in steps.values()), prices=dearer) if steps else None
    return Rates(**base, long_input=long_input)


def _listed(model: str, address: str | None) -> Any:
    name = model.rpartition("/")[2].casefold()
    is_closed = CLOSED.match(name)
    if not is_closed and not (address or "").startswith("https:"):
        return None
    from genai_prices import Usage, calc_price

    with suppress(LookupError):
        if address:
            return calc_price(Usage(), model, provider_api_url=address).model
    with suppress(LookupError):
        if is_closed:
            return calc_price(Usage(), name).model
    return None
