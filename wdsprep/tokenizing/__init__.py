"""Text to the ids that AutoTokenizer gives."""
