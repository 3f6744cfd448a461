"""The arguments of a server's tool. This loads pydantic: import it late.

The user cannot mend a server's schema, and the server checks its own arguments. So a reference or a pattern
that cannot be followed here is left to the server.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from referencing.exceptions import Unresolvable

from treadle.models.request import OutputFormat
from treadle.models.schema import to_output_format


def lenient_format(schema: Mapping[str, Any]) -> OutputFormat:
    strict = to_output_format(schema)

    def parse(text: str) -> Any:
        try:
            return strict.parse(text)
        except (Unresolvable, re.error):
            return json.loads(text)

    return replace(strict, parse=parse)
