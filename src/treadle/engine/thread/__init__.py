"""A thread as the engine sees it: checkpoints and their jobs, to and from the log."""
