"""Files on a disk, on S3 or on the web: finding them, reading them, and waiting out an outage."""

DEFAULT_PATIENCE = 900.0  # The seconds that a store may fail before a job does. Here, so that --help imports no client.
