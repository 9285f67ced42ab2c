"""A source's `rows`. What the same rows give as a JSONL file is the expected result."""

import io
import itertools
import threading
import weakref
import zipfile

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image

import wdsprep
from tests.support.images import photo
from tests.support.processes import run_cli
from tests.wdsprep.support import GPT2, SMOL, auto, column, files_of, ids_of, samples_of, sentences
from wdsprep import RecipeError, WdsprepError
from wdsprep.sources.objects import batches, copies

TEXTS = sentences(300)
ROWS = [{"text": text, "n": n} for n, text in enumerate(TEXTS)]


class Numbered(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return ROWS[index]


KINDS = {
    "Dataset": lambda: datasets.Dataset.from_list(ROWS),
    "selected Dataset": lambda: datasets.Dataset.from_list(ROWS[::-1] * 2).select(range(299, -1, -1)),
    "torch-formatted Dataset": lambda: datasets.Dataset.from_list(ROWS).with_format("torch", columns=["n"]),
    "transformed Dataset": lambda: datasets.Dataset.from_dict({"n": range(300)}).with_transform(
        lambda batch: {"text": [TEXTS[n] for n in batch["n"]], **batch}
    ),
    "IterableDataset": lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(3).with_format("numpy"),
    "DataFrame": lambda: pd.DataFrame(ROWS, index=range(600, 0, -2)),
    "DataFrame of objects": lambda: pd.DataFrame(ROWS, dtype=object),
    "categorical DataFrame": lambda: pd.DataFrame(ROWS).astype({"text": "category"}),
    "Table": lambda: pa.concat_tables([pa.Table.from_pylist(ROWS[:7]), pa.Table.from_pylist(ROWS[7:])]),
    "Table of views": lambda: pa.table({"text": pa.array(TEXTS, pa.string_view()), "n": range(300)}),
    "RecordBatch": lambda: pa.RecordBatch.from_pylist(ROWS),
    "list": lambda: ROWS,
    "generator": lambda: (row for row in ROWS),
    "generator function": lambda: lambda: (row for row in ROWS),
    "function of a DataFrame": lambda: lambda: pd.DataFrame(ROWS),
    "DataFrame with types that Arrow lacks": lambda: pd.DataFrame(ROWS).astype({"n": "Sparse[int]"}).assign(z=1j),
    "torch Dataset": Numbered,
}


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_BYTES", 500)
    monkeypatch.setattr(copies, "FIRST_FILE_BYTES", 1500)


def recipe(rows, source=None, **keys):
    sources = {"a": {"rows": rows, **(source or {})}}
    sequence = {"mode": "ragged", "length": 256}
    return {"tokenizer": GPT2, "sources": sources, "sequence": sequence, "shuffle": False, **keys}


def write(folder, *arguments, overwrite=False, **keys):
    return wdsprep.write(recipe(*arguments, **keys), folder, workers=1, overwrite=overwrite)


def kept(folder, rows, keep, source=None, **keys):
    wdsprep.write({"sources": {"a": {"rows": rows, **(source or {})}}, "keep": keep, "shuffle": False, **keys}, folder)
    return samples_of(folder)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_rows_gives_auto_tokenizers_ids_and_is_known_by_its_content(tmp_path, kind, capsys):
    keep = {"n": {"number": "{n}", "dtype": "int32"}}
    write(tmp_path, KINDS[kind](), keep=keep)
    assert (column(tmp_path), column(tmp_path, "n")) == (list(map(ids_of, TEXTS)), list(range(300)))
    write(tmp_path, KINDS[kind](), keep=keep)
    assert "Nothing to do" in capsys.readouterr().err
    assert not (tmp_path / ".wdsprep/scratch").exists()


@pytest.mark.parametrize("make", [list, pd.DataFrame, datasets.Dataset.from_list])
def test_a_change_in_the_last_row_is_never_taken_for_the_finished_dataset(tmp_path, make):
    write(tmp_path, make(ROWS))
    with pytest.raises(WdsprepError, match="--overwrite"):
        write(tmp_path, make([*ROWS[:-1], {"text": "changed", "n": 299}]))


def test_a_tables_chunks_do_not_change_the_shuffled_shards(tmp_path):
    whole = write(tmp_path / "whole", pa.Table.from_pylist(ROWS), shuffle=True)
    chunked = write(tmp_path / "chunked", KINDS["Table"](), shuffle=True)
    assert (whole.fingerprint, whole.shardlist) == (chunked.fingerprint, chunked.shardlist)


def test_an_iterable_is_read_once_and_its_rows_are_not_held(tmp_path):
    class Row(dict):
        __hash__ = object.__hash__

    class Once:
        passes = most_alive = 0

        def __iter__(self):
            self.passes += 1
            alive = weakref.WeakSet()
            for row in map(Row, ROWS):
                alive.add(row)
                self.most_alive = max(self.most_alive, len(alive))
                yield row

    write(tmp_path, rows := Once(), dedup=True, holdout=0.1, decontaminate=["validation"])
    assert (rows.passes, rows.most_alive <= 3) == (1, True)


def test_a_limit_ends_an_endless_iterable_and_a_rerun_compares_what_was_read(tmp_path, capsys):
    def endless(changed=None):
        return ({"text": f"row {n // 2}" if n != changed else "changed"} for n in itertools.count())

    settings = {"dedup": True, "limit": {"train": 400}}
    write(tmp_path, endless(), **settings)
    assert column(tmp_path) == [ids_of(f"row {n}") for n in range(400)]
    write(tmp_path, endless(), **settings)
    assert "Nothing to do" in capsys.readouterr().err
    with pytest.raises(WdsprepError, match="--overwrite"):
        write(tmp_path, endless(changed=790), **settings)


def test_under_a_limit_held_out_rows_are_still_read_whole(tmp_path):
    sources = {"a": {"rows": TEXTS[-1:] + sentences(5, seed=1)}, "held": {"rows": iter(TEXTS), "into": "test"}}
    manifest = write(tmp_path, None, sources=sources, dedup=True, limit={"train": 5, "test": 2})
    assert column(tmp_path) == list(map(ids_of, sentences(5, seed=1)))
    assert manifest.sources["held"].read == 300


@pytest.mark.parametrize("make", [lambda: (row for row in ROWS), lambda: iter(ROWS)], ids=["generator", "iterator"])
def test_an_iterator_that_a_preview_has_begun_is_refused(tmp_path, make):
    shown = wdsprep.preview(used := recipe(make()))
    assert "counts only the first" in str(shown) and shown.samples[0].spans[0].text == TEXTS[0]
    with pytest.raises(RecipeError, match=r"an earlier preview, write or source has read from.* Make it again"):
        wdsprep.write(used, tmp_path)


def test_so_is_one_that_a_function_returns_again(tmp_path):
    begun = iter(ROWS)
    wdsprep.preview(used := recipe(lambda: begun))
    with pytest.raises(RecipeError, match="an earlier preview, write or source has read from"):
        wdsprep.write(used, tmp_path)


def test_a_wrong_recipe_leaves_an_iterator_unread(tmp_path):
    with pytest.raises(WdsprepError, match="tokenizer"):
        write(tmp_path, rows := iter(ROWS), tokenizer=str(tmp_path / "none"))
    assert write(tmp_path, rows).splits["train"].samples == 300


def test_a_preview_scales_its_estimate_to_all_rows():
    assert wdsprep.preview(recipe(KINDS["Dataset"]())).rows == pytest.approx(300, rel=0.05)


def test_an_iterable_that_fails_gives_no_dataset(tmp_path):
    def failing():
        yield from ROWS
        raise OSError("the database is gone")

    with pytest.raises(WdsprepError, match=r"sources.a.rows raised OSError: the database is gone \(.*after 300 rows"):
        write(tmp_path / "out", failing())
    assert files_of(tmp_path) == {}


@pytest.mark.parametrize("make", [list, pd.DataFrame])
def test_pythons_values_arrive_as_they_are(tmp_path, make):
    values = [{"x": 1}, {"x": 2.5, "y": None}, "word", [1, "a"], 10**30, None]
    rows = [{"id": "i", "value": value} for value in values]
    stored = [sample["v"] for sample in kept(tmp_path, make(rows), {"v": "{value}", "id": "{id}"})]
    assert stored == ['{"x": 1}', '{"x": 2.5, "y": null}', "word", '[1, "a"]', str(10**30), ""]


@pytest.mark.parametrize("more", [{}, {"objects": [{}, []]}], ids=["typed", "with objects"])
def test_a_frames_missing_values_are_blank_and_its_numbers_keep_their_digits(tmp_path, more):
    columns = {
        "whole": pd.array([2**60 + 1, None], "Int64"),
        "short": np.array([0.1, np.nan], np.float32),
        "word": ["a", None],
        "day": pd.to_datetime(["2024-01-02", None]),
    }
    template = {"v": "{whole}|{short}|{word}|{day}|{id}"}
    samples = kept(tmp_path, pd.DataFrame(columns | more | {"id": [1, 2]}), template)
    assert [sample["v"] for sample in samples] == [f"{2**60 + 1}|0.1|a|2024-01-02 00:00:00|1", "||||2"]


@pytest.mark.parametrize(
    "rows",
    [pd.Series(["a", None]), pd.Series(["a", None], dtype="string"), [{"text": "a"}, {"text": pd.NA}]],
    ids=["NaN", "NA", "NA in a dict"],
)
def test_pandas_missing_values_are_blank_outside_a_frame_too(tmp_path, rows):
    assert write(tmp_path, rows, allow=["blank"]).sources["a"].dropped == {"blank": 1}


MONTHS = pd.DataFrame({"month": pd.PeriodIndex(["2020-01", None], freq="M"), "n": [0, 1]})
each_frame_of_months = pytest.mark.parametrize(
    "frame",
    [MONTHS, MONTHS.set_index("month"), MONTHS.astype({"month": "category"})],
    ids=["column", "index", "category"],
)


@pytest.mark.parametrize("make", [pd.DataFrame.reset_index, pa.Table.from_pandas])
@each_frame_of_months
def test_a_period_is_its_text_and_not_its_count_from_1970(tmp_path, frame, make):
    assert [sample["v"] for sample in kept(tmp_path, make(frame), {"v": "{n}:{month}"})] == ["0:2020-01", "1:"]


@each_frame_of_months
def test_so_it_is_in_a_file_that_is_read_without_pandas(tmp_path, frame):
    frame.to_feather(tmp_path / "months.arrow")
    (tmp_path / "recipe.yaml").write_text("sources: {a: {files: months.arrow}}\nkeep: {v: '{n}:{month}'}")
    assert run_cli("write", tmp_path / "recipe.yaml", "-o", tmp_path / "out").returncode == 0
    assert sorted(sample["v"] for sample in samples_of(tmp_path / "out")) == ["0:2020-01", "1:"]


def test_a_streamed_dataset_comes_in_its_epochs_order(tmp_path):
    rows = datasets.Dataset.from_list(ROWS).to_iterable_dataset(3).shuffle(seed=0, buffer_size=10)
    rows.set_epoch(3)
    write(tmp_path, rows)
    assert column(tmp_path) == [ids_of(row["text"]) for row in rows]


def test_a_datasets_image_in_an_archive_names_the_map_that_opens_it(tmp_path):
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("a.jpg", photo(0))
    features, keep = datasets.Features(image=datasets.Image()), {"png": {"image": "{image}"}}
    rows = datasets.Dataset.from_dict({"image": [f"zip://a.jpg::{tmp_path}/photos.zip"]}, features)
    with pytest.raises(WdsprepError, match=r"have a map open it, as datasets.Image\(\).decode_example does"):
        kept(tmp_path / "out", rows, keep)
    opening = {"map": lambda row: {"image": datasets.Image().decode_example(row["image"])}}
    (sample,) = kept(tmp_path / "out", rows, keep, opening)
    assert np.array_equal(Image.open(io.BytesIO(sample["png"])), Image.open(io.BytesIO(photo(0))))


def test_keys_may_be_missing_from_all_later_rows_and_those_are_counted(tmp_path):
    manifest = write(tmp_path, ROWS[:20] + [{"other": "x" * 100}] * 300, allow=["blank"])
    assert (manifest.sources["a"].documents, manifest.sources["a"].dropped) == (20, {"blank": 300})


CHATS = [
    [{"role": "user", "content": f"Add {n}"}, {"role": "assistant", "content": f"It is {n}.", "weight": 1}]
    for n in range(5)
]


def frame_from_parquet(rows):
    pd.DataFrame(rows).to_parquet(file := io.BytesIO())
    return pd.read_parquet(file)


def dataset_of_json(rows):
    return datasets.Dataset.from_list(rows, datasets.Features(messages=datasets.List(datasets.Json()))).with_format(
        "numpy", columns=[]
    )


@pytest.mark.parametrize("make", [list, pd.DataFrame, frame_from_parquet, datasets.Dataset.from_list, dataset_of_json])
def test_chats_come_from_every_kind(tmp_path, make):
    write(tmp_path, make([{"messages": chat} for chat in CHATS]), {"messages": "messages"}, tokenizer=SMOL)
    assert column(tmp_path) == auto(SMOL).apply_chat_template(CHATS)["input_ids"]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_datasets_images_stay_their_files_and_its_classes_keep_their_names(tmp_path, streamed):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["dog", "cat"]))
    rows = datasets.Dataset.from_dict({"image": [{"bytes": photo(n)} for n in range(3)], "label": [1, 0, 1]}, features)
    keep = {"jpg": {"image": "{image}"}, "cls": {"number": "{label}"}}
    samples = kept(tmp_path, rows.to_iterable_dataset() if streamed else rows, keep)
    assert [(sample["jpg"], sample["cls"]) for sample in samples] == [(photo(0), 1), (photo(1), 0), (photo(2), 1)]
    assert wdsprep.info(tmp_path)["summaries"]["cls"]["classes"] == {"dog": 1, "cat": 2}


def test_pillows_images_and_views_of_a_tensor_are_kept_exactly(tmp_path, capsys):
    pixels = np.random.default_rng(0).integers(0, 255, (4, 5, 3), np.uint8)

    def rows():
        return [{"image": Image.fromarray(pixels), "vector": row} for row in torch.arange(12.0).view(3, 4)]

    keep = {"one": {"image": "{image}"}, "several": {"images": "{image}"}, "vector": {"array": "{vector}"}}
    samples = kept(tmp_path, rows(), keep)
    assert np.array_equal(Image.open(io.BytesIO(samples[0]["one"])), pixels)
    assert samples[0]["several"] == [samples[0]["one"]]
    assert [sample["vector"].tolist() for sample in samples] == np.arange(12).reshape(3, 4).tolist()
    kept(tmp_path, rows(), keep)
    assert "Nothing to do" in capsys.readouterr().err


def test_paths_start_at_the_working_folder_and_may_not_leave_it(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    for name in ("work/in.jpg", "out.jpg"):
        (tmp_path / name).write_bytes(photo(0))
    assert kept(tmp_path / "a", [{"file": "in.jpg"}], {"jpg": {"image": "{file}"}})[0]["jpg"] == photo(0)
    with pytest.raises(WdsprepError, match=r"outside the working folder.*outside_paths"):
        kept(tmp_path / "b", [{"file": "../out.jpg"}], {"jpg": {"image": "{file}"}})


@pytest.mark.parametrize("make", [list, pd.DataFrame])
def test_a_bad_row_is_named_by_its_index(tmp_path, make):
    rows = [{"n": "seven" if n == 287 else str(n), "filling": "x" * 50} for n in range(300)]
    with pytest.raises(WdsprepError, match=r"^sources.a.rows:index 287: "):
        kept(tmp_path, make(rows), {"n": {"number": "{n}"}})


@pytest.mark.parametrize(
    ("rows", "source", "message"),
    [
        (datasets.DatasetDict(train=None), {}, r"is a DatasetDict with the keys \['train'\]. Give one split"),
        ({"text": ["a"]}, {}, r"pyarrow.table\(columns\)"),
        ("data.jsonl", {}, "For a file write files"),
        (lambda: "data.jsonl", {}, "For a file write files"),
        (7, {}, "Give a Dataset, a table, or any iterable"),
        ([{"text": "a"}, ("b",)], {}, "rows:index 1 is a tuple, and a row must be a dict"),
        ([{"text": "a", "lock": threading.Lock()}], {}, "rows:index 0 cannot be sent to a worker.* Give values that"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), {}, "two columns called text"),
        (pd.DataFrame({"body": ["a"]}), {}, r"uses \{text\}, but the columns of sources.a.rows are body"),
        ([{"body": "a"}], {}, r"uses \{text\}, but the columns of sources.a.rows are body"),
        (ROWS, {"format": "csv"}, "rows come from no file, so format cannot apply"),
        (ROWS, {"files": "a.csv"}, "not files and rows"),
        ([], {}, "the input is empty"),
        (pa.table({"text": pa.array([], pa.string())}), {}, "the input is empty"),
    ],
)
def test_what_is_no_rows_is_an_error_that_names_the_fix(tmp_path, rows, source, message):
    with pytest.raises(WdsprepError, match=message):
        write(tmp_path, rows, source)


def test_the_manifest_holds_only_the_kind_of_the_rows(tmp_path):
    assert write(tmp_path, pd.DataFrame(ROWS)).recipe["sources"]["a"]["rows"] == "DataFrame"


def test_rows_reach_the_workers_through_a_bucket_and_leave_nothing_there(bucket):
    wdsprep.write(recipe(iter(ROWS)), f"{bucket}/out", scratch=f"{bucket}/scratch", workers=2)
    assert column(f"{bucket}/out") == list(map(ids_of, TEXTS))
    assert all(name.startswith("out/") for name in files_of(bucket))
