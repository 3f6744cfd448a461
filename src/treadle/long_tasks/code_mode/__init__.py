"""Code mode: the model writes Python that calls its tools."""

from treadle.long_tasks.code_mode.middleware import CodeMode

__all__ = ["CodeMode"]
