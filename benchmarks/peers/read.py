"""One library serves shuffled batches of 32 rows of int64 ids, epoch after epoch.

read.py convert DRIVER FOLDER ROWS.npy    stores the rows in the library's own format
read.py time DRIVER FOLDER LENGTH WORKERS...    times each count of workers, and reports the fastest
"""

import functools
import itertools
import json
import re
import sys
import time
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

BATCH = 32
DERIVED = ["input_ids", "labels", "position_ids"]
WARM_UP_SECONDS, TIMED_SECONDS = 0.7, 3.0
Epochs = tuple[Iterable[Any], Callable[[Any], torch.Tensor]]  # A loader, and how to get the ids from its batch.


def _workers(count: int) -> dict[str, Any]:
    return {"num_workers": count, "persistent_workers": count > 0}


def read_train_io(folder: str, length: int, workers: int, **settings: Any) -> Epochs:
    from train_io import Loader

    loader = Loader(folder, batch_size=BATCH, num_workers=workers, **(settings or {"fields": ["input_ids"]}))
    return loader, lambda batch: batch["input_ids"]


def read_forever(folder: str, length: int, workers: int) -> Epochs:
    loader, ids_of = read_train_io(folder, length, workers)
    return loader.forever(), ids_of


def read_flattened(folder: str, length: int, workers: int) -> Epochs:
    loader, _ = read_train_io(folder, length, workers, flatten=True)
    return loader, lambda batch: batch["input_ids"].view(-1, length)


read_positions = functools.partial(read_train_io, fields=DERIVED)
read_positions_on_cuda = functools.partial(read_train_io, fields=DERIVED, device="cuda")


def read_webdataset(folder: str, length: int, workers: int) -> Epochs:
    from webdataset import WebDataset

    shards = sorted(map(str, Path(folder).glob("*.tar")))
    samples = WebDataset(shards, shardshuffle=100, empty_check=False, select_files=lambda name: "input_ids" in name)
    batches = samples.shuffle(1000).decode().to_tuple("input_ids.npy").batched(BATCH)
    return DataLoader(batches, batch_size=None, **_workers(workers)), lambda batch: batch[0]


def convert_litdata(folder: str, rows: np.ndarray) -> None:
    from litdata import TokensLoader
    from litdata.streaming import Cache

    cache = Cache(folder, chunk_size=rows.size // 8, item_loader=TokensLoader())
    for index, stretch in enumerate(np.array_split(rows, 32)):
        cache[index] = stretch.ravel()
    cache.done()
    cache.merge()


def read_litdata(folder: str, length: int, workers: int) -> Epochs:
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader

    rows = StreamingDataset(folder, item_loader=TokensLoader(block_size=length), shuffle=True)
    return StreamingDataLoader(rows, batch_size=BATCH, **_workers(workers)), lambda batch: batch


def _mosaic() -> Any:
    # Its ready-made image datasets import torchvision, which does not load beside every build of torch.
    sys.modules["streaming.vision"] = types.ModuleType("streaming.vision")
    import streaming

    return streaming


def convert_mosaic(folder: str, rows: np.ndarray) -> None:
    with _mosaic().MDSWriter(out=folder, columns={"input_ids": f"ndarray:uint16:{rows.shape[1]}"}) as writer:
        for row in rows:
            writer.write({"input_ids": row})


def read_mosaic(folder: str, length: int, workers: int) -> Epochs:
    rows = _mosaic().StreamingDataset(local=folder, batch_size=BATCH, shuffle=True)
    return DataLoader(rows, batch_size=BATCH, **_workers(workers)), lambda batch: batch["input_ids"]


def convert_datasets(folder: str, rows: np.ndarray) -> None:
    from datasets import Dataset, Features, List, Value

    features = Features({"input_ids": List(Value("uint16"), length=rows.shape[1])})
    Dataset.from_dict({"input_ids": rows}, features).save_to_disk(folder)


def read_datasets(folder: str, length: int, workers: int) -> Epochs:
    from datasets import load_from_disk

    rows = load_from_disk(folder).with_format("torch")
    # Asking for a whole batch at once spares splitting it into rows and stacking them again.
    batches = BatchSampler(RandomSampler(rows), BATCH, drop_last=False)
    return DataLoader(rows, sampler=batches, batch_size=None, **_workers(workers)), lambda batch: batch["input_ids"]


def _rate(batches: Iterator[torch.Tensor], length: int, seconds: float) -> float:
    rows, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        ids = next(batches).long()
        assert ids.shape[1] == length
        rows += len(ids)
    if ids.is_cuda:
        torch.cuda.synchronize()  # Queued work counts.
    return rows / (time.perf_counter() - start)


def _peak_megabytes() -> int:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 // 10**6


def fastest(driver: str, folder: str, length: int, worker_counts: list[int]) -> dict[str, int]:
    torch_alone, rates = _peak_megabytes(), {}
    for workers in worker_counts:
        loader, ids_of = globals()[f"read_{driver}"](folder, length, workers)
        batches = map(ids_of, itertools.chain.from_iterable(itertools.repeat(loader)))
        next(batches)
        _rate(batches, length, WARM_UP_SECONDS)
        rates[workers] = round(_rate(batches, length, TIMED_SECONDS))
        del loader, batches
    best = max(rates, key=rates.__getitem__)
    return {"rows a second": rates[best], "workers": best, "MB beyond torch": _peak_megabytes() - torch_alone}


if __name__ == "__main__":
    action, driver, folder, *rest = sys.argv[1:]
    if action == "convert":
        globals()[f"convert_{driver}"](folder, np.load(rest[0]))
    else:
        print("RESULT", json.dumps(fastest(driver, folder, int(rest[0]), list(map(int, rest[1:])))))
