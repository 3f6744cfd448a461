"""What a compiled graph is: its nodes, its state and its settings."""
