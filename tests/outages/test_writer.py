"""The writer's patience, its lease in an outage, and stores that cache their listings."""

import json
import signal
import socket
import subprocess
import time

import fsspec
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.registry import _registry

import wdsprep
from tests.outages import clock
from tests.outages.support import Outage, on_a_tar
from tests.support.processes import WDSPREP, heed_ctrl_c, wait_until
from tests.support.proxy import Proxy
from tests.wdsprep.support import files_of
from train_io import DatasetError
from wdsprep.cli import cli
from wdsprep.storage.folder import Folder
from wdsprep.storage.lease import CLAIMS_FOLDER, Lease


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.setenv("WDSPREP_CACHE", str(tmp_path / "cache"))
    np.save(tmp_path / "ids.npy", np.arange(9000, dtype=np.uint16))
    return {"sources": {"a": {"tokens": str(tmp_path / "ids.npy")}}, "sequence": {"mode": "pack", "length": 1000}}


def recipe_file(tmp_path, recipe, url, proxy):
    path = tmp_path / "r.yaml"
    path.write_text(json.dumps(recipe | {"output": {"url": url, "storage_options": proxy.storage_options}}))
    return path


def test_a_write_ends_with_its_patience_and_resumes_with_another(tmp_path, recipe, bucket, s3_server):
    with Proxy(s3_server, lambda request: 503 if on_a_tar(request) else None) as proxy:
        path = recipe_file(tmp_path, recipe, bucket, proxy)
        with pytest.raises(wdsprep.WdsprepError, match=r"cannot write .*\.tar.*tried \d+ times in [0-2] s"):
            cli.main(["write", str(path), "--patience", "0.2", "--workers", "1"], standalone_mode=False)
        proxy.hook = None
        wdsprep.write(path, workers=1)
    wdsprep.write(recipe, tmp_path / "clean", workers=1, patience=7)
    assert files_of(bucket)["train-000000.tar"] == (tmp_path / "clean/train-000000.tar").read_bytes()
    assert wdsprep.write(path, tmp_path / "clean", overrides={"output": None}, patience=8).splits["train"].samples == 9


def test_a_worker_waits_for_a_source_as_long_as_the_write_does(tmp_path, recipe, bucket, s3, s3_server):
    s3.put_file(recipe["sources"]["a"]["tokens"], f"{bucket}/ids.npy")
    outage = Outage("drop", 0.8, lambda request: (tmp_path / "out" / CLAIMS_FOLDER).exists())
    with Proxy(s3_server, outage) as proxy:
        recipe["sources"]["a"] = {"tokens": f"{bucket}/ids.npy", "storage_options": proxy.storage_options}
        assert wdsprep.write(recipe, tmp_path / "out", workers=1).splits["train"].samples == 9
    assert time.monotonic() > outage.end


def test_an_upload_to_a_store_that_accepts_connections_and_reads_nothing_times_out():
    with socket.create_server(("127.0.0.1", 0)) as server:
        endpoint = f"http://127.0.0.1:{server.getsockname()[1]}"
        folder = Folder("s3://bucket", {"endpoint_url": endpoint, "config_kwargs": {"read_timeout": 0.2}}, patience=0)
        with pytest.raises(DatasetError, match=r"cannot write s3://bucket/a: .*(in time|timeout)"):
            folder.write("a", b"data")


@pytest.mark.slow
def test_ctrl_c_ends_a_write_while_the_store_stalls(tmp_path, recipe, bucket, s3_server):
    with Proxy(s3_server, Outage("stall", 600, on_a_tar)) as proxy:
        proxy.storage_options["config_kwargs"] = {"read_timeout": 600}
        command = [*WDSPREP, "write", recipe_file(tmp_path, recipe, bucket, proxy), "--workers", "1"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c) as writer:
            try:
                wait_until(lambda: any(r.fault and CLAIMS_FOLDER in r.path for r in proxy.log), "a beat to stall")
                writer.send_signal(signal.SIGINT)
                assert "interrupted" in writer.communicate(timeout=60)[1]
            finally:
                writer.kill()


def test_a_lease_outlives_an_outage_and_a_rival_that_waits_through_it(bucket, s3_server, monkeypatch):
    clock.shorten_leases(monkeypatch.setattr)

    def looks():
        """The rival's reads of the holder's claim."""
        return proxy.requests("GET", holder._id)

    def hook(request):
        # The holder's beats get through only once the rival has seen its claim unchanged after the outage.
        is_beat = request.method == "PUT" and request.path.endswith(holder._id)
        is_held_back = is_beat and sum(not look.fault for look in looks()) < 3
        return outage(request) or (503 if is_held_back else None)

    outage = Outage(503, 2, starts=lambda request: len(looks()) == 2)
    monkeypatch.setattr("wdsprep.storage.lease.EXPIRY_SECONDS", 2)
    with Proxy(s3_server) as proxy:
        holder, rival = (Lease(Folder(bucket, proxy.storage_options, patience=60)) for _ in range(2))
        with holder.held():
            proxy.hook = hook
            with pytest.raises(wdsprep.WdsprepError, match="another writer"), rival.held():
                pass
            assert time.monotonic() > outage.end
            holder.check()


def test_an_upload_that_waited_for_the_store_is_dropped_if_a_rival_took_over(bucket, s3, s3_server):
    def take_over(request):
        if on_a_tar(request) and len(proxy.requests("PUT", ".tar")) == 1:
            s3.rm_file(s3.find(f"{bucket}/{CLAIMS_FOLDER}")[0])
            return 503
        return None

    with Proxy(s3_server, take_over) as proxy:
        lease = Lease(Folder(bucket, proxy.storage_options))
        with lease.held(), pytest.raises(wdsprep.WdsprepError, match="another took over"):
            lease.output().publish("a.tar", [b"stale"])
    assert not s3.exists(f"{bucket}/a.tar")


class CachingStore(fsspec.AbstractFileSystem):
    """Local files behind a listing cache that, as gcsfs's and adlfs's do, sees no other process's changes."""

    protocol = ("gs", "az")
    disk = LocalFileSystem(auto_mkdir=True)

    def ls(self, path, detail=True, **_):
        path = self._strip_protocol(path)
        entries = self.dircache.get(path)
        if entries is None:
            entries = self.dircache[path] = self.disk.ls(path, detail=True)
        return entries if detail else [entry["name"] for entry in entries]

    def info(self, path, **_):
        return self.disk.info(self._strip_protocol(path))

    def _open(self, path, mode="rb", **_):
        if "w" in mode:
            self.dircache.clear()
        return self.disk.open(path, mode)

    def cp_file(self, origin, path):
        self.disk.cp_file(self._strip_protocol(origin), self._strip_protocol(path))
        self.dircache.clear()

    def rm_file(self, path):
        self.disk.rm_file(self._strip_protocol(path))
        self.dircache.clear()


@pytest.fixture(params=CachingStore.protocol)
def url(request, tmp_path, monkeypatch):
    monkeypatch.setitem(_registry, request.param, CachingStore)
    return f"{request.param}://{tmp_path}/out"


def test_a_listing_shows_what_another_process_wrote_on_a_store_that_caches_listings(tmp_path, url):
    Folder(url).write("ours", b"1")
    assert Folder(url).listing().keys() == {"ours"}
    (tmp_path / "out/theirs").write_text("2")
    assert Folder(url).listing().keys() == {"ours", "theirs"}


def test_a_dataset_is_overwritten_on_a_store_that_caches_listings(tmp_path, recipe, url):
    wdsprep.write(recipe, url, workers=1)
    wdsprep.write(recipe, url, workers=1, overwrite=True, limit=3)
    assert wdsprep.verify(tmp_path / "out").splits["train"].samples == 3
