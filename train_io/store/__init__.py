"""Files on a disk, on S3 or on the web: finding them, reading them, and waiting out an outage."""
