"""A loader's parts: its data, its schedule of steps, its workers, and how far it has come."""
