"""Recipes: their keys, and reading them from YAML, dicts and flags."""
