"""Text embeddings: `models` says what a model is, `towers` loads it, and `embedder` runs it in batches."""
