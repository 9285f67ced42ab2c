"""Runs one rank of a test's job, as `python -m tests.support.rank SCRIPT ...` or `... -m MODULE ...`.

gloo's threads outlive `destroy_process_group` if anything still holds the group, as a device mesh does, and so do the
default arguments of torch.distributed.nn. One that frees a tensor while Python is finalizing aborts the process, even
after a barrier. So a job that has succeeded ends after its exit handlers, and before Python finalizes.
"""

import atexit
import os
import runpy
import sys

has_succeeded = False


def exit_if_succeeded():
    if has_succeeded:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


if __name__ == "__main__":
    atexit.register(exit_if_succeeded)  # The first handler runs last.
    if sys.argv[1] == "-m":
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        del sys.argv[0]
        sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
        runpy.run_path(sys.argv[0], run_name="__main__")
    has_succeeded = True
