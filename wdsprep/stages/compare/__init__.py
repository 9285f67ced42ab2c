"""The stages that compare documents with each other: `dedup` and `decontaminate`."""
