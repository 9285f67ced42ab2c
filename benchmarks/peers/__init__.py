"""Drivers that run in the peers' own environments, so they import nothing of ours at the top."""
