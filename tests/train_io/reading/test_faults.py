"""An epoch is exact, or ends in an error that names the file."""

import errno
import itertools
import os
import pickle
import re
import shutil
import traceback
from collections import Counter

import pytest

from tests.support.proxy import Proxy
from tests.support.shards import write_counting
from tests.train_io.helpers import epoch_ids, real_ids
from train_io import DatasetError, Loader
from train_io.format.index import index_name
from train_io.format.manifest import read_manifest
from train_io.store.client import Client
from train_io.store.files import Store

SHARD = "train-000002.tar"


def through(proxy, url, **settings):
    return Loader(url, 8, storage_options=proxy.storage_options, **settings)


@pytest.mark.parametrize("fault", ["cut", "stall", "drop", 500, 503, "ignore_range", "flip"])
@pytest.mark.slow
def test_a_passing_fault_on_every_file_leaves_the_epoch_exact(uneven, upload, s3_server, fault):
    tries = Counter()

    def spoil_the_first_try(request):
        tries[request.method, request.path] += 1
        waits = fault == "stall" and not request.path.endswith(".tar")  # One second is enough.
        return fault if tries[request.method, request.path] == 1 and not waits else None

    with Proxy(s3_server, spoil_the_first_try) as proxy:
        if fault == "stall":  # Only then, as a slow answer would add a request to those that the tests count.
            proxy.storage_options["config_kwargs"] = {"read_timeout": 1}
        assert epoch_ids(through(proxy, upload(uneven))) == epoch_ids(Loader(uneven, 8))
    assert tries["GET", next(path for _, path in tries if path.endswith(SHARD))] >= 2


@pytest.mark.parametrize(
    ("fault", "requests", "message"),
    [
        ("flip", 3, "do not match their checksum"),
        (403, 1, "injected"),
        (400, 1, "injected"),
        (404, 1, "does not exist"),
    ],
)
def test_a_lasting_fault_names_the_shard_after_few_requests(uneven, upload, s3_server, fault, requests, message):
    url = upload(uneven)
    with Proxy(s3_server, lambda r: fault if r.method == "GET" and r.path.endswith(SHARD) else None) as proxy:
        with pytest.raises(DatasetError, match=f"{url}/{SHARD}.*{message}"):
            list(through(proxy, url, shuffle=False))
        assert len(proxy.requests("GET", SHARD)) == requests


@pytest.mark.parametrize(("fault", "message"), [("cut", ""), (500, ""), (503, ""), ("ignore_range", "support Range")])
def test_a_fault_that_outlasts_the_patience_names_the_shard_and_each_try_is_one_request(
    uneven, upload, s3_server, fault, message
):
    url = upload(uneven)
    with Proxy(s3_server, lambda r: fault if r.method == "GET" and r.path.endswith(SHARD) else None) as proxy:
        with pytest.raises(DatasetError, match=f"{url}/{SHARD}.*{message}") as caught:
            list(through(proxy, url, shuffle=False, patience=0.3))
        assert len(proxy.requests("GET", SHARD)) == int(re.search(r"tried (\d+) times", str(caught.value))[1])


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def index_of(folder):
    return folder / index_name(read_manifest(Store(folder)).shardlist[2].index)


DAMAGE = {
    "a flipped token": (lambda folder: flip(folder / SHARD, 9 * 1024 + 640), f"{SHARD} is damaged"),
    "a cut at a sample's end": (lambda folder: os.truncate(folder / SHARD, 200 * 1024), f"{SHARD}.*cut short"),
    "an empty shard": (lambda folder: os.truncate(folder / SHARD, 0), f"{SHARD}.*cut short"),
    "a missing shard": (lambda folder: (folder / SHARD).unlink(), f"{SHARD}: it does not exist"),
    "a swapped shard": (lambda folder: shutil.copy(folder / "train-000000.tar", folder / SHARD), f"{SHARD} is damaged"),
    "a flipped index": (lambda folder: flip(index_of(folder), 40), f"index of .*{SHARD} is damaged"),
    "an empty index": (lambda folder: os.truncate(index_of(folder), 0), f"index of .*{SHARD} is damaged"),
    "a missing index": (lambda folder: index_of(folder).unlink(), f"index of .*{SHARD} is missing"),
    "a flipped manifest": (lambda folder: flip(folder / "manifest.json", -200), "manifest.json is damaged"),
    "a cut manifest": (lambda folder: os.truncate(folder / "manifest.json", 500), "manifest.json is damaged"),
}


@pytest.mark.parametrize("place", ["disk", "s3"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_an_error_that_names_the_file(uneven, tmp_path, upload, damage, place):
    folder = shutil.copytree(uneven, tmp_path / "data")
    spoil, message = DAMAGE[damage]
    spoil(folder)
    with pytest.raises(DatasetError, match=message):
        list(Loader(folder if place == "disk" else upload(folder), 8))


@pytest.mark.usefixtures("small_windows")
def test_a_dataset_replaced_during_a_run_is_an_error_and_never_a_mixture(tmp_path):
    batches = iter(Loader(write_counting(tmp_path, [300, 300]), 4, shuffle_buffer=8))
    seen = real_ids(next(batches))
    write_counting(tmp_path, [300, 300], first=1000)
    with pytest.raises(DatasetError, match=r"train-00000.\.tar.*replaced"):
        for batch in batches:
            seen += real_ids(batch)
    assert max(seen) < 600


def test_after_an_error_the_state_resumes_where_the_consumer_was(tmp_path, small_windows):
    url = write_counting(tmp_path, [300, 300])
    loader, seen = Loader(url, 4, shuffle=False), []
    flip(url / "train-000001.tar", 640)
    with pytest.raises(DatasetError):
        seen += itertools.chain.from_iterable(map(real_ids, loader))
    flip(url / "train-000001.tar", 640)
    loader.load_state_dict(loader.state_dict())
    assert seen and seen + epoch_ids(loader) == list(range(600))


def test_a_missing_bucket_or_unknown_scheme_is_one_clear_error(s3_server):
    with pytest.raises(DatasetError, match=r"s3://no-such-bucket/data has no manifest\.json"):
        Loader("s3://no-such-bucket/data", 8)
    with pytest.raises(DatasetError, match=r"cannot read s4://a/manifest\.json: Protocol not known"):
        Loader("s4://a", 8)


@pytest.mark.parametrize(
    ("error", "passes"),
    [
        (OSError(errno.ENOSPC, "No space left"), False),
        (PermissionError("denied"), False),
        (TypeError("unexpected keyword"), False),
        (ConnectionResetError(), True),
        (TimeoutError(), True),
    ],
)
def test_only_passing_errors_are_tried_again(error, passes):
    calls = []

    def fail():
        calls.append(1)
        raise error

    with pytest.raises(DatasetError, match=r"cannot write x: \S"):
        Client("x", patience=0.05).retrying(fail, "write x")
    assert (len(calls) > 1) == passes


def test_no_secret_reaches_an_error_or_its_traceback():
    url = "https://me:" + "hunter2@127.0.0.1/x?Signature=" + "hunter2"

    def fail():
        raise PermissionError(f"refused {url}")

    with pytest.raises(DatasetError) as caught:
        Client(url).retrying(fail, f"read {url}")
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
