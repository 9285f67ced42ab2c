"""A dataset in the files that another trainer reads: a module for each format. docs/export.md is the manual."""
