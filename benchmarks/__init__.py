"""Treadle and LangGraph, side by side. Run `python -m benchmarks --help`."""
