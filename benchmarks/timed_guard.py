"""`write RECIPE --workers N`, which then prints the CPU seconds that the workers spent in each part of tokenizing."""

import json
import multiprocessing
import sys
import time
from typing import Any

import wdsprep
from wdsprep.cli import tune_process
from wdsprep.tokenizing.checks import ByteLevelChecksums, SpotCheck
from wdsprep.tokenizing.gigatoken import Gigatoken
from wdsprep.tokenizing.guard import GuardedGigatoken

PARTS = {
    "guarded": (GuardedGigatoken, "_encode"),  # It includes the others.
    "unguarded": (Gigatoken, "encode"),
    "checksum": (ByteLevelChecksums, "check"),
    "sample": (SpotCheck, "wrong_row"),
}


def timed(owner: type, name: str) -> Any:
    """A sum that forked workers share."""
    seconds, method = multiprocessing.Value("d"), getattr(owner, name)

    def timing(*arguments: Any) -> Any:
        start = time.thread_time()
        result = method(*arguments)
        spent = time.thread_time() - start
        with seconds.get_lock():
            seconds.value += spent
        return result

    setattr(owner, name, timing)
    return seconds


if __name__ == "__main__":
    sums = {part: timed(*method) for part, method in PARTS.items()}
    _, recipe, _, workers = sys.argv[1:]
    tune_process()
    wdsprep.write(recipe, workers=int(workers))
    print("RESULT", json.dumps({part: seconds.value for part, seconds in sums.items()}))
