"""From rows to the texts of documents: `map`, `clean` and the templates."""
