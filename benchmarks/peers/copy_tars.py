"""Stock webdataset copies tars, a process a core: `copy_tars.py OUTPUT CORES TAR...`. It does not shuffle."""

import functools
import json
import multiprocessing
import sys
from pathlib import Path

import webdataset


def copy(output: Path, tars: list[str]) -> int:
    with webdataset.ShardWriter(f"{output}/{Path(tars[0]).stem}-%05d.tar", maxsize=256e6, verbose=0) as sink:
        for sample in webdataset.WebDataset(tars, shardshuffle=False):
            sink.write(sample)
        return sink.total


if __name__ == "__main__":
    output, cores, *tars = sys.argv[1:]
    Path(output).mkdir()
    shares = [tars[start :: int(cores)] for start in range(min(int(cores), len(tars)))]
    with multiprocessing.get_context("fork").Pool(len(shares)) as pool:
        rows = pool.map(functools.partial(copy, Path(output)), shares)
    print("RESULT", json.dumps({"rows": sum(rows)}))
