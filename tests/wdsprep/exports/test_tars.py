import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import webdataset
from transformers import AutoTokenizer

import wdsprep
from tests.support import media
from tests.wdsprep.exports.support import LAYOUTS, TEXTS, loaded_rows
from tests.wdsprep.layers.support import checked_numbers, evaluated, of_number, write_base, write_layer
from tests.wdsprep.support import ids_of, samples_of
from train_io import Loader
from wdsprep import RecipeError, WdsprepError

pytestmark = pytest.mark.usefixtures("devices_in_threads")
STORED = Path(__file__).parents[2] / "stored"


def every_field(url):
    facts = wdsprep.info(url)
    names = None if facts["foreign"] else [*(name for name in facts["fields"] if name != "document_starts"), "valid"]
    settings = {"fields": names, "attend_across": True}
    return {split: (loaded_rows(url, split), loaded_rows(url, split, **settings)) for split in facts["splits"]}


def assert_stands_alone(url, folder, output):
    """`folder` holds the dataset and its bases, and is deleted."""
    expected = every_field(url)
    wdsprep.export(url, output, "tars")
    shutil.rmtree(folder)
    assert every_field(output) == expected
    assert wdsprep.verify(output).base is None
    assert wdsprep.report(output, output.parent / "report.html").exists()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_subset_of_any_layout_stands_alone(tmp_path, layout):
    wdsprep.write(LAYOUTS[layout], tmp_path / "old/base", workers=1)
    url = write_layer(tmp_path / "old/base", tmp_path / "old/subset", {"__index__": {"min": 3}})
    shown = [sample.spans for sample in wdsprep.show(url)]
    assert_stands_alone(url, tmp_path / "old", tmp_path / "out")
    assert [sample.spans for sample in wdsprep.show(tmp_path / "out")] == shown
    assert wdsprep.info(tmp_path / "out")["group"] == LAYOUTS[layout].get("output", {}).get("group", 1)


def test_other_readers_get_the_bases_and_the_layers_members_under_new_keys(tmp_path, monkeypatch):
    wdsprep.write(LAYOUTS["pad"] | {"holdout": 0}, tmp_path / "base", workers=1)
    embed = {"count": evaluated("attention_mask.sum(1)", "attention_mask")}
    url = write_layer(tmp_path / "base", tmp_path / "layer", {"__index__": {"min": 50}}, embed=embed)
    shards = [str(tmp_path / "out" / name) for name in wdsprep.export(url, tmp_path / "out", "tars")]
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode())
    assert [sample["__key__"] for sample in samples] == [f"train_{row:012d}" for row in range(10)]
    assert [each["input_ids.npy"][: each["count.npy"]].tolist() for each in samples] == list(map(ids_of, TEXTS[50:]))
    assert len(datasets.load_dataset(str(tmp_path / "out"))["train"]) == 10
    assert AutoTokenizer.from_pretrained(tmp_path / "out/.wdsprep/tokenizer")(TEXTS[0])["input_ids"] == ids_of(TEXTS[0])


@pytest.mark.parametrize("group", [1, 4])
def test_a_functions_outputs_keep_their_types_and_shapes(tmp_path, group):
    (tmp_path / "old").mkdir()
    base = write_base(tmp_path / "old", output={"group": group})
    url = write_layer(base, tmp_path / "old/layer", {"animal": ["cat", "dog"]}, embed={"new": of_number()})
    assert_stands_alone(url, tmp_path / "old", tmp_path / "out")
    (batch,) = Loader(tmp_path / "out", 60, shuffle=False)
    assert (checked_numbers(batch), batch["new_grid"].dtype) == ([n for n in range(90) if n % 3 < 2], torch.bfloat16)
    assert wdsprep.info(tmp_path / "out")["summaries"]["animal"]["classes"] == {"cat": 30, "dog": 30, "owl": 0}


def test_images_and_files_are_copied_as_they_are(tmp_path):
    wdsprep.write(media.recipe_without_tokens(tmp_path), tmp_path / "base", workers=1)
    wdsprep.export(write_layer(tmp_path / "base", tmp_path / "layer"), tmp_path / "out", "tars")
    np.testing.assert_equal(samples_of(tmp_path / "out"), samples_of(tmp_path / "base"))


def test_another_tools_samples_keep_their_keys_and_two_of_one_key_stay_apart(tmp_path):
    (tmp_path / "old").mkdir()
    long_key = "folder" * 10 + "/" + "ü" * 30
    media.save_members(tmp_path / "old/0.tar", {f"{long_key}.txt": b"a", "7.txt": b"b", "7.cls": b"1"})
    media.save_members(tmp_path / "old/1.tar", {"7.txt": b"c", "8.txt": b"dropped"})
    wdsprep.index(f"{tmp_path}/old/*.tar", tmp_path / "old/index")
    embed = {"half": evaluated("torch.full((len(txt), 2), 0.5).bfloat16()", "txt")}
    url = write_layer(tmp_path / "old/index", tmp_path / "old/layer", {"txt": ["a", "b", "c"]}, embed=embed)
    assert_stands_alone(url, tmp_path / "old", tmp_path / "out")
    shards = sorted(map(str, tmp_path.glob("out/*.tar")))
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode())
    expected = [(long_key, "a", [0.5, 0.5]), ("7", "b", [0.5, 0.5]), ("7", "c", [0.5, 0.5])]
    assert [(sample["__key__"], sample["txt"], sample["half.npy"].tolist()) for sample in samples] == expected


@pytest.mark.parametrize("name", ["v1/fit", "v1/foreign", "v2/ragged", "v3/media", "v4/subset", "v4/on_tars"])
def test_stored_datasets_of_every_version_are_exported(tmp_path, name):
    shutil.copytree(STORED, tmp_path / "old")
    assert_stands_alone(tmp_path / "old" / name, tmp_path / "old", tmp_path / "out")


def test_it_replaces_no_dataset_unasked_and_never_its_own_base(tmp_path, capsys):
    base = write_base(tmp_path)
    cats, dogs = (write_layer(base, tmp_path / name, {"animal": name}) for name in ("cat", "dog"))
    with pytest.raises(RecipeError, match="or a part of it"):
        wdsprep.export(cats, base, "tars", overwrite=True)
    for _ in range(2):
        wdsprep.export(cats, tmp_path / "out", "tars")
    assert capsys.readouterr().err.count("Nothing to do") == 1
    with pytest.raises(WdsprepError, match="--overwrite"):
        wdsprep.export(dogs, tmp_path / "out", "tars")
    wdsprep.export(dogs, tmp_path / "out", "tars", overwrite=True)
    assert loaded_rows(tmp_path / "out") == loaded_rows(dogs)
