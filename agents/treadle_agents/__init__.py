"""Ready-made agents, built on Treadle's public API."""

NAMES: tuple[str, ...] = ()
