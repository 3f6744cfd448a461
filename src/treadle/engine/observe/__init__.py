"""What those who watch a run are told."""
