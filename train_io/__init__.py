"""Stream WebDataset shards into training jobs."""
