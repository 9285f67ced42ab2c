import io
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

import wdsprep
from tests.support.media import save_members
from tests.support.shards import npy
from tests.wdsprep.storage.test_scratch import scratch_before_the_shards
from tests.wdsprep.support import jsonl, samples_of
from train_io import Loader

GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4) / 8


def recipe_of(source, entry=None, **keys):
    return {"sources": {"a": source}, "keep": {"x": {"array": "{x}", **(entry or {})}}, "shuffle": False} | keys


def write(folder, source, entry=None, **keys):
    return wdsprep.write(recipe_of(source, entry, **keys), folder / "out", workers=1)


def stored(folder):
    return [sample["x"] for sample in samples_of(folder / "out")]


def as_files(folder, contents):
    folder.mkdir(exist_ok=True)
    for number, content in enumerate(contents):
        (folder / f"{number}.npy").write_bytes(npy(content) if isinstance(content, np.ndarray) else content)
    return {"files": jsonl(folder / "a.jsonl", [{"x": f"{number}.npy"} for number in range(len(contents))])}


def as_members(folder, arrays):
    (folder / "m.py").write_text("def f(row):\n    return {'x': row['x.npy']}\n")
    members = {f"{number}.x.npy": npy(array) for number, array in enumerate(arrays)}
    return {"shards": save_members(folder / "a.tar", members), "map": f"{folder}/m.py:f"}


def as_json(folder, arrays):
    return {"files": jsonl(folder / "a.jsonl", [{"x": np.asarray(array, object).tolist()} for array in arrays])}


def as_cells(folder, arrays):
    (folder / "a.csv").write_text("x;note\n" + "".join(f"{json.dumps(array.tolist())};a\n" for array in arrays))
    return {"files": str(folder / "a.csv")}


def as_parquet(folder, column):
    pyarrow.parquet.write_table(pa.table({"x": column}), folder / "a.parquet")
    return {"files": str(folder / "a.parquet")}


def as_parquet_lists(folder, arrays):
    return as_parquet(folder, pa.array([each.tolist() for each in arrays], pa.list_(pa.list_(pa.list_(pa.float32())))))


def as_arrow_tensors(folder, arrays):
    return as_parquet(folder, pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack(arrays)))


def as_a_saved_dataset(folder, arrays):
    import datasets

    features = datasets.Features(x=datasets.Array3D(arrays[0].shape, "float32"))
    datasets.Dataset.from_dict({"x": arrays}, features).save_to_disk(folder / "saved")
    return {"hf": str(folder / "saved")}


def from_a_map(folder, arrays):
    code = "import numpy, torch\ndef f(row):\n    return {'x': torch.from_numpy(numpy.load(FOLDER + row['x']))}\n"
    (folder / "m.py").write_text(code.replace("FOLDER", repr(f"{folder}/")))
    return as_files(folder, arrays) | {"map": f"{folder}/m.py:f"}


def as_other_machines_save_them(folder, arrays):
    return as_files(folder, [np.asfortranarray(array).astype(">f4") for array in arrays])


@pytest.mark.parametrize(
    "layout",
    [
        *(as_files, as_members, as_json, as_cells, as_parquet_lists, as_arrow_tensors, as_a_saved_dataset),
        *(from_a_map, as_other_machines_save_them),
    ],
)
def test_every_layout_gives_the_same_arrays_and_the_loader_one_tensor(tmp_path, layout):
    arrays = [GRID + number for number in range(5)]
    (field,) = write(tmp_path, layout(tmp_path, arrays)).fields
    assert (field.dtype, field.shape) == ("float32", (2, 3, 4))
    np.testing.assert_array_equal(stored(tmp_path), np.stack(arrays), strict=True)
    assert torch.equal(next(iter(Loader(tmp_path / "out", 5, shuffle=False)))["x"], torch.from_numpy(np.stack(arrays)))


@pytest.mark.parametrize(
    ("last_shape", "shape"), [((2, 5), (2, None)), ((0, 4), (None, 4)), ((8,), (None, None)), ((), (None, None))]
)
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}], ids=str)
def test_one_row_of_another_shape_makes_every_batch_a_list(tmp_path, small_units, last_shape, shape, options):
    arrays = [np.full((2, 4), number, np.uint8) for number in range(60)] + [np.full(last_shape, 60, np.uint8)]
    assert write(tmp_path, as_files(tmp_path, arrays)).fields[0].shape == shape
    for size in (1, 7):
        batches = [batch["x"] for batch in Loader(tmp_path / "out", size, shuffle=False, **options)]
        assert {type(batch) for batch in batches} == {list}
        for tensor, array in zip((row for batch in batches for row in batch), arrays, strict=True):
            np.testing.assert_array_equal(tensor.numpy(), array.astype(np.int64), strict=True)


def test_the_shape_is_that_of_the_rows_that_are_stored(tmp_path):
    arrays = [np.zeros(2), np.ones(2), np.ones(3)]
    assert write(tmp_path, as_files(tmp_path, arrays), limit={"train": 2}).fields[0].shape == (2,)


def test_a_list_of_datasets_gives_lists_if_any_has_several_shapes(tmp_path):
    for name, arrays in {"fixed": [np.ones(2, np.float16)] * 2, "varying": [np.ones(2), np.ones(3)]}.items():
        write(tmp_path / name, as_files(tmp_path / name, arrays))
    batches = [batch["x"] for batch in Loader([tmp_path / "fixed/out", tmp_path / "varying/out"], 1)]
    assert sorted((len(row), str(row.dtype)) for (row,) in batches) == [(2, "torch.float64")] * 3 + [
        (3, "torch.float64")
    ]
    assert {type(batch) for batch in batches} == {list}


@pytest.mark.parametrize(
    ("rows", "entry", "dtype"),
    [
        ([[1, 2], [3, 4]], {}, "int64"),
        ([[1, 2], [3, 4], [0.1, 2]], {}, "float32"),
        ([[], [True], [False, True]], {}, "bool"),
        ([[0.1, 2]], {"dtype": "float64"}, "float64"),
        ([[0.1, 65_000]], {"dtype": "float16"}, "float16"),
        ([[1.0, 255]], {"dtype": "uint8"}, "uint8"),
        ([7, 8], {}, "int64"),
    ],
)
def test_lists_get_the_given_type_or_that_of_their_values(tmp_path, rows, entry, dtype):
    write(tmp_path, as_json(tmp_path, rows), entry)
    for found, row in zip(stored(tmp_path), rows, strict=True):
        np.testing.assert_array_equal(found, np.array(row, dtype), strict=True)


def test_an_empty_list_has_the_axes_of_the_other_rows_so_that_datasets_loads_it(tmp_path):
    import datasets

    rows = [[], [[1, 2, 3, 4]], [[5, 6, 7, 8]] * 2]
    assert write(tmp_path, as_json(tmp_path, rows)).fields[0].shape == (None, 4)
    assert stored(tmp_path)[0].shape == (0, 4)
    assert datasets.load_dataset(str(tmp_path / "out"), split="train", cache_dir=str(tmp_path))["x.npy"] == rows


def test_an_arrow_tensor_with_permuted_axes_is_refused(tmp_path):
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(GRID.transpose(0, 2, 1))
    with pytest.raises(wdsprep.WdsprepError, match=r"a\.parquet:row 1: .* permuted axes"):
        write(tmp_path, as_parquet(tmp_path, column))


def cropped(row):
    return {"x": row["x"][:1]}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_varying_array_that_a_transform_passes_on_stays_a_list_and_one_that_it_crops_is_stacked(tmp_path, workers):
    write(tmp_path, as_json(tmp_path, [[1], [2], [3], [4, 5]]))
    for transform, kind in ((dict, list), (cropped, torch.Tensor)):
        batches = list(Loader(tmp_path / "out", 2, shuffle=False, sample_transform=transform, num_workers=workers))
        assert [type(batch["x"]) for batch in batches] == [kind, kind]
        assert [row[0] for batch in batches for row in batch["x"]] == [1, 2, 3, 4]


def test_infinities_and_nan_stay_as_they_are(tmp_path):
    write(tmp_path, as_files(tmp_path, [np.array([-np.inf, np.nan, 1])]), {"dtype": "float16"})
    np.testing.assert_array_equal(stored(tmp_path)[0], np.array([-np.inf, np.nan, 1], np.float16), strict=True)


def saved(save, *arguments, **options):
    file = io.BytesIO()
    save(file, *arguments, **options)
    return file.getvalue()


HUGE = npy(np.zeros(1)).replace(b"(1,), }" + b" " * 12, b"(1000000000000,), }")
WRONG_FILES = [
    (pickle.dumps(np.ones(2)), {}, "is a pickle, which is never loaded"),
    (saved(np.save, np.array([{}], object), allow_pickle=True), {}, "holds pickled objects"),
    (saved(np.savez, np.ones(2)), {}, "is an archive"),
    (b"", {}, "is no .npy file"),
    (npy(np.ones(4))[:-1], {}, "is cut short or damaged"),
    (npy(np.ones(4))[:50], {}, "is cut short or damaged"),
    (HUGE, {}, "is cut short or damaged"),
    (np.array(["a"]), {}, "of the type str32, and no real numbers"),
    (np.array([1j]), {}, "of the type complex128"),
    (np.ones((1,) * 9), {}, "has 9 axes"),
    (np.array([0.1]), {}, "the float64 value 0.1, which float32 cannot hold. Give the field a dtype"),
    (np.array([2**24 + 1]), {}, "the int64 value 16777217, which float32 cannot hold"),
    (np.array([2**63 + 1], np.uint64), {}, "9223372036854775809, which float32 cannot hold"),
    (np.array([1.5]), {"dtype": "int16"}, "1.5, which int16 cannot hold"),
    (np.array([np.nan]), {"dtype": "int16"}, "nan, which int16 cannot hold"),
    (np.array([-1]), {"dtype": "uint8"}, "-1, which uint8 cannot hold"),
    (np.array([2]), {"dtype": "bool"}, "2, which bool cannot hold"),
    (np.array([1e5]), {"dtype": "float16"}, "100000.0, which float16 cannot hold"),
]


@pytest.mark.parametrize(("content", "entry", "message"), WRONG_FILES, ids=[each[2] for each in WRONG_FILES])
def test_a_wrong_file_is_a_located_bad_row(tmp_path, content, entry, message):
    good = np.ones(2, np.float32)
    counts = write(tmp_path, as_files(tmp_path, [good, content, good]) | {"on_error": "skip"}, entry).sources["a"]
    assert (counts.documents, counts.dropped) == (2, {"bad_row": 1})
    assert "a.jsonl:2: the array {x}" in counts.bad_rows[0] and message in counts.bad_rows[0]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([[1], [2, 3]], "has lists of different lengths"),
        ([1, None], "holds a null"),
        (["1"], "no real numbers"),
        ({"a": 1}, "is a dict"),
        (None, "is missing"),
        ("[1. 2.]", "is no list as JSON writes one"),
        ("gone.npy", "gone.npy, which does not exist"),
    ],
)
def test_a_wrong_value_ends_the_write_at_its_line(tmp_path, value, message):
    source = {"files": jsonl(tmp_path / "a.jsonl", [{"x": [1], "id": 0}, {"x": value, "id": 1}])}
    with pytest.raises(wdsprep.WdsprepError, match=rf"a\.jsonl:2: .*{message}"):
        write(tmp_path, source)


def test_nulls_and_uneven_lists_in_a_parquet_column_are_bad_rows(tmp_path):
    rows = [[[1, 2]], None, [[1], [2, 3]], [[1, None]], [None, [1]], [], [[], []]]
    source = as_parquet(tmp_path, pa.array(rows, pa.list_(pa.list_(pa.int16())))) | {"on_error": "skip"}
    counts = write(tmp_path, source, allow=["bad_row"]).sources["a"]
    assert counts.dropped == {"bad_row": 3, "blank": 1}
    assert [(array.shape, array.dtype) for array in stored(tmp_path)] == [
        (each, "int16") for each in [(1, 2), (0, 2), (2, 0)]
    ]


def test_equal_arrays_are_copies_however_they_are_written(tmp_path):
    (tmp_path / "a.npy").write_bytes(npy(np.array([1, 2], np.float32)))
    rows = [{"x": value} for value in ([1.0, 2.0], [1, 2], "a.npy", [[1.0, 2.0]])]
    write(tmp_path, {"files": jsonl(tmp_path / "a.jsonl", rows)}, dedup=True)
    assert [array.tolist() for array in stored(tmp_path)] == [[1, 2], [[1, 2]]]


@pytest.mark.parametrize("layout", [as_files, as_members])
def test_arrays_that_are_stored_as_they_lie_stay_out_of_the_scratch_files(tmp_path, layout):
    arrays = [np.full((100, 100), number, np.float32) for number in range(20)]
    sizes = scratch_before_the_shards(recipe_of(layout(tmp_path, arrays)), tmp_path / "out")
    assert 0 < sum(sizes.values()) < sum(array.nbytes for array in arrays) / 20


def test_groups_hold_arrays_of_one_shape_and_refuse_others(tmp_path):
    arrays = [GRID + number for number in range(5)]
    write(tmp_path, as_files(tmp_path, arrays), output={"group": 2})
    assert [group.shape for group in stored(tmp_path)] == [(2, 2, 3, 4), (2, 2, 3, 4), (1, 2, 3, 4)]
    np.testing.assert_array_equal(next(iter(Loader(tmp_path / "out", 5, shuffle=False)))["x"], np.stack(arrays))
    with pytest.raises(wdsprep.RecipeError, match=r"keep\.x has the shape varies x 3 x 4, and output\.group"):
        write(tmp_path / "other", as_files(tmp_path / "other", [GRID, GRID[:1]]), output={"group": 2})


def test_whole_labels_of_any_shape_are_ignored_on_filler(tmp_path):
    recipe = recipe_of(as_json(tmp_path, [[1], [2, 3], [4]])) | {"keep": {"labels": {"array": "{x}"}}}
    wdsprep.write(recipe, tmp_path / "out", workers=1)
    batches = [batch for rank in range(2) for batch in Loader(tmp_path / "out", 1, rank=rank, world_size=2)]
    assert sorted(batch["labels"][0].tolist() for batch in batches if batch["valid"]) == [[1], [2, 3], [4]]
    assert [set(batch["labels"][0].tolist()) for batch in batches if not batch["valid"]] == [{-100}]
