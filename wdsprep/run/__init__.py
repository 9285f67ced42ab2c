"""A write, as stages of pure tasks: read, dedup, limit, arrange, embed, shards. docs/architecture.md has the map."""
