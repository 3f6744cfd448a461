"""The date and time."""

from datetime import datetime
from zoneinfo import ZoneInfo


def current_time(timezone: str = "") -> str:
    """The date and time now.

    Args:
        timezone: A name such as Europe/Oslo. Leave it out for local time.
    """
    try:
        zone = ZoneInfo(timezone) if timezone else None
    except (LookupError, ValueError, OSError):
        raise ValueError(f"There is no time zone {timezone!r}. Use a name such as Europe/Oslo.") from None
    return datetime.now().astimezone(zone).strftime("%A %Y-%m-%d %H:%M:%S %Z (UTC%z)")
