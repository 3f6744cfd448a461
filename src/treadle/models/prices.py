"""What tokens cost, from the price list that ships in genai-prices."""

from treadle.messages import Usage

_FREE = ("local", "ollama")
_SELLERS = {"openai": "openai", "anthropic": "anthropic"}


def price_of(model: str | None, usage: Usage | None) -> float | None:
    """US dollars for this usage of `provider:name`. None means unknown, which is not the same as free."""
    provider, _, name = (model or "").partition(":")
    if provider in _FREE and not name.endswith("cloud"):
        return 0.0
    if usage is None or not name:
        return None
    import genai_prices

    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
    )
    try:
        return float(genai_prices.calc_price(counts, name, provider_id=_SELLERS.get(provider)).total_price)
    except (LookupError, ValueError):  # ValueError: the counts contradict each other.
        return None
