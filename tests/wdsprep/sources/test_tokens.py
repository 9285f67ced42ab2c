import io
import pickle

import numpy as np
import pytest

from tests.support.reading import recipe_for
from wdsprep.errors import WdsprepError
from wdsprep.sources import divide_into_parts, find_inputs, read_tokens


def npy(array):
    np.save(data := io.BytesIO(), array)
    return data.getvalue()


def tokens(path, size=50, **source):
    recipe = recipe_for({"tokens": path, **source})
    source = recipe.sources["s"]
    parts = [part for file in find_inputs(recipe)["s"].files for part in divide_into_parts(source, file, size)]
    pieces = [read_tokens(source, part) for part in parts]
    assert all(part.long for part in parts)
    assert all(piece.dtype == np.uint32 for piece in pieces)
    return np.concatenate(pieces).tolist()


@pytest.mark.parametrize("dtype", ["u1", "i1", "<u2", ">u2", "<i4", ">u4", "<u8", ">i8"])
@pytest.mark.parametrize("size", [1, 50, 10**6])
def test_any_integer_type_gives_every_id(save, dtype, size):
    ids = np.arange(101).astype(dtype)
    assert tokens(save("a.npy", npy(ids)), size) == list(range(101))
    assert tokens(save("a.bin", ids.tobytes()), size, dtype=dtype) == list(range(101))


def test_a_folder_gives_its_arrays_in_order_and_empty_ones_are_harmless(save, tmp_path):
    save("b.NPY", npy(np.arange(4, 10).reshape(2, 3))), save("a.npy", npy(np.arange(4)))
    save("c.npy", npy(np.array([]))), save("d.npy", b""), save("README.md", "about")
    assert tokens(tmp_path) == list(range(10))


def test_the_header_of_an_llm_c_file_is_not_read_as_ids(save):
    header = np.array([20240520, 1, 3] + [0] * 253, "<i4").tobytes()
    assert tokens(save("a.bin", header + np.array([7, 8, 9], "<u2").tobytes()), dtype="uint16") == [7, 8, 9]


@pytest.mark.parametrize("first", [0x0280, 0x0480, 0x8B1F])
def test_raw_ids_may_begin_like_a_pickle_or_an_archive(save, first):
    assert tokens(save("a.bin", np.array([first, 5], "<u2").tobytes()), dtype="uint16") == [first, 5]


IDS = np.arange(1000, 1100)


@pytest.mark.parametrize(
    ("name", "data", "dtype", "cause"),
    [
        ("a.npy", npy(np.ones(3)), None, "float64"),
        ("a.npy", npy(np.array([[1], [1, 2]], object)), None, "pickled"),
        ("a.npy", pickle.dumps([1]), None, "pickle"),
        ("a.npy", npy(np.array([1] * 30 + [-100])), None, "index 30 is -100"),
        ("a.npy", npy(np.array([1 << 32])), None, "is 4294967296"),
        ("a.npy", npy(IDS)[:-8], None, "cut short"),
        ("a.npy", npy(IDS)[:20], None, "damaged"),
        ("a.npy", npy(IDS) * 2, None, "one array a file"),
        ("a.npy", npy(IDS.reshape(10, 10).T), None, "Fortran"),
        ("a.npy", npy(IDS), "uint16", "holds int64"),
        ("a.bin", IDS.tobytes(), None, "dtype: uint16"),
        ("a.bin", IDS.tobytes(), "float32", "no integer type"),
        ("a.bin", IDS.astype("u2").tobytes(), "uint32", "narrower"),
        ("a.bin", IDS.astype("u4").tobytes(), "uint16", "wider"),
        ("a.bin", (IDS * 1000 % 150_000).astype("u4").tobytes(), "uint16", "wider"),
        ("a.bin", IDS.astype("u2").tobytes()[:-1], "uint16", "no multiple"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_what_is_not_token_ids_is_refused(save, name, data, dtype, cause):
    with pytest.raises(WdsprepError, match=cause):
        tokens(save(name, data), dtype=dtype)
