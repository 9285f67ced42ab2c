"""The stored format, shared by the writer and the loader. docs/architecture.md describes it."""
