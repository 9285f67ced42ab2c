"""Blobs: the images, arrays and other files of a row. They are checked when they are found, and fetched at the end."""
