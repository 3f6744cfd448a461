"""The server's own records, beside the threads' logs."""
