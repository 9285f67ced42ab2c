"""The stages of a write. `run.py` lists them in order."""
