"""Threads as append-only logs, and memory across threads."""
