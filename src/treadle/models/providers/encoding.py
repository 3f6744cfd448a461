"""What the providers' encoders and decoders share."""

from treadle.models.json_schema import modernised
from treadle.models.profiles import Profile
from treadle.models.providers.connection import Sdk
from treadle.models.providers.draft import Json
from treadle.models.providers.schemas import strict_schema
from treadle.models.request import ModelRequest

OPENAI_SDK = Sdk(
    "openai",
    "OpenAI",
    "https://api.openai.com/v1",
    "OPENAI_API_KEY",
    "OPENAI_BASE_URL",
    ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_CUSTOM_HEADERS"),
    {},
)
OUTPUT_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_PRICED_TIERS = ("priority", "fast", "ultrafast", "flex", "batch")


def rename(settings: Json, new: str, *old: str) -> None:
    for name in old:
        if name in settings:
            settings[new] = settings.pop(name)


def nest(settings: Json, outer: str, inner: str, value: object) -> None:
    """Set `settings[outer][inner]`, keeping what the user put beside it."""
    if value is not None:
        settings[outer] = {**(settings.get(outer) or {}), inner: value}


def is_named(tool_choice: str | None) -> bool:
    return tool_choice not in (None, "auto", "none", "required")


def tier_of(word: object) -> str | None:
    """The tier that a reply names, unless it is one of the many words for the standard one."""
    return str(word) if word in _PRICED_TIERS else None


def openai_format(request: ModelRequest, profile: Profile) -> Json | None:
    if (output := request.response_format) is None:
        return None
    strict = strict_schema(output.schema, profile)
    return {"name": output.name, "schema": strict or modernised(output.schema), "strict": strict is not None}
