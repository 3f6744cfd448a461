"""The superstep loop. It knows nothing of builders or of LLMs."""
