"""The shards are plain WebDataset tars: these readers use none of our code."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import wdsprep
from tests.support.images import encoded, photo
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


def save_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def stock_samples(out, split):
    import webdataset

    return webdataset.WebDataset(sorted(map(str, out.glob(f"{split}-*.tar"))), shardshuffle=False)


def pixels(image):
    return np.asarray(Image.open(io.BytesIO(image)) if isinstance(image, bytes) else image).tolist()


@pytest.fixture(scope="module")
def class_folders(tmp_path_factory):
    """The dataset, in several shards; and each split's pixels and class numbers."""
    folder, classes = tmp_path_factory.mktemp("classes"), ["ant", "bee", "cat"]
    seeds = {"train": range(12), "validation": range(12, 15)}
    expected = {split: [] for split in seeds}
    for split in seeds:
        for seed in seeds[split]:
            path = folder / split / classes[seed % 3] / f"{seed}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(photo(seed))
            expected[split].append((pixels(photo(seed)), seed % 3))
    recipe = {
        "sources": {split: {"files": f"{folder}/{split}/*/*", "format": "file", "into": split} for split in seeds},
        "keep": {"jpg": {"image": "{path}"}, "cls": {"number": "{parent}", "classes": "auto"}},
        "output": {"shard_size": 20_000},
    }
    manifest = wdsprep.write(recipe, folder / "out", workers=1)
    assert len(manifest.shards("train")) > 1 and (folder / "out/sizes.json").exists()
    return folder / "out", expected


def test_stock_webdataset_decodes_every_jpg_and_cls(class_folders):
    out, expected = class_folders
    for split, rows in expected.items():
        samples = stock_samples(out, split).decode("pil").to_tuple("jpg", "cls")
        assert sorted((pixels(image), number) for image, number in samples) == sorted(rows)


@pytest.mark.parametrize("by_card", [True, False], ids=["by the card", "by the files' names"])
def test_datasets_loads_every_jpg_and_cls_of_every_split(class_folders, tmp_path, by_card):
    import datasets

    out, expected = class_folders
    where = {"path": str(out)} if by_card else {"path": "webdataset", "data_dir": str(out)}
    loaded = datasets.load_dataset(**where, cache_dir=str(tmp_path))
    assert loaded.keys() == expected.keys()
    for split, rows in expected.items():
        assert sorted((pixels(row["jpg"]), row["cls"]) for row in loaded[split]) == sorted(rows)


@pytest.fixture(scope="module")
def rows_of_anything(tmp_path_factory):
    """The dataset, and each row's values by their members' names. The first row has no image."""
    folder, rows, expected = tmp_path_factory.mktemp("anything"), [], []
    for number in range(8):
        images = {f"{number}-{place}.jpg": photo(10 * number + place) for place in range(number % 4)}
        content = bytes(range(256))[number:]
        for name, data in (images | {f"{number}.bin": content}).items():
            (folder / name).write_bytes(data)
        fixed, varying = np.arange(6).reshape(2, 3) + number / 4, np.arange(2 * number + 2).reshape(-1, 2)
        arrays = {"fixed": fixed.tolist(), "varying": varying.tolist()}
        rows.append(arrays | {"images": list(images), "file": f"{number}.bin"})
        expected.append((*arrays.values(), list(images.values()), content))
    keep = {
        "fixed": {"array": "{fixed}", "dtype": "float16"},
        "varying": {"array": "{varying}"},
        "pages": {"images": "{images}"},
        "blob": {"bytes": "{file}"},
    }
    recipe = {"sources": {"a": {"files": save_lines(folder / "rows.jsonl", rows)}}, "keep": keep, "shuffle": False}
    wdsprep.write(recipe, folder / "out", workers=1)
    return folder / "out", expected


def values_of(sample):
    with tarfile.open(fileobj=io.BytesIO(sample["pages.tar"])) as tar:
        images = [tar.extractfile(member).read() for member in tar]
    return *(np.asarray(sample[f"{name}.npy"]).tolist() for name in ("fixed", "varying")), images, sample["blob"]


def test_stock_webdataset_gives_back_arrays_lists_of_images_and_bytes(rows_of_anything):
    out, expected = rows_of_anything
    assert list(map(values_of, stock_samples(out, "train").decode("pil"))) == expected


def test_datasets_gives_back_arrays_lists_of_images_and_bytes(rows_of_anything, tmp_path):
    import datasets

    out, expected = rows_of_anything
    assert list(map(values_of, datasets.load_dataset(str(out), split="train", cache_dir=str(tmp_path)))) == expected


@pytest.mark.slow
def test_open_clip_reads_every_sample_with_its_default_flags(tmp_path):
    rows = [{"image": f"{grey}.jpg", "caption": f"grey{grey}"} for grey in range(256)]
    for grey, row in enumerate(rows):
        (tmp_path / row["image"]).write_bytes(encoded(Image.new("L", (8, 8), grey), quality=100))
    # In training, each of its 4 workers takes whole shards, and only full batches of 64. So each gets a split of 64.
    splits = {f"train{worker}": rows[worker::4] for worker in range(4)} | {"validation": rows[:200]}
    files = {split: save_lines(tmp_path / f"{split}.jsonl", rows) for split, rows in splits.items()}
    recipe = {
        "sources": {split: {"files": path, "into": split} for split, path in files.items()},
        "keep": {"jpg": {"image": "{image}"}, "txt": "{caption}"},
        "output": {"shard_size": 250_000},
    }
    wdsprep.write(recipe, tmp_path / "out", workers=1)

    packages = Path(sys.prefix, "for-open-clip")
    assert packages.exists(), f"{packages} is missing. The Makefile shows what to install there."
    flags = ["--train-data", "out/train{0..3}-000000.tar", "--val-data", "out/validation-{000000..000002}.tar"]
    job = [sys.executable, Path(__file__).parents[2] / "workflows/open_clip_job.py", *flags]
    subprocess.run(job, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(packages)}, check=True, timeout=600)
    read = json.loads((tmp_path / "read.json").read_text())
    assert read["epoch_samples"] == 256
    assert sorted(read["train"]) == [[grey, f"grey{grey}"] for grey in range(256)]
    assert sorted(read["val"]) == [[grey, f"grey{grey}"] for grey in range(200)]
