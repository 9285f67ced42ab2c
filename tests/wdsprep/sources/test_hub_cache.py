"""The cache that we share with huggingface_hub, with other processes, and with earlier releases."""

import hashlib
import json
import os
import subprocess
import sys

import pytest
import xxhash

from tests.support.reading import read
from tests.wdsprep.sources.test_hub import CONFIGS, NAME, inputs, jsonl, table
from wdsprep.errors import WdsprepError

SMALL = {"config": "small", "split": "train"}


def hf_download(*arguments):
    command = [sys.executable, "-m", "huggingface_hub.cli.hf", "download", "--repo-type", "dataset", NAME, *arguments]
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    subprocess.run(command, env=os.environ | quiet, check=True, capture_output=True)


@pytest.mark.parametrize("symlinks", [True, False])
def test_what_hf_download_fetched_is_read_offline_with_the_same_fingerprint(hub, tmp_path, monkeypatch, symlinks):
    commit = hub.publish(NAME, CONFIGS)
    online = inputs(download=False, **SMALL)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "shared"))
    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", str(not symlinks))
    hf_download("--exclude", "large/*")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.requests.clear()

    assert read(hf=NAME, **SMALL).texts == ["small/train-0", "small/train-1"]
    assert (inputs(**SMALL).fingerprint, inputs(**SMALL).revision) == (online.fingerprint, commit)
    with pytest.raises(WdsprepError, match=r"large/train\.parquet is not in the cache"):
        inputs(config="large")
    assert not hub.requests


def test_offline_the_commit_is_the_one_that_was_resolved_last(hub, monkeypatch):
    def read_offline():
        with monkeypatch.context() as patch:
            patch.setenv("HF_HUB_OFFLINE", "1")
            return read(hf=NAME).texts

    for text, fetch in [("first", inputs), ("second", hf_download), ("third", inputs)]:
        hub.publish(NAME, {"train.jsonl": jsonl(text)})
        fetch()
        assert read_offline() == [text]


def test_a_download_needs_no_symlinks_and_shares_no_unfinished_file(hub, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError("this file system has no symlinks")

    data = table("whole")
    hub.publish(NAME, {"train.parquet": data})
    others = tmp_path / "cache/datasets--acme--words/blobs" / f"{hashlib.sha256(data).hexdigest()}.incomplete"
    others.parent.mkdir(parents=True)
    others.write_bytes(data[:10])
    monkeypatch.setattr(os, "symlink", refuse)

    with pytest.warns(UserWarning, match="symlinks"):
        assert read(hf=NAME).texts == ["whole"]
    assert others.read_bytes() == data[:10]


def test_a_cache_that_the_first_release_filled_serves_offline(hub, save, tmp_path, monkeypatch):
    """That release stored neither the card nor huggingface_hub's own records, but these notes."""
    data, commit, folder = b'{"text": "kept"}\n', "c" * 40, "cache/datasets--acme--words"
    digest = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    notes = {
        "revision-main": commit,
        f"{commit}-files": {"README.md": [6, "d" * 40], "train.jsonl": [len(data), digest]},
        f"{commit}-layout-": {"splits": {"train": ["train.jsonl"]}, "columns": [], "delimiter": None},
    }
    for name, value in notes.items():
        text = json.dumps(value)
        save(f"{folder}/.wdsprep/{name}", f"{xxhash.xxh3_64_hexdigest(text.encode())}\n{text}")
    save(f"{folder}/snapshots/{commit}/train.jsonl", data)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    assert read(hf=NAME).texts == ["kept"]
    assert inputs().fingerprint == "23aacf486ea4b86910656872acc4edde"  # As that release computed it.
