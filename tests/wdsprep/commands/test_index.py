import gzip
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import torch
import webdataset

from tests.support.shards import npy, tar_member, write_counting
from tests.train_io.helpers import Job, check_resuming_at_every_step
from train_io import DatasetError, Loader, pipeline
from train_io.dataset import Dataset
from train_io.format.checksums import file_checksum
from wdsprep import WdsprepError
from wdsprep.commands.index import index

END = bytes(1024)


def stock_shards(folder, sizes=(23, 1, 0, 17)):
    folder.mkdir(exist_ok=True)
    rows = iter(range(sum(sizes)))
    for number, size in enumerate(sizes):
        with webdataset.TarWriter(str(folder / f"part-{number}.tar")) as sink:
            for _, row in zip(range(size), rows, strict=False):
                sink.write({"__key__": f"k{row}", "ids.npy": np.full(3, row, np.uint16), "jpg": b"%d" % row * 37 * row})
    return folder


def gnu_shards(folder, format):
    for number, rows in enumerate([range(30), range(30, 41)]):
        files = folder / "files" / str(number) / ("v1.0-é" + "long" * 20)
        files.mkdir(parents=True)
        (files / "README").write_text("no sample")
        for row in rows:
            key = f"{row:0{40 if format == 'ustar' else 140}d}"
            (files / f"{key}.ids.npy").write_bytes(npy(np.full(3, row, ">i4")))
            (files / f"{key}.JPG").write_bytes(b"%d" % row * 37 * row)
        command = ["tar", "-cf", folder / f"part-{number}.tar", f"--format={format}", "--sort=name", "."]
        subprocess.run(command, cwd=files.parent, check=True)
    return folder


def checked_ids(batch):
    rows = batch["ids"][:, 0].tolist()
    assert batch["ids"].dtype == torch.int64 and batch["jpg"] == [b"%d" % row * 37 * row for row in rows]
    return batch["ids"][batch["valid"], 0].tolist()


@pytest.mark.parametrize("writer", ["webdataset", "ustar", "gnu", "pax"])
def test_other_tools_shards_give_an_exact_resumable_epoch_on_three_ranks(tmp_path, writer):
    folder = stock_shards(tmp_path) if writer == "webdataset" else gnu_shards(tmp_path, writer)
    tars = {path: path.read_bytes() for path in sorted(folder.glob("*.tar"))}
    manifest = index(f"{folder}/*.tar", folder)
    assert all(path.read_bytes() == data for path, data in tars.items())
    assert [shard.checksum for shard in manifest.shardlist] == [file_checksum(data) for data in tars.values()]
    assert sorted(row for step in Job(folder, 4, 3, ids=checked_ids).steps() for row in step) == list(range(41))
    check_resuming_at_every_step(
        lambda: Job(folder, 4, 3, ids=checked_ids), lambda state: Job(folder, 6, 2, state=state, ids=checked_ids)
    )
    stock = list(webdataset.WebDataset(list(map(str, tars)), shardshuffle=False))
    for ours, theirs in zip(pipeline(folder, shuffle=False), stock, strict=True):
        assert all(ours[name] == theirs[name] for name in ("__key__", "ids.npy", "jpg"))
    row = Dataset(folder).row(40)
    assert (row["__key__"], row["ids"].tolist(), row["jpg"]) == (stock[40]["__key__"], [40] * 3, stock[40]["jpg"])


def test_a_second_split_joins_the_first_on_s3(tmp_path, upload):
    url = upload(stock_shards(tmp_path))
    index(url + "/part-3.tar", url, split="validation")
    manifest = index(url + "/part-{0..2}.tar", url + "/")
    assert {shard.split for shard in manifest.shardlist} == {"train"}
    for split, rows in [("train", range(24)), ("validation", range(24, 41))]:
        [batch] = Loader(url, 50, split=split, shuffle=False, fields=["__key__"])
        assert batch["__key__"] == [f"k{row}" for row in rows]
    with pytest.raises(WdsprepError, match="Pass --overwrite"):
        index(url + "/part-0.tar", url)
    with pytest.raises(WdsprepError, match="in the split 'validation' already"):
        index(url + "/*.tar", url, overwrite=True)
    assert index(url + "/part-0.tar", url, overwrite=True).splits["train"].samples == 23


def test_members_that_are_missing_or_differ_in_shape_come_as_lists(tmp_path):
    members = [("a.x.npy", npy(np.arange(2))), ("a.txt", b"hi"), ("b.x.npy", npy(np.arange(3)))]
    (tmp_path / "0.tar").write_bytes(b"".join(tar_member(*member) for member in members) + END)
    index(tmp_path / "0.tar", tmp_path)
    [batch] = Loader(tmp_path, 2, shuffle=False)
    assert ([row.tolist() for row in batch["x"]], batch["txt"]) == ([[0, 1], [0, 1, 2]], [b"hi", None])
    with pytest.raises(ValueError, match="no field 'text'"):
        Loader(tmp_path, 2, fields=["text"])


def test_an_array_keeps_its_suffix_where_its_name_is_taken(tmp_path):
    members = [("a.x", b"raw"), ("a.x.npy", npy(np.int8(1))), ("a.valid.npy", npy(np.int8(2)))]
    (tmp_path / "0.tar").write_bytes(b"".join(tar_member(*member) for member in members) + END)
    index(tmp_path / "0.tar", tmp_path)
    assert list(Loader(tmp_path, 1)) == [{"x": [b"raw"], "x.npy": 1, "valid.npy": 2, "valid": True}]


@pytest.mark.parametrize(
    ("arrays", "dtype"),
    [
        ([np.array([1], np.uint64), np.array([(1 << 63) - 1], np.uint64)], torch.int64),
        ([np.array([1], np.uint64), np.array([(1 << 64) - 1], ">u8")], torch.uint64),
        ([np.array([-1], np.int8), np.array([(1 << 63) - 1], np.uint64)], torch.int64),
        ([np.array([-1], np.int8), np.array([(1 << 63) + 1], np.uint64)], None),
    ],
)
def test_a_uint64_keeps_its_value_even_if_int64_cannot_hold_it(tmp_path, arrays, dtype):
    members = [tar_member(f"{row}.hash.npy", npy(array)) for row, array in enumerate(arrays)]
    (tmp_path / "0.tar").write_bytes(b"".join(members) + END)
    index(tmp_path / "0.tar", tmp_path)
    [batch] = Loader(tmp_path, 2, shuffle=False)
    assert [row.tolist() for row in batch["hash"]] == [array.tolist() for array in arrays]
    assert getattr(batch["hash"], "dtype", None) == dtype


def test_a_pickled_array_is_never_loaded(tmp_path):
    (tmp_path / "0.tar").write_bytes(tar_member("a.x.npy", npy(np.array([{}]))) + END)
    index(tmp_path / "0.tar", tmp_path)
    with pytest.raises(DatasetError, match=r"a\.x\.npy in .*0\.tar is not a plain NumPy array"):
        list(Loader(tmp_path, 1))


def header(name, **attributes):
    info = tarfile.TarInfo(name)
    for attribute, value in attributes.items():
        setattr(info, attribute, value)
    return info.tobuf(tarfile.GNU_FORMAT)


A, B = tar_member("a.txt", b"a" * 600), tar_member("b.txt", b"b")
BAD_TARS = {
    "compressed with gzip": gzip.compress(A + END),
    "'a' are not adjacent": A + B + tar_member("a.jpg", b"") + END,
    "has 'txt' twice": A + A + END,
    "lacks the zeros": A + B,
    "is cut short": A + B[:100],
    "unexpected end of data": A[:700],
    "damaged header at byte 1,536": A + b"x" + B[1:] + END,
    "a second tar joined on": A + END + B + END,
    "not a tar": b"<html>" * 200,
    "empty file": b"",
    "is a link": A + header("b.txt", type=tarfile.LNKTYPE, linkname="a.txt") + END,
    "the size -512": A + header("b.txt", size=-512) + END,
    "the size 1,099,511,627,776": header("x", type=tarfile.GNUTYPE_LONGNAME, size=1 << 40) + END,
    "hold no samples": tar_member("README", b"") + END,
}
if sys.version_info >= (3, 14):  # tarfile may then refuse these by itself, in other words.
    BAD_TARS["the size -512|damaged header"] = BAD_TARS.pop("the size -512")
    BAD_TARS["the size 1,099,511,627,776|empty header"] = BAD_TARS.pop("the size 1,099,511,627,776")


@pytest.mark.parametrize("message", BAD_TARS)
def test_a_tar_that_cannot_be_read_exactly_is_refused_and_gets_no_manifest(tmp_path, message):
    (tmp_path / "0.tar").write_bytes(BAD_TARS[message])
    with pytest.raises((DatasetError, WdsprepError), match=message):
        index(tmp_path / "0.tar", tmp_path)
    assert not (tmp_path / "manifest.json").exists()


def test_index_replaces_no_other_manifest(tmp_path):
    ours, theirs = write_counting(tmp_path / "ours", [3]), stock_shards(tmp_path / "theirs")
    with pytest.raises(WdsprepError, match="needs no index"):
        index(f"{theirs}/*.tar", ours)
    with pytest.raises(WdsprepError, match="needs no index"):
        index(f"{ours}/*.tar", ours, overwrite=True)
    (theirs / "manifest.json").write_text("{}")
    with pytest.raises(WdsprepError, match="move that file away"):
        index(f"{theirs}/*.tar", theirs, overwrite=True)
