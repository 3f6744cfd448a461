"""Tools for testing graphs and agents with no key and no network."""

from treadle.storage.log.export import export_thread
from treadle.testing.follower import Difference
from treadle.testing.replaying import Replay, assert_replays, replay
from treadle.testing.scripted import ScriptedModel

__all__ = ["Difference", "Replay", "ScriptedModel", "assert_replays", "export_thread", "replay"]
