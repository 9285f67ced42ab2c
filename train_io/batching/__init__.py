"""From rows in memory to batches of tensors."""
