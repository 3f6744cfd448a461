"""Translations between one kind of client and the service. None imports another."""
