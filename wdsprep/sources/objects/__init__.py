"""A source's `rows`. The driver copies them to Arrow files in scratch, which tasks read like any others."""
