"""A thread as an append-only log of records: reading it, writing it and keeping it tidy."""
