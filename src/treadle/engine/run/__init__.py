"""Running a graph: the loop, and everything that enters or leaves it."""
