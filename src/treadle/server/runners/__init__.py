"""Where accepted runs are executed: in the server's process, or by a fleet of workers."""
