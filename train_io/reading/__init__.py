"""From row numbers to verified rows in memory. Nothing here imports torch."""
