"""From patterns and Hub names to files, and their stored bytes."""
