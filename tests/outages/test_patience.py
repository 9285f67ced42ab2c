"""Which faults are waited out, and for how long."""

import gc
import math
import os
import pickle
import random
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

import wdsprep
from tests.outages.support import Outage, on_a_tar
from tests.support.processes import free_port
from tests.support.proxy import Proxy
from tests.train_io.helpers import epoch_ids
from train_io import DatasetError, Loader, pipeline
from train_io.store import filesystems
from train_io.store.client import Client
from train_io.store.files import Store

OUTAGE = 0.6  # Three times the brief wait, on the short clock.
EXPIRED, UNKNOWN_KEY = (400, "ExpiredToken"), (403, "InvalidAccessKeyId")


def test_pauses_grow_to_a_cap_with_jitter_and_leave_the_trainers_random_numbers_alone(monkeypatch):
    monkeypatch.setattr("train_io.store.client.LONGEST_PAUSE_SECONDS", 0.4)
    pauses, state = [], random.getstate()

    class CancelledAtTheTwelfthPause(threading.Event):
        def wait(self, seconds):
            pauses.append(seconds)
            return len(pauses) == 12

    def fail():
        raise ConnectionResetError

    client = Client("s3://bucket", patience=60).until(CancelledAtTheTwelfthPause())
    client.note_answer()
    with pytest.raises(DatasetError, match="cancelled"):
        client.retrying(fail, "read x")
    longest = [0.05, 0.1, 0.2] + [0.4] * 9
    assert all(most / 2 <= pause <= most for pause, most in zip(pauses, longest, strict=True))
    assert all(first != second for first, second in pairwise(pauses))
    assert random.getstate() == state


def test_a_wrong_endpoint_fails_soon():
    with pytest.raises(DatasetError, match=r"manifest\.json: Could not connect.*tried \d+ times in [0-2] s"):
        Loader("s3://bucket/data", 8, storage_options={"endpoint_url": f"http://127.0.0.1:{free_port()}"})


@pytest.mark.parametrize("fault", [EXPIRED, UNKNOWN_KEY, (403, "SignatureDoesNotMatch")])
def test_a_wrong_key_at_the_start_costs_one_request(on_s3, s3_server, fault):
    with Proxy(s3_server, lambda request: fault) as proxy, pytest.raises(DatasetError, match="injected"):
        Loader(on_s3, 8, storage_options=proxy.storage_options)
    assert len(proxy.log) == 1


def test_missing_keys_at_the_start_fail_soon(on_s3, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(DatasetError, match="Unable to locate credentials"):
        Loader(on_s3, 8, storage_options={"skip_instance_cache": True})


def test_a_busy_store_is_waited_for_even_at_the_start_with_one_warning(counting, on_s3, s3_server, caplog):
    with Proxy(s3_server, Outage(503, OUTAGE)) as proxy, ThreadPoolExecutor(4) as threads:
        loaders = list(threads.map(lambda _: Loader(on_s3, 8, storage_options=proxy.storage_options), range(4)))
        assert epoch_ids(loaders[0]) == epoch_ids(Loader(counting, 8))
    [warning] = [record.getMessage() for record in caplog.records if record.name == "train_io"]
    assert f"cannot read {on_s3}/manifest.json: injected. Trying again for up to" in warning


@pytest.mark.parametrize("fault", ["drop", UNKNOWN_KEY])
def test_a_store_that_has_answered_is_waited_for_by_a_later_loader(on_s3, s3_server, fault):
    with Proxy(s3_server) as proxy:
        Loader(on_s3, 8, storage_options=proxy.storage_options)
        proxy.hook = Outage(fault, OUTAGE)
        assert len(Loader(on_s3, 8, storage_options=proxy.storage_options)) == 75
        assert time.monotonic() > proxy.hook.end


def test_a_store_that_has_answered_is_known_in_a_new_process(on_s3, s3_server):
    with Proxy(s3_server) as proxy:
        store = Store(on_s3, proxy.storage_options, patience=60)
        size, faults = store.size("manifest.json"), [UNKNOWN_KEY]
        proxy.hook = lambda request: faults.pop() if faults else None
        code = "import pickle, sys; print(len(pickle.load(sys.stdin.buffer).read('manifest.json', None, 10**6)))"
        child = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(store), capture_output=True)
    assert (child.stdout.strip(), faults) == (b"%d" % size, []), child.stderr


def test_a_refused_head_is_waited_out_for_expired_keys_and_not_for_a_denied_object(on_s3, s3_server):
    with Proxy(s3_server) as proxy:
        store = Store(on_s3, proxy.storage_options, patience=60)
        size = store.size("manifest.json")
        proxy.hook = Outage(EXPIRED, OUTAGE)
        assert store.size("manifest.json") == size
        proxy.hook = lambda request: 403
        proxy.log.clear()
        with pytest.raises(DatasetError, match="injected"):
            store.size("manifest.json")
        assert [request.method for request in proxy.log] == ["HEAD", "GET"]


def test_a_forked_child_keeps_a_file_system_that_its_parent_has_replaced():
    fs, _ = filesystems.filesystem("s3://bucket", {"endpoint_url": f"http://127.0.0.1:{free_port()}"})
    gc.disable()
    try:
        filesystems.renew(fs)
        replaced = weakref.ref(fs)
        del fs
        child = os.fork()
        if not child:
            gc.collect()
            os._exit(1 if replaced() is None else 0)
    finally:
        gc.enable()
    gc.collect()
    assert (os.waitpid(child, 0)[1], replaced()) == (0, None)


@pytest.mark.parametrize("fault", ["cut", "drop", EXPIRED])
@pytest.mark.slow
def test_tars_without_a_manifest_ride_out_an_outage(on_s3, s3_server, fault):
    with Proxy(s3_server) as proxy:
        samples = pipeline(on_s3 + "/train-00000{0..2}.tar", shuffle=False, storage_options=proxy.storage_options)
        proxy.hook = Outage(fault, OUTAGE)
        assert [int(sample["__key__"][-9:]) for sample in samples] == list(range(600))


def test_a_tar_that_is_replaced_while_it_is_read_is_an_error(on_s3, s3):
    samples = iter(pipeline(f"{on_s3}/train-000000.tar", shuffle=False))
    next(samples)
    s3.pipe(f"{on_s3}/train-000000.tar", s3.cat_file(f"{on_s3}/train-000001.tar"))
    with pytest.raises(DatasetError, match=r"has changed|replaced"):
        list(samples)


def test_verify_waits_and_info_does_not(on_s3, s3_server):
    with Proxy(s3_server, Outage("drop", OUTAGE, on_a_tar)) as proxy:
        assert wdsprep.verify(on_s3, storage_options=proxy.storage_options).splits["train"].samples == 600
        proxy.hook = lambda request: 503
        with pytest.raises(DatasetError, match=r"tried \d+ times in [0-2] s"):
            wdsprep.info(on_s3, storage_options=proxy.storage_options)


def test_verify_does_not_call_shards_damaged_that_are_out_of_reach(on_s3, s3_server, monkeypatch):
    monkeypatch.setattr("wdsprep.commands.verify.DEFAULT_PATIENCE", 0.1)
    raises = pytest.raises(wdsprep.WdsprepError, match=r"^cannot read .*\.tar")
    with Proxy(s3_server, Outage(503, 60, on_a_tar)) as proxy, raises:
        wdsprep.verify(on_s3, storage_options=proxy.storage_options)


@pytest.mark.parametrize("patience", [-1, math.nan, "60", True])
def test_a_patience_that_is_no_duration_is_refused(counting, patience):
    with pytest.raises(ValueError, match="patience is"):
        Loader(counting, 8, patience=patience)


def test_patience_is_no_part_of_a_state(counting):
    assert Loader(counting, 8, patience=1).state_dict() == Loader(counting, 8, patience=math.inf).state_dict()


@pytest.mark.parametrize(
    ("error", "is_waited_out"),
    [
        (type("HttpError", (Exception,), {"code": 503})(), True),  # As gcsfs raises them.
        (type("HttpError", (Exception,), {"code": 401})(), True),
        (OSError("Forbidden: b/bucket/o/file"), False),
        (type("HttpResponseError", (Exception,), {"status": 403, "error_code": "AuthenticationFailed"})(), True),
        (type("HttpResponseError", (Exception,), {"status": 403, "error_code": "AuthorizationFailure"})(), False),
    ],
)
def test_the_errors_of_google_and_azure_are_told_apart(error, is_waited_out):
    client, errors = Client("gs://bucket", patience=60), [error]
    client.note_answer()

    def fail_once():
        if errors:
            raise errors.pop()
        return "data"

    if is_waited_out:
        assert client.retrying(fail_once, "read x") == "data"
    else:
        with pytest.raises(DatasetError):
            client.retrying(fail_once, "read x")
