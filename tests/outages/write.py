"""Write each recipe in a process of its own, side by side. They are forks, which spares each its imports.

write.py SCRATCH RECIPE...
"""

import multiprocessing
import sys

import s3fs  # noqa: F401

from tests.outages import clock
from wdsprep.commands.write import write

if __name__ == "__main__":
    if not clock.IS_FULL_LENGTH:
        clock.shorten(setattr)
        clock.shorten_leases(setattr)
    settings, context = {"scratch": sys.argv[1], "workers": 1}, multiprocessing.get_context("fork")
    writers = [context.Process(target=write, args=(recipe,), kwargs=settings) for recipe in sys.argv[2:]]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    sys.exit(any(writer.exitcode for writer in writers))
