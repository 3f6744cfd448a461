"""Code that runs around a turn, a model call or a tool call."""
