"""Classes that `datasets` has saved as numbers go by their names."""

import difflib

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wdsprep
from tests.wdsprep.support import column, jsonl, write
from wdsprep import RecipeError, WdsprepError


def saved(path, names, labels):
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=names)})
    dataset = datasets.Dataset.from_dict({"text": ["x"] * len(labels), "label": labels}, features=features)
    if path.suffix:
        dataset.to_parquet(path)
        return {"files": str(path)}
    dataset.save_to_disk(path)
    return {"hf": str(path)}


def labels_of(folder, *sources, classes=None, **keys):
    keep = {"labels": {"number": "{label}", "classes": classes}}
    manifest = write(folder, [], sources={f"s{n}": source for n, source in enumerate(sources)}, keep=keep, **keys)
    return column(folder / "out", "labels"), list(manifest.summaries["labels"].classes)


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (None, ([1, 0, 1, 0], ["bad", "good"])),
        (["good", "bad"], ([0, 1, 0, 1], ["good", "bad"])),
        ([0, 1], ([1, 0, 1, 0], ["0", "1"])),
    ],
)
def test_sources_that_number_their_classes_differently_agree(tmp_path, classes, expected):
    first, second = (
        saved(tmp_path / "a", ["bad", "good"], [1, 0]),
        saved(tmp_path / "b.parquet", ["good", "bad"], [0, 1]),
    )
    assert labels_of(tmp_path, first, second, classes=classes) == expected


def test_a_plain_file_beside_them_may_hold_names_or_numbers(tmp_path):
    plain = {"files": jsonl(tmp_path / "b.jsonl", [{"text": "x", "label": label} for label in ("good", 0)])}
    assert labels_of(tmp_path, saved(tmp_path / "a", ["bad", "good"], [0]), plain)[0] == [0, 1, 0]


def test_unlike_names_must_be_listed(tmp_path):
    sources = saved(tmp_path / "a", ["neg", "pos"], [1]), saved(tmp_path / "b", ["bad", "good"], [1])
    with pytest.raises(RecipeError, match="one source has the class bad, and another has neg, pos"):
        labels_of(tmp_path, *sources)
    assert labels_of(tmp_path, *sources, classes=["neg", "pos", "bad", "good"])[0] == [1, 3]


def test_a_map_hides_what_the_numbers_mean_so_sources_that_disagree_stop(tmp_path):
    (tmp_path / "m.py").write_text("def f(row):\n    return row | {'label': 1 - row['label']}\n")
    flipped = saved(tmp_path / "b", ["good", "bad"], [0]) | {"map": f"{tmp_path}/m.py:f"}
    sources = saved(tmp_path / "a", ["bad", "good"], [1]), flipped
    with pytest.raises(WdsprepError, match=r"after the map of sources\.s1.*\[classes\]"):
        labels_of(tmp_path, *sources)
    assert labels_of(tmp_path, *sources, allow="classes")[0] == [1, 1]


def test_the_files_of_one_source_must_agree(tmp_path):
    saved(tmp_path / "a.parquet", ["bad", "good"], [1]), saved(tmp_path / "b.parquet", ["good", "bad"], [1])
    with pytest.raises(RecipeError, match="number their classes differently"):
        labels_of(tmp_path, {"files": str(tmp_path / "*.parquet")})


@pytest.mark.parametrize("classes", [None, [0, 1], ["bad", "good"]])
def test_minus_one_is_no_class(tmp_path, classes):
    assert labels_of(tmp_path, saved(tmp_path / "a", ["bad", "good"], [0, 1, -1, 1]), classes=classes)[0] == [0, 1, 1]
    assert wdsprep.info(tmp_path / "out")["dropped"] == {"unlabelled": 1}


def test_many_unlabelled_rows_stop_the_write(tmp_path):
    source = saved(tmp_path / "a", ["bad", "good"], [0, -1, -1])
    with pytest.raises(WdsprepError, match=r"2 of 3 rows .*\[unlabelled\]"):
        labels_of(tmp_path, source)
    assert labels_of(tmp_path, source, allow="unlabelled")[0] == [0]


def test_a_skipped_row_costs_no_search_for_a_similar_class(tmp_path, monkeypatch):
    monkeypatch.setattr(difflib, "get_close_matches", None)
    source = {"files": jsonl(tmp_path / "b.jsonl", [{"text": "x", "label": name} for name in ("good", "god")])}
    assert labels_of(tmp_path, source | {"on_error": "skip"}, classes=["good"])[0] == [0]


def test_a_float32_column_is_stored_as_it_is(tmp_path):
    values = np.random.default_rng(0).uniform(1e7, 1e17, 500).astype("float32") / np.float32(10) ** (
        np.arange(500) % 9
    ).astype("float32")
    pq.write_table(pa.table({"text": ["x"] * 500, "n": values}), tmp_path / "a.parquet")
    write(tmp_path, [], source={"files": str(tmp_path / "a.parquet")}, keep={"n": {"number": "{n}"}})
    assert column(tmp_path / "out", "n") == values.tolist()
