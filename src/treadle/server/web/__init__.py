"""What all protocols share of HTTP: who may call, reading bodies, and writing responses."""
