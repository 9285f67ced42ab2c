"""Embeddings. `text_models` and `image_models` describe a model, `towers` loads it, and `embedders` runs it."""
