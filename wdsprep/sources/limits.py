"""Sizes that bound the memory and the time of reading. docs/sources.md states those that a user can meet."""

ROW_BYTES = 64 * 10**6
TOO_LONG = f"the row is longer than the limit of {ROW_BYTES // 10**6} MB"
TOO_LARGE = f"makes its row larger than the limit of {ROW_BYTES // 10**6} MB"
TOO_DEEP = "the row is nested deeper than the limit of about 900 levels"

READ_BYTES = 1 << 19  # Read and parsed at once. More would not fit a core's cache.
BATCH_BYTES, BATCH_ROWS = 4 << 20, 1 << 15  # Rendered and tokenized at once. Each batch pays to refill the caches.
SMALL_FILE_BYTES = 1 << 18  # Up to this size, a file is opened only once.
MAP_BATCH_BYTES, BLOB_BATCH_ROWS = 1 << 18, 128
FIRST_TRIAL_ROWS = 256

# How far into a file a column may first appear. A map function can be slow, so its search ends sooner.
COLUMN_SEARCH_BYTES = 256 * 10**6
COLUMN_SEARCH_MAPPED_ROWS = 10_000
TRUE_NAME_ROWS = 1000  # How far into a file a column named like `input?` may first appear.

HASHED_SOURCE_BYTES = 256 * 10**6  # A larger local source is known by its sizes and times.
PATTERN_NAMES = 10**6  # From the braces of one pattern.
