"""Where and how the stages' tasks run."""
