"""A training job and a write ride out each fault, and end as a clean run does. The faults run side by side."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import wdsprep
from tests.outages.clock import IS_FULL_LENGTH, OUTAGE_SECONDS
from tests.support.proxy import Proxy
from tests.train_io.helpers import ROOT, torchrun_command
from tests.wdsprep.support import files_of
from train_io import Loader

pytestmark = pytest.mark.slow

FAULTS = [503, 500, "drop", "stall", "cut", "refuse", "new_keys"]
OLD_KEYS = {name: os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}


class Keys:
    """A credentials file with the one profile `changing`."""

    def __init__(self, path, s3_server):
        from botocore.session import Session

        sts = Session().create_client("sts", endpoint_url=f"http://127.0.0.1:{s3_server}")
        role = {"RoleArn": "arn:aws:iam::123456789012:role/reader", "RoleSessionName": "outages"}
        issued = sts.assume_role(**role)["Credentials"]
        self.new = {
            "aws_access_key_id": issued["AccessKeyId"],
            "aws_secret_access_key": issued["SecretAccessKey"],
            "aws_session_token": issued["SessionToken"],
        }
        self.path, self.environment = path, {"AWS_SHARED_CREDENTIALS_FILE": str(path)}
        self.store(OLD_KEYS)

    def store(self, keys):
        self.path.write_text("[changing]\n" + "".join(f"{name.lower()} = {value}\n" for name, value in keys.items()))


class FailingStore(Proxy):
    """It has one outage, which begins with the `count`th request for rows."""

    def __init__(self, s3_server, fault, keys, count):
        super().__init__(s3_server, self._answer)
        self.fault, self._keys, self._count = fault, keys, count
        self._has_begun, self.is_over = threading.Event(), False
        self.requests_before_the_end = None
        if fault == "new_keys":
            self.storage_options["profile"] = "changing"
        if fault == "stall" and not IS_FULL_LENGTH:
            self.storage_options["config_kwargs"] = {"read_timeout": 1}
        threading.Thread(target=self._go_through_the_outage, daemon=True).start()

    def _is_for_rows(self, request):
        # The reply to an upload has no body to cut, so a write meets that fault where it reads its scratch files.
        reads_scratch = request.method == "GET" and request.range is not None and "/scratch/" in request.path
        return request.path.endswith(".tar") or (self.fault == "cut" and reads_scratch)

    def _answer(self, request):
        if sum(self._is_for_rows(each) for each in self.log) >= self._count:
            self._has_begun.set()
        if not self._has_begun.is_set():
            return None
        if self.fault == "new_keys":  # The old ones never work again.
            return (400, "ExpiredToken") if request.access_key == OLD_KEYS["AWS_ACCESS_KEY_ID"] else None
        return None if self.is_over else {"refuse": "drop"}.get(self.fault, self.fault)

    def _go_through_the_outage(self):
        self._has_begun.wait()
        with self.refusing() if self.fault == "refuse" else contextlib.nullcontext():
            time.sleep(OUTAGE_SECONDS / 2)
            if self.fault == "new_keys":
                self._keys.store({})
            time.sleep(OUTAGE_SECONDS / 2)
            self.requests_before_the_end, self.is_over = len(self.log), True
        if self.fault == "new_keys":
            self._keys.store(self._keys.new)

    def was_ridden_out(self):
        """Whether requests failed, and tars were still on their way when the outage had ended."""
        later = self.log[self.requests_before_the_end :] if self.is_over else []
        return any(r.fault for r in self.log) and any(r.path.endswith(".tar") and not r.fault for r in later)


@pytest.fixture
def failing_stores(s3_server, tmp_path):
    """A function that gives a store for each fault, and the environment for their user."""
    with contextlib.ExitStack() as stack:

        def start(name, count):
            keys = Keys(tmp_path / f"{name}-credentials", s3_server)
            stores = [stack.enter_context(FailingStore(s3_server, fault, keys, count)) for fault in FAULTS]
            return stores, keys.environment

        yield start


def test_a_job_on_two_ranks_gets_the_batches_of_a_clean_run(counting, on_s3, failing_stores):
    stores, environment = failing_stores("job", count=12)
    options = [json.dumps(store.storage_options) for store in stores]
    command = torchrun_command(2, "-m", "tests.outages.train", on_s3, *options)
    command["env"] |= environment
    job = subprocess.run(**command, capture_output=True, timeout=OUTAGE_SECONDS + 240)
    assert job.returncode == 0, job.stderr[-5000:]

    ranks = [Loader(counting, 4, shuffle_buffer=120, rank=rank, world_size=2) for rank in range(2)]
    clean = [[batch["input_ids"].tolist() for batch in step] for step in zip(*ranks, strict=True)]
    assert json.loads(job.stdout) == [clean] * len(FAULTS)
    assert [store.fault for store in stores if not store.was_ridden_out()] == []
    assert 1 <= job.stderr.count("Trying again") <= 2 * (1 + OUTAGE_SECONDS // 300)


def test_a_write_stores_the_bytes_of_a_clean_run(bucket, s3, tmp_path, failing_stores):
    np.save(tmp_path / "ids.npy", np.arange(40_000, dtype=np.uint16))
    s3.put_file(str(tmp_path / "ids.npy"), f"{bucket}/ids.npy")
    stores, environment = failing_stores("write", count=1)

    def recipe(url, options):
        return {
            "sources": {"a": {"tokens": f"{bucket}/ids.npy", "storage_options": options}},
            "sequence": {"mode": "pack", "length": 1000},
            "output": {"url": url, "shard_size": 50_000, "storage_options": options},
        }

    paths = [tmp_path / f"{fault}.yaml" for fault in FAULTS]
    for path, store in zip(paths, stores, strict=True):
        path.write_text(json.dumps(recipe(f"{bucket}/{store.fault}", store.storage_options)))
    command = [sys.executable, "-m", "tests.outages.write", f"{bucket}/scratch", *paths]
    settings = {"cwd": ROOT, "env": os.environ | environment, "timeout": OUTAGE_SECONDS + 240}
    writes = subprocess.run(command, capture_output=True, text=True, **settings)
    assert writes.returncode == 0, writes.stderr[-5000:]

    wdsprep.write(recipe(str(tmp_path / "clean"), {}), workers=1)
    clean = files_of(tmp_path / "clean")
    assert [fault for fault in FAULTS if files_of(f"{bucket}/{fault}") != clean] == []
    assert [store.fault for store in stores if not store.was_ridden_out()] == []
