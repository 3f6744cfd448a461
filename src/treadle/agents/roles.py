"""Marks for the two kinds of node in an agent, by which a server knows them in any kind of agent."""


class AsksModel:
    """A node that adds a model's reply to the conversation."""

    @property
    def prompt_keys(self) -> frozenset[str]:
        """The state keys whose text its middleware gives the model as system text."""
        return frozenset()


class RunsTools:
    """A node that runs the calls of the conversation's last reply."""
