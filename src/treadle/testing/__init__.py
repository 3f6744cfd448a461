"""Tools for testing graphs and agents with no key and no network."""

from treadle.testing.scripted import ScriptedModel

__all__ = ["ScriptedModel"]
