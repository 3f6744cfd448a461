"""What tokens cost, from the price list that ships in genai-prices."""

from treadle.messages import Usage
from treadle.models.profiles import profile_for

_NO_DEARER_THAN_STANDARD = (None, "flex", "batch")


def price_of(model: str | None, usage: Usage | None) -> float | None:
    """US dollars for this usage of `provider:name`. None means unknown, which is not the same as free."""
    profile, name = profile_for(model or ""), (model or "").partition(":")[2]
    if profile.free:
        return 0.0
    if usage is None or not name:
        return None
    import genai_prices

    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        cache_write_1h_tokens=usage.cache_write_1h_tokens,
        web_searches=usage.web_searches,
    )
    # Each seller has its own word for a tier.
    tier = dict.fromkeys(("service_tier", "speed", "processing"), usage.tier) if usage.tier else None
    name = name.rpartition("/")[2] if profile.seller else name
    try:
        price = genai_prices.calc_price(counts, name, provider_id=profile.seller, price_context=tier)
    except (LookupError, ValueError):  # A ValueError means that the counts contradict each other.
        return None
    listed = any(usage.tier in variant.when.values() for variant in price.model.price_variants or ())
    return float(price.total_price) if listed or usage.tier in _NO_DEARER_THAN_STANDARD else None
