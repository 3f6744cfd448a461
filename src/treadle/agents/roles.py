"""Marks for the two kinds of node in an agent, by which a server knows them in any kind of agent."""


class AsksModel:
    """A node that adds a model's reply to the conversation."""


class RunsTools:
    """A node that runs the calls of the conversation's last reply."""
