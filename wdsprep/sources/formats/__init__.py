"""From stored bytes to rows: one reader for each file format."""
