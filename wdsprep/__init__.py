"""Turn text into WebDataset tar shards."""

__version__ = "0.1.0"
