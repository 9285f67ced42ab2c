"""What a rank fetches, counted in bytes, with and without the cache."""

import itertools
import multiprocessing
import os
import shutil
import signal
import threading
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.planning import remote_stores, write_manifest
from tests.support.processes import wait_until
from tests.support.proxy import Proxy
from tests.support.shards import write_counting, write_dataset
from tests.train_io.helpers import epoch_ids
from train_io import DatasetError, Loader, Mix, stages
from train_io.dataset import Dataset
from train_io.loading import schedule
from train_io.reading import blocks
from train_io.store.files import Store

ROWS, ROW_BYTES = 6000, 5120


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """30 MB, in blocks of the full size."""
    return write_counting(tmp_path_factory.mktemp("large"), [2500, 900, 2600], length=1024)


@pytest.fixture
def fetched(monkeypatch):
    """The size of each read from a local shard."""
    sizes, read_into = [], Store.read_into

    def counting(store, name, start, buffer):
        sizes.append(len(buffer))
        read_into(store, name, start, buffer)

    monkeypatch.setattr(Store, "read_into", counting)
    return sizes


@pytest.mark.parametrize(
    ("batch_size", "world_size", "shuffle_buffer"),
    [(2, 2, None), (2, 3, 12), (8, 3, 600), (1, 16, None), (100, 3, None)],
)
def test_a_rank_reads_little_more_than_its_share(large, fetched, batch_size, world_size, shuffle_buffer):
    for rank in range(world_size):
        fetched.clear()
        epoch_ids(Loader(large, batch_size, rank=rank, world_size=world_size, shuffle_buffer=shuffle_buffer))
        assert 0.99 <= sum(fetched) / (ROWS * ROW_BYTES / world_size) <= 1.3


def test_a_rank_of_a_mix_reads_little_more_than_its_share(large, tmp_path, fetched):
    mix = Mix({large: 5, write_counting(tmp_path, [1200], length=1024): 1}, 7200)
    for rank in range(3):
        fetched.clear()
        epoch_ids(Loader(mix, 8, rank=rank, world_size=3))
        assert 0.99 <= sum(fetched) / (2400 * ROW_BYTES) <= 1.3


def test_from_s3_a_rank_fetches_its_share_in_few_requests_and_a_resume_seeks(large, upload, s3_server):
    url, buffer = upload(large), 400
    with Proxy(s3_server) as proxy:
        settings = {"shuffle_buffer": buffer, "storage_options": proxy.storage_options}
        epoch_ids(Loader(url, 4, rank=1, world_size=3, **settings))
        assert 0.99 <= proxy.bytes_down() / (ROWS * ROW_BYTES / 3) <= 1.3
        assert len(proxy.requests("GET", ".tar")) <= 8
        proxy.log.clear()
        stopped, resumed = Loader(large, 12, shuffle_buffer=buffer), Loader(url, 12, **settings)
        for _ in itertools.islice(stopped, 450):
            pass
        resumed.load_state_dict(stopped.state_dict())
        assert len(epoch_ids(resumed)) == ROWS // 10
        assert proxy.bytes_down() <= (ROWS // 10 + buffer) * ROW_BYTES


def test_the_first_batch_waits_for_one_window_and_reads_at_most_two(large, fetched):
    next(iter(Loader(large, 4)))
    assert sum(fetched) < 2.2 * 4 * schedule.LANE_BYTES


def test_two_windows_are_in_memory_at_once_and_a_kept_batch_holds_none(tmp_path, monkeypatch):
    window = 2 << 20
    monkeypatch.setattr(schedule, "WINDOW_BYTES", window)
    monkeypatch.setattr(stages, "CHUNK_BYTES", 32 << 10)
    monkeypatch.setattr("train_io.reading.reader.LOCAL_RANGE_BYTES", 64 << 10)
    url = write_dataset(tmp_path, {"clip": np.ones((1000, 4096), np.float32)})
    loader = Loader(url, 2, fields=["clip", "__index__"], shuffle=False)
    tracemalloc.start()
    try:
        kept = list(itertools.islice(loader, 0, None, 70))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(kept) == 8 and 1.5 * window < peak < 2.8 * window


def test_indexes_are_read_once_while_they_are_few_and_let_go_when_they_are_many(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "SPARE_INDEXES", 2)
    dataset, read, names = Dataset(write_counting(tmp_path, [1] * 4)), Store.read, []
    monkeypatch.setattr(Store, "read", lambda store, name, *rest: names.append(name) or read(store, name, *rest))
    for row in (0, 1, 2, 0, 1, 2):
        dataset.row(row)
    assert len(names) == 3
    assert [dataset.row(row)["input_ids"][0] for row in (3, 0)] == [3, 0] and len(names) == 5


def test_from_s3_the_first_window_is_small_and_later_ones_grow(tmp_path):
    def megabytes(batch_size):
        with remote_stores():
            windows = Loader(write_manifest(tmp_path, 10**6), batch_size).pipeline().pipeline[0]()
        return [round((window.stop - window.start) * ROW_BYTES / 1e6) for window in itertools.islice(windows, 5)]

    assert megabytes(32) == [33, 67, 134, 267, 267]
    assert megabytes(128) == [1, 133, 267, 267, 267]  # Where even a buffer is large, the first step comes alone.


@pytest.mark.parametrize("workers", [0, 2])
def test_a_quick_start_changes_no_batch(large, monkeypatch, workers):
    expected = epoch_ids(Loader(large, 4))
    monkeypatch.setattr(schedule, "FIRST_WINDOW_BYTES", 1)
    monkeypatch.setattr(schedule, "FIRST_WAIT_BYTES", 1)
    monkeypatch.setattr(schedule, "LANE_BYTES", 4 << 20)
    assert epoch_ids(Loader(large, 4, num_workers=workers)) == expected


def test_a_mix_opens_its_datasets_at_once_with_one_request_each(tmp_path, upload, s3_server):
    for number in range(9):
        write_counting(tmp_path / str(number), [1], first=number)
    url, all_asked = upload(tmp_path), threading.Barrier(8, timeout=30)

    def hold_until_all_have_asked(request):
        if not request.path.endswith("/0/manifest.json"):
            all_asked.wait()

    with Proxy(s3_server, hold_until_all_have_asked) as proxy:
        Loader(Mix({f"{url}/{number}": 1 for number in range(9)}, 9), 3, storage_options=proxy.storage_options)
        assert len(proxy.log) == 9


def with_pid(_):
    return {"pid": os.getpid()}


@pytest.mark.parametrize(("batch_size", "shuffle"), [(8, True), (1, True), (8, False)])
@pytest.mark.slow
def test_workers_share_the_reading_evenly_and_read_little_twice(large, upload, s3_server, batch_size, shuffle):
    with Proxy(s3_server) as proxy:
        settings = {"shuffle": shuffle, "sample_transform": with_pid, "storage_options": proxy.storage_options}
        loader = Loader(upload(large), batch_size, num_workers=2, **settings)
        rows = Counter(pid for batch in loader for pid in batch["pid"].tolist())
        assert len(rows) == 2 and min(rows.values()) > 0.45 * ROWS
        assert 0.99 <= proxy.bytes_down() / (ROWS * ROW_BYTES) <= 1.15


def test_one_cache_serves_every_rank_epoch_and_copy_of_a_dataset(uneven, upload, s3_server, tmp_path):
    url = upload(uneven)
    with Proxy(s3_server) as proxy, ThreadPoolExecutor(3) as ranks:
        settings = {"cache_dir": tmp_path / "cache", "storage_options": proxy.storage_options}
        list(ranks.map(lambda rank: epoch_ids(Loader(url, 4, rank=rank, world_size=3, **settings)), range(3)))
        assert proxy.bytes_down(".tar") >= 1003 * 1024
        proxy.log.clear()
        assert epoch_ids(Loader(url, 8, seed=1, num_workers=2, **settings)) == epoch_ids(Loader(uneven, 8, seed=1))
        assert not proxy.requests("GET", ".tar")
    copy = shutil.copytree(uneven, tmp_path / "copy", ignore=shutil.ignore_patterns("*.tar"))
    assert len(epoch_ids(Loader(copy, 8, cache_dir=tmp_path / "cache"))) == 1003


def test_datasets_share_a_cache_without_evicting_or_standing_for_each_other(tmp_path, fetched):
    for _ in range(2):
        fetched.clear()
        for first in (0, 100):
            url = write_counting(tmp_path / "data", [50], first=first)
            loader = Loader(url, 8, cache_dir=tmp_path / "cache", cache_size=110 << 10)
            assert sorted(epoch_ids(loader)) == list(range(first, first + 50))
    assert not fetched


@pytest.mark.parametrize("size", [100, 50_000])
def test_a_cache_smaller_than_a_shard_works_stays_bounded_and_deletes_nothing(uneven, tmp_path, size):
    folder = shutil.copytree(uneven, tmp_path / "data")
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    epoch_ids(Loader(folder, 8, cache_dir=folder))
    loader, plain = Loader(folder, 8, cache_dir=folder, cache_size=size), Loader(uneven, 8)
    assert [epoch_ids(loader), epoch_ids(loader)] == [epoch_ids(plain), epoch_ids(plain)]
    assert all(path.read_bytes() == content for path, content in before.items())
    assert sum(path.stat().st_size for path in folder.iterdir() if path.is_file() and path not in before) < size + 100


def test_a_damaged_cache_costs_only_the_damaged_blocks(uneven, tmp_path, fetched):
    expected = epoch_ids(Loader(uneven, 8, cache_dir=tmp_path))
    with open(tmp_path / "train_io-cache.blocks", "r+b") as ring:
        ring.seek(100 * 1024 + 640)
        ring.write(b"wrong")
    fetched.clear()
    assert [epoch_ids(Loader(uneven, 8, cache_dir=tmp_path)) for _ in range(2)] == [expected] * 2
    assert len(fetched) == 1 and fetched[0] < 10_000


def churn(url, cache):
    for _ in Loader(url, 8, cache_dir=cache, cache_size=300_000, seed=1).forever():
        pass


@pytest.mark.usefixtures("small_windows")
def test_a_cache_survives_a_process_that_overwrites_it_and_is_killed(uneven, tmp_path):
    expected = epoch_ids(Loader(uneven, 8))
    rival = multiprocessing.get_context("fork").Process(target=churn, args=(uneven, tmp_path))
    rival.start()
    try:
        wait_until(
            lambda: sum(path.stat().st_size for path in tmp_path.iterdir()) > 200_000, "the rival to fill the cache"
        )
        for _ in range(3):
            assert epoch_ids(Loader(uneven, 8, cache_dir=tmp_path, cache_size=300_000)) == expected
    finally:
        os.kill(rival.pid, signal.SIGKILL)
        rival.join()
    assert epoch_ids(Loader(uneven, 8, cache_dir=tmp_path, cache_size=300_000)) == expected


def test_a_cache_that_cannot_be_made_is_named(uneven):
    with pytest.raises(DatasetError, match=r"cannot use cache_dir=.*manifest\.json"):
        Loader(uneven, 8, cache_dir=uneven / "manifest.json")
