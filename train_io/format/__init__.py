"""The stored format, shared by the writer and the loader. docs/format.md describes it."""
