"""An array in another tool's tars has one type in all batches."""

import io
import json

import numpy as np
import pytest
import torch

from tests.support.shards import npy, tar_member
from train_io import DatasetError, Loader, Mix
from train_io.format.checksums import json_checksum
from wdsprep.commands.index import index

HUGE = (1 << 63) + 1


def indexed(folder, arrays):
    """Two samples to a tar. None leaves the member out, and bytes are stored as they are."""
    folder.mkdir(exist_ok=True)
    for first in range(0, len(arrays), 2):
        members = []
        for row, array in enumerate(arrays[first : first + 2], first):
            members.append(tar_member(f"{row}.txt", folder.name.encode()))
            if array is not None:
                members.append(tar_member(f"{row}.x.npy", array if isinstance(array, bytes) else npy(array)))
        (folder / f"{first}.tar").write_bytes(b"".join(members) + bytes(1024))
    index(f"{folder}/*.tar", folder)
    return folder


def types_and_rows(data, batch_size):
    batches = [batch["x"] for batch in Loader(data, batch_size, shuffle=False)]
    rows = [None if row is None else row.tolist() for batch in batches for row in batch]
    return {getattr(batch, "dtype", list) for batch in batches}, rows


def edit_tars(folder, edit):
    content = json.loads((folder / "manifest.json").read_text())
    del content["checksum"]
    edit(content["inputs"]["train"])
    (folder / "manifest.json").write_text(json.dumps(content | {"checksum": json_checksum(content)}))


ONES = np.ones(2, np.uint8)
CASES = {
    "alike": ([ONES, ONES, ONES], torch.int64),
    "numbers": ([np.float16(1), np.float16(2), np.float16(3)], torch.float16),
    "empty": ([np.ones((0, 2), bool)] * 3, torch.bool),
    "other layouts": ([np.eye(2, 3, 1, "f4"), np.eye(2, 3, 1, ">f4"), np.eye(2, 3, 1, "f4", "F")], torch.float32),
    "a later fraction": ([ONES, ONES, np.array([0.5, 1])], torch.float64),
    "a later huge value": ([ONES, np.ones(2, np.uint64), np.array([1, HUGE], ">u8")], torch.uint64),
    "small uint64": ([np.int8(-1), np.uint64(1), np.uint64(HUGE - 2)], torch.int64),
    "no common type": ([np.int8(-1), np.int8(1), np.uint64(HUGE)], list),
    "another shape in the tar": ([ONES, np.ones(3), ONES], list),
    "another shape in a later tar": ([ONES, ONES, np.ones((1, 2), np.uint8)], list),
    "missing once": ([None, ONES, ONES], list),
    "missing from a tar": ([ONES, ONES, None], list),
}


@pytest.mark.parametrize("case", CASES)
def test_the_type_is_that_of_the_whole_split_at_any_batch_size(tmp_path, case):
    arrays, expected = CASES[case]
    indexed(tmp_path, arrays)
    for batch_size in (1, 3):
        rows = [None if array is None else array.tolist() for array in arrays]
        assert types_and_rows(tmp_path, batch_size) == ({expected}, rows)


@pytest.mark.parametrize(
    ("other", "expected"),
    [(ONES, torch.int64), (np.ones(2, np.float32), torch.float64), (np.ones(3, np.uint8), list), (None, list)],
)
def test_the_type_is_that_of_all_datasets_in_a_list_or_a_mix(tmp_path, other, expected):
    folders = [indexed(tmp_path / "a", [ONES, ONES]), indexed(tmp_path / "b", [other, other])]
    for data in (folders, Mix(dict.fromkeys(folders, 1), 4)):
        assert types_and_rows(data, 1)[0] == {expected}


def test_all_versions_of_the_npy_format_are_understood(tmp_path):
    files = [io.BytesIO() for _ in range(3)]
    for version, file in enumerate(files, 1):
        np.lib.format.write_array(file, ONES * version, (version, 0))
    indexed(tmp_path, [file.getvalue() for file in files])
    assert types_and_rows(tmp_path, 1) == ({torch.int64}, [[1, 1], [2, 2], [3, 3]])


@pytest.mark.parametrize("content", [b"", b"\x93NUMPY\x02\x00\xff\xff\xff\xff", npy(np.ones(2, np.uint64))[:-3]])
def test_a_broken_array_stops_only_those_who_ask_for_it(tmp_path, content):
    indexed(tmp_path, [ONES, content])
    assert len(list(Loader(tmp_path, 1, fields=["txt"]))) == 2
    with pytest.raises(DatasetError, match="is not a plain NumPy array"):
        list(Loader(tmp_path, 1))


def test_where_an_older_index_takes_part_the_batch_decides(tmp_path):
    old, new = indexed(tmp_path / "old", [ONES, np.ones(3, np.uint8)]), indexed(tmp_path / "new", [ONES, ONES])
    edit_tars(old, lambda tars: tars.pop("tensors"))
    for data in (old, [old, new]):
        assert [types_and_rows(data, batch_size)[0] for batch_size in (1, 4)] == [{torch.int64}, {list}]


def test_a_shape_that_the_tars_do_not_have_is_an_error(tmp_path):
    edit_tars(indexed(tmp_path, [ONES]), lambda tars: tars["tensors"]["x.npy"].update(shape=[3]))
    with pytest.raises(DatasetError, match=r"0\.tar does not hold the samples that the manifest"):
        list(Loader(tmp_path, 1))
