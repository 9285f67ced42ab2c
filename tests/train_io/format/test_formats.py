"""Manifests and indexes whose checksums are right, and whose content is not."""

import json
import os

import numpy as np
import pytest

from tests.support.shards import write_counting
from train_io import DatasetError, Loader
from train_io.format.checksums import file_checksum, json_checksum
from train_io.format.index import ShardIndex, index_name
from train_io.format.manifest import MAX_MANIFEST_BYTES


def edit_manifest(folder, shard=(), **changes):
    content = json.loads((folder / "manifest.json").read_bytes()) | changes
    del content["checksum"]
    content["shardlist"][0].update(shard)
    (folder / "manifest.json").write_text(json.dumps(content | {"checksum": json_checksum(content)}))


def ids(dtype="uint32", shape=(4,)):
    return {"name": "input_ids", "dtype": dtype, "shape": shape}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 5}, "format version 5, newer than the 4 .* Upgrade"),
        ({"shard": {"url": "../x.tar"}}, "outside the dataset"),
        ({"shard": {"url": "/etc/x.tar"}}, "outside the dataset"),
        ({"shard": {"url": "s3://other/x.tar"}}, "outside the dataset"),
        ({"shard": {"index": "../" + "0" * 29}}, r"damaged.*index"),
        ({"shard": {"rows": 4}}, "do not add up"),
        ({"fields": []}, "at least one field"),
        ({"fields": [ids(), ids()]}, "only once"),
        ({"fields": [ids(shape=[None])]}, "must hold unsigned integers of shape"),
        ({"fields": [ids(shape=[1] * 9)], "sequence": None}, "cannot have the shape"),
        ({"fields": [ids(shape=[None])], "sequence": None, "group": 3}, "cannot be in groups"),
        ({"fields": [ids("float32")]}, "must hold unsigned integers"),
        ({"fields": [ids(shape=[1 << 40])], "sequence": None}, "cannot hold 3 rows"),
        ({"fields": [ids("uint16")]}, "does not hold the samples that the manifest"),
        ({"group": 3}, "does not hold the samples that the manifest"),
        ({"foreign": True, "fields": [], "inputs": {"train": {"members": [1]}}}, "described wrongly.*members"),
    ],
)
def test_a_manifest_that_contradicts_itself_or_its_shards_is_refused(tmp_path, changes, message):
    edit_manifest(write_counting(tmp_path, [3]), **changes)
    with pytest.raises(DatasetError, match=message):
        list(Loader(tmp_path, 2))


@pytest.mark.parametrize(
    ("offsets", "rows", "message"),
    [
        ([0, 1 << 41], [0, 3], "do not cover"),
        ([1024, 0], [0, 3], "do not cover"),
        ([0, 3072], [0, 2], "do not cover"),
        ([0, 1 << 39], [0, 3], "a block has more than"),
    ],
)
def test_an_index_that_does_not_fit_its_shard_is_refused(tmp_path, offsets, rows, message):
    index = ShardIndex(np.array(offsets), np.array(rows), np.zeros(1, np.uint64)).to_bytes()
    edit_manifest(write_counting(tmp_path, [3]), {"index": file_checksum(index), "filesize": 1 << 40})
    (tmp_path / index_name(file_checksum(index))).write_bytes(index)
    with pytest.raises(DatasetError, match=rf"index of .*train-000000\.tar is damaged.*{message}"):
        list(Loader(tmp_path, 2))


def test_a_huge_or_deeply_nested_manifest_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text("[" * 100_000)
    with pytest.raises(DatasetError, match="it is not JSON"):
        Loader(tmp_path, 2)
    os.truncate(tmp_path / "manifest.json", MAX_MANIFEST_BYTES + 1)
    with pytest.raises(DatasetError, match="a manifest may have"):
        Loader(tmp_path, 2)


def test_a_manifest_that_an_editor_saved_again_still_opens(tmp_path):
    path = write_counting(tmp_path, [3]) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()), indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert len(Loader(tmp_path, 2)) == 2
