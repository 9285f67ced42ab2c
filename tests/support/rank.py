"""Runs one rank of a test's job, as `python -m tests.support.rank SCRIPT ...` or `... -m MODULE ...`.

One of gloo's threads may still be freeing a collective's tensors when a job ends, and needs the GIL for that. If its
group is freed under the GIL, as by DDP and by torch 2.6, the rank hangs. If Python is finalizing, the rank aborts.
So no group is ever freed here, and a job that has succeeded ends after its exit handlers, before Python finalizes.
"""

import atexit
import os
import runpy
import sys

has_succeeded = False
kept_groups = []


def keep_destroyed_groups():
    import torch.distributed as dist

    destroy = dist.destroy_process_group

    def keep_and_destroy(group=None):
        kept_groups.extend(dist.distributed_c10d._world.pg_map)
        destroy(group)

    dist.destroy_process_group = keep_and_destroy


def exit_if_succeeded():
    if has_succeeded:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


if __name__ == "__main__":
    atexit.register(exit_if_succeeded)  # The first handler runs last.
    keep_destroyed_groups()
    if sys.argv[1] == "-m":
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        del sys.argv[0]
        sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
        runpy.run_path(sys.argv[0], run_name="__main__")
    has_succeeded = True
