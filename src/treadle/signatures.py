"""Reading signatures and annotations without failing on a name that exists only for type checkers.

From Python 3.14, annotations are evaluated when they are first read, so `inspect.signature(fn)` and
`fn.__annotations__` raise NameError for a name that was imported under `TYPE_CHECKING`. Here such an
annotation comes back as text, or with a `ForwardRef` inside it, as a quoted one does on any version.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format, ForwardRef, get_annotations

    def signature(fn: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
        found = inspect.signature(fn, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF)
        return found.replace(
            parameters=[
                each.replace(annotation=_text(each.annotation)) for each in found.parameters.values()
            ],
            return_annotation=_text(found.return_annotation),
        )

    def annotations_of(owner: Any) -> dict[str, Any]:
        return {name: _text(hint) for name, hint in get_annotations(owner, format=Format.FORWARDREF).items()}

    def _text(hint: Any) -> Any:
        return hint.__forward_arg__ if isinstance(hint, ForwardRef) else hint

else:
    signature = inspect.signature
    annotations_of = inspect.get_annotations
