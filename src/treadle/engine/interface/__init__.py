"""What the engine declares to the code above it. `treadle.graph` exports all of it."""
