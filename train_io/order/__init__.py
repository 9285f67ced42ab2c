"""Which row comes when, and a loader's saved state. Pure arithmetic, with no I/O."""
