"""The server's log. Errors quote users and models, whose text must not drive the operator's terminal."""

import logging
import re
import traceback
from uuid import uuid4

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def _make_harmless(record: logging.LogRecord) -> bool:
    """Spell out control characters, and indent further lines so that none can pass for a record."""
    text = record.getMessage()
    if record.exc_info and record.exc_info[1] is not None:
        text += "\n" + "".join(traceback.format_exception(record.exc_info[1])).rstrip()
    record.msg = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text).replace("\n", "\n    ")
    record.args, record.exc_info = (), None
    return True


logger = logging.getLogger("treadle.server")
logger.addFilter(_make_harmless)


def report(what: str, error: BaseException) -> str:
    """Log an error that is no run's, and give the id by which a caller can ask about it."""
    error_id = str(uuid4())
    logger.error("%s (error id %s): %.2000r", what, error_id, error, exc_info=error)
    return error_id
