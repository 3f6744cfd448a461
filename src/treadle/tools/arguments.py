"""A tool whose arguments are described apart from its function. This loads pydantic: import it late."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from treadle.models.request import ToolSpec
from treadle.models.schema import describe_function, to_output_format


class GivenSchema:
    """Like `FunctionSchema`, from a pydantic class, a dataclass, a TypedDict or a JSON schema."""

    def __init__(self, fn: Callable[..., Any], name: str | None, description: str | None, shape: Any) -> None:
        own_name, own_description, self.injected = describe_function(fn)
        self.fn = fn
        self._format = to_output_format({"type": "object", **shape} if isinstance(shape, Mapping) else shape)
        parameters = {"properties": {}, **self._format.schema}
        parameters.pop("title", None)
        about = parameters.pop("description", "")
        self.spec = ToolSpec(name or own_name, description or own_description or about, parameters)

    def parse(self, arguments: str | Mapping[str, Any]) -> dict[str, Any]:
        from pydantic_core import to_jsonable_python

        text = arguments if isinstance(arguments, str) else json.dumps(to_jsonable_python(arguments))
        valid = self._format.parse(text)
        kwargs = dict(vars(valid) if hasattr(valid, "__dataclass_fields__") else valid)
        return {name: value for name, value in kwargs.items() if name not in self.injected}

    def bind(self, kwargs: Mapping[str, Any]) -> Callable[[], Any]:
        return partial(self.fn, **kwargs)
