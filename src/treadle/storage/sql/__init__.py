"""Connections to SQLite and PostgreSQL, which savers, stores and the server share."""
