"""A package, so that its tests share one browser and one set of servers."""
