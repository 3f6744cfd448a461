"""How the SQL savers keep inboxes at no cost to threads that get no letters.

Letters are rows of `treadle_inbox`. Each also adds a "+" to the `status` in its thread's row, in the same
commit. A run writes that row anyway, so it learns of letters without another statement. And as posting and
freeing a thread both change the row, either the run sees the letter or the sender sees that none is left.
"""

PLAIN_STATUS = "rtrim(status, '+')"
PLUSES = "substr({0}, length(rtrim({0}, '+')) + 1)"
"""The end of a status column, which a new status must keep."""
HAS_LETTERS = f"status != {PLAIN_STATUS}"
