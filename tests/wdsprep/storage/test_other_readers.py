"""The shards are plain WebDataset tars: these readers use none of our code."""

import json
import subprocess

import numpy as np
import pytest

import wdsprep
from tests.wdsprep.support import EOS, flat, ids_of, jsonl, recipe_for, sentences

TEXTS = sentences(45, longest=12)


@pytest.fixture(scope="module", params=[("pad", 1), ("pad", 4), ("ragged", 1)], ids=str)
def dataset(request, tmp_path_factory):
    (mode, group), folder = request.param, tmp_path_factory.mktemp("readers")
    recipe = recipe_for(folder, TEXTS, mode, 40, keep={"line": "{text}"}, output={"group": group, "shard_size": 30_000})
    recipe["sources"]["b"] = {"files": jsonl(folder / "b.jsonl", TEXTS[:9]), "into": "held_out"}
    wdsprep.write(recipe, folder / "out")
    expected = [ids + [EOS] * (40 - len(ids)) * (mode == "pad") for ids in ids_of(TEXTS)]
    return folder / "out", expected, flat if group > 1 else list


def test_stock_webdataset_reads_every_row(dataset):
    import webdataset

    out, expected, ungroup = dataset
    samples = list(webdataset.WebDataset(sorted(map(str, out.glob("train-*.tar"))), shardshuffle=False).decode())
    assert ungroup(sample["input_ids.npy"].tolist() for sample in samples) == expected
    assert ungroup(sample.get("line.txt") or sample["line.json"] for sample in samples) == TEXTS


def test_gnu_tar_extracts_every_row_without_a_warning(dataset, tmp_path):
    out, expected, ungroup = dataset
    for shard in out.glob("train-*.tar"):
        assert subprocess.run(["tar", "xf", shard, "-C", tmp_path], capture_output=True, check=True).stderr == b""
    assert ungroup(np.load(path).tolist() for path in sorted(tmp_path.glob("*.input_ids.npy"))) == expected


def test_datasets_loads_every_split(dataset, tmp_path):
    import datasets

    out, expected, ungroup = dataset
    loaded = datasets.load_dataset(str(out), cache_dir=str(tmp_path))
    assert ungroup(loaded["train"]["input_ids.npy"]) == expected
    assert ungroup(loaded["held_out"]["input_ids.npy"]) == expected[:9]
    assert ungroup(loaded["held_out"]["source.npy"]) == [1] * 9


def test_the_manifest_is_a_wids_index_of_train(dataset):
    out = dataset[0]
    index = json.loads((out / "manifest.json").read_text())
    assert index["wids_version"] == 1
    assert [shard["url"] for shard in index["shardlist"]] == sorted(path.name for path in out.glob("train-*.tar"))
    for shard in index["shardlist"]:
        names = subprocess.run(["tar", "tf", out / shard["url"]], capture_output=True, text=True).stdout.split()
        assert shard["nsamples"] == len({name.split(".")[0] for name in names})
        assert shard["filesize"] == (out / shard["url"]).stat().st_size
