"""Single samples, for people who compose their own WebDataset pipelines."""

import contextlib
import functools
import os
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import webdataset
from webdataset.tariterators import group_by_keys, tar_file_expander

from train_io.errors import DatasetError, NotFoundError, whole_number
from train_io.loading.corpus import Corpus
from train_io.loading.mix import Mix, require_same_models
from train_io.loading.ranks import find_rank
from train_io.loading.schedule import Schedule, Window
from train_io.order.shuffle import make_key, permutations
from train_io.reading.cache import DEFAULT_CACHE_BYTES, Cache
from train_io.reading.codecs import Codec
from train_io.reading.columns import Rows
from train_io.reading.reader import Reader
from train_io.stages import FluidPipeline, Read, Shuffle, SplitByNode, SplitByWorker
from train_io.store import DEFAULT_PATIENCE
from train_io.store.client import Client
from train_io.store.files import open_file, read_range
from train_io.store.filesystems import is_local, store_of
from train_io.store.patterns import Pattern, expand

Sample = dict[str, Any]
PLAIN_SHUFFLE_BUFFER = 1000


class Pipeline(FluidPipeline):
    """A pipeline whose order follows an epoch."""

    def __init__(self, epoch: torch.Tensor, *stages: Any) -> None:
        super().__init__(*stages)
        self._epoch = epoch

    def set_epoch(self, epoch: int) -> None:
        """Call it before each epoch. The number is in shared memory, so it reaches persistent workers."""
        self._epoch.fill_(whole_number("epoch", epoch, 0))


def pipeline(
    url: Pattern | Mix,
    batch_size: int = 1,
    *,
    split: str = "train",
    shuffle: bool = True,
    seed: int = 0,
    shuffle_buffer: int | None = None,
    drop_last: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int = DEFAULT_CACHE_BYTES,
    storage_options: Mapping[str, Any] | None = None,
    patience: float = DEFAULT_PATIENCE,
) -> Pipeline:
    """One rank's samples, undecoded as in stock webdataset. `url` is a dataset, a Mix, or a pattern of any tars.

    A dataset's samples come once each, and make as many batches of `batch_size` on every rank. Tars that a pattern
    names have no manifest, so they are split by whole shards and not verified.

    >>> pipeline("s3://corpora/web", batch_size=32).decode().to_tuple("input_ids.npy").batched(32)
    """
    rank, world_size = find_rank(rank, world_size)
    epoch = torch.zeros((), dtype=torch.int64).share_memory_()
    if not isinstance(url, Mix) and _is_pattern(url):
        if cache_dir is not None or drop_last:
            raise ValueError("cache_dir and drop_last need a manifest. Run `wdsprep index` on the tars.")
        urls = expand(url, storage_options, patience)
        if len(urls) < world_size:
            raise DatasetError(
                f"{len(urls)} shards cannot feed {world_size} ranks. Run `wdsprep index`, so that ranks can share them."
            )
        seed = whole_number("seed", seed, 0)
        return Pipeline(
            epoch,
            _Shards(urls, epoch, seed if shuffle else None, rank, world_size),
            SplitByWorker(),
            _ReadTars(urls, storage_options, patience),
            _ShuffleSamples(shuffle_buffer or PLAIN_SHUFFLE_BUFFER, epoch, seed, rank) if shuffle else None,
        )
    corpus = Corpus(url, split, storage_options, patience)
    require_same_models(corpus.datasets, corpus.codec.stored)
    schedule = Schedule(corpus, batch_size, world_size, None, shuffle, seed, shuffle_buffer, drop_last, evens_out=False)
    cache = None if cache_dir is None else Cache(cache_dir, whole_number("cache_size", cache_size, 1))
    return Pipeline(
        epoch,
        functools.partial(_windows, schedule, epoch),
        SplitByNode(schedule, rank),
        SplitByWorker(),
        Read(Reader(corpus.datasets, corpus.codec.stored_columns(), cache)),
        Shuffle(),
        ToSamples(corpus.codec),
    )


def _is_pattern(url: Pattern) -> bool:
    if not isinstance(url, str | os.PathLike):
        return True
    url = os.fspath(url)
    return not os.path.isdir(url) and (url.endswith((".tar", ".tar.gz", ".tgz")) or "{" in url or "*" in url)


def _windows(schedule: Schedule, epoch: torch.Tensor) -> Iterator[Window]:
    number = int(epoch)
    return schedule.windows(schedule.start_of(number, schedule.first), quick_start=number == 0)


@dataclass
class ToSamples:
    """The last stage of `pipeline`: each row as the members that it would have without `group`."""

    codec: Codec

    def __call__(self, chunks: Iterable[Rows]) -> Iterator[Sample]:
        for chunk in chunks:
            numbers, valid = chunk.columns["__index__"].tolist(), chunk.valid.tolist()
            for row, number in enumerate(numbers):
                yield self.codec.sample(chunk.columns, row) | {"__index__": number, "__valid__": valid[row]}


@dataclass
class _Shards:
    """One rank's whole shards. They are permuted before the split, so a rank gets others in each epoch."""

    urls: list[str]
    epoch: torch.Tensor
    seed: int | None
    rank: int
    world_size: int

    def __call__(self) -> Iterator[str]:
        urls = self.urls
        if self.seed is not None:
            urls = [urls[number] for number in permutations(make_key(self.seed, int(self.epoch)), len(urls))[0]]
        return iter(urls[self.rank :: self.world_size])


class _ReadTars:
    """The samples of whole tars, which are some of `urls`."""

    def __init__(self, urls: list[str], options: Mapping[str, Any] | None, patience: float) -> None:
        self._clients: dict[str, Client] = {}
        for url in urls:
            store = store_of(url)
            if store not in self._clients:
                self._clients[store] = Client(url, options, patience)
                # Workers start anew with each epoch. Once the store has answered here, they too wait out an outage.
                if not is_local(url):
                    with contextlib.suppress(NotFoundError):
                        read_range(self._clients[store], url, None, 1)

    def __call__(self, urls: Iterable[str]) -> Iterator[Sample]:
        for url in urls:
            with open_file(self._clients[store_of(url)], url) as stream:
                try:
                    yield from group_by_keys(tar_file_expander([{"url": url, "stream": stream}]))
                except DatasetError as error:
                    error.args = error.args[:1]  # webdataset has added the stream's repr.
                    raise
                except Exception as error:
                    raise DatasetError(f"cannot read {url}: {error}") from error


@dataclass
class _ShuffleSamples:
    size: int
    epoch: torch.Tensor
    seed: int
    rank: int

    def __call__(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        worker = torch.utils.data.get_worker_info()
        key = make_key(self.seed, int(self.epoch), self.rank, worker.id if worker else 0)
        return webdataset.shuffle(self.size, initial=self.size, rng=random.Random(int(key[0])))(samples)
