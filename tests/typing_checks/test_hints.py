import inspect
from typing import get_type_hints

import treadle


def callables_in(value):
    yield value
    for name, member in inspect.getmembers_static(value) if inspect.isclass(value) else ():
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if inspect.isfunction(function) and (name in ("__init__", "__call__") or not name.startswith("_")):
            yield function


def test_every_public_callable_has_annotations_that_resolve():
    public = [getattr(treadle, name) for name in treadle.__all__]
    found = {each for v in public if inspect.isclass(v) or inspect.isfunction(v) for each in callables_in(v)}
    failures = []
    for each in found:
        try:
            get_type_hints(each)
        except Exception as error:
            failures.append(f"{each.__module__}.{each.__qualname__}: {error}")
    assert len(found) > 500
    assert not failures, "\n".join(sorted(failures))
