"""What a server does, whatever protocol asks for it."""
