"""What an export leaves in its folder: when it fails, when it is run again, and on S3."""

import os
import shutil
import tracemalloc

import datasets
import numpy as np
import pytest

import wdsprep
from tests.support.processes import run_cli
from tests.support.shards import counting_rows, write_dataset
from tests.wdsprep.exports.support import LAYOUTS, ROWS, write
from tests.wdsprep.layers.support import write_layer
from tests.wdsprep.support import files_of
from train_io import DatasetError
from train_io.format.manifest import Sequence
from wdsprep import WdsprepError
from wdsprep.storage.folder import Folder

FORMATS = ["parquet", "megatron", "flat", "tars"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    url = tmp_path_factory.mktemp("data")
    wdsprep.write(LAYOUTS["pad"] | {"output": {"shard_size": 50_000}}, url, workers=1)
    return url


def visible_files(url):
    return {name: data for name, data in files_of(url).items() if not name.startswith(".")}


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_that_meets_damage_leaves_no_file_or_the_earlier_export_whole(data, tmp_path, format):
    damaged = shutil.copytree(data, tmp_path / "damaged")
    with max(damaged.glob("validation-*.tar")).open("r+b") as shard:
        shard.write(b"damage")
    wdsprep.export(data, tmp_path / "earlier", format)
    earlier = files_of(tmp_path / "earlier")
    for output in ("new", "earlier"):
        with pytest.raises(DatasetError, match="is damaged"):
            wdsprep.export(damaged, tmp_path / output, format, overwrite=True)
    assert (files_of(tmp_path / "new"), files_of(tmp_path / "earlier")) == ({}, earlier)


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_export_that_ends_while_its_files_move_does_not_load_and_a_rerun_completes_it(
    data, tmp_path, monkeypatch, is_killed
):
    move, output = Folder.move_from, tmp_path / "out"

    def move_all_but_the_last(folder, source, names):
        move(folder, source, [name for name in names if name != "train-00001.parquet"])
        if len(names) > 1:
            shutil.copytree(output, tmp_path / "killed", ignore=shutil.ignore_patterns("writers"))
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Folder, "move_from", move_all_but_the_last)
        wdsprep.export(data, output)
    output = tmp_path / "killed" if is_killed else output
    assert bool(visible_files(output)) == is_killed
    with pytest.raises(FileNotFoundError):
        datasets.load_dataset(str(output))
    wdsprep.export(data, output)
    assert sum(datasets.load_dataset(str(output)).num_rows.values()) == len(ROWS)


def test_a_rerun_has_nothing_to_do_and_replaces_only_our_files_when_told(data, tmp_path, capsys):
    output = tmp_path / "out"
    sizes = wdsprep.export(data, output)
    assert sizes == {name: len(content) for name, content in visible_files(output).items()}
    assert wdsprep.export(data, output) == sizes and "Nothing to do" in capsys.readouterr().err
    for change in (lambda card: card.write_text("A licence."), os.remove):
        change(output / "README.md")
        with pytest.raises(WdsprepError, match=r"README.md is missing or has changed. Add --overwrite"):
            wdsprep.export(data, output)
    (output / "notes.txt").write_text("mine")
    for other in (
        lambda: wdsprep.export(data, output, "flat"),
        lambda: wdsprep.export(write(tmp_path / "b", "pad"), output),
    ):
        with pytest.raises(WdsprepError, match=r"holds another export. Add --overwrite"):
            other()
    wdsprep.export(data, output, "flat", overwrite=True)
    assert sorted(os.listdir(output)) == [".wdsprep", "notes.txt", "train.bin", "validation.bin"]


def test_a_file_or_a_dataset_of_the_users_is_never_replaced(data, tmp_path):
    (tmp_path / "train.bin").write_text("mine")
    with pytest.raises(WdsprepError, match=r"train\.bin exists, and wdsprep did not write it"):
        wdsprep.export(data, tmp_path, "flat", overwrite=True)
    assert (tmp_path / "train.bin").read_text() == "mine"
    for format in ("flat", "tars"):
        with pytest.raises(WdsprepError, match="holds a dataset"):
            wdsprep.export(data, write(tmp_path / "other", "pad"), format, overwrite=True)
    (tmp_path / "tokenizer").mkdir()
    (tmp_path / "tokenizer/chat_template.jinja").write_text("mine")
    with pytest.raises(WdsprepError, match=r"chat_template\.jinja exists"):
        wdsprep.export(data, tmp_path)


@pytest.mark.parametrize(("first", "second"), [("flat", "tars"), ("tars", "flat")])
def test_tars_share_no_folder_with_another_format(data, tmp_path, first, second):
    wdsprep.export(data, tmp_path, first)
    with pytest.raises(WdsprepError, match="Choose another output"):
        wdsprep.export(data, tmp_path, second, overwrite=True)


@pytest.mark.parametrize("format", FORMATS)
def test_from_a_bucket_to_a_bucket_the_files_are_the_same(data, upload, bucket, tmp_path, format):
    wdsprep.export(data, tmp_path / "out", format)
    wdsprep.export(url := upload(data), f"{bucket}/out", "tars" if format == "tars" else "flat")
    wdsprep.export(url, f"{bucket}/out", format, overwrite=True)
    assert files_of(f"{bucket}/out") == files_of(tmp_path / "out")


def peak_memory(url, folder, format):
    wdsprep.export(url, folder / "imports", format)
    tracemalloc.start()
    try:
        wdsprep.export(url, folder / "out", format)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("format", FORMATS)
def test_memory_does_not_grow_with_the_dataset(tmp_path, format, monkeypatch):
    monkeypatch.setattr("wdsprep.exports.plan.FILE_BYTES", 1 << 30)
    monkeypatch.setattr("wdsprep.exports.plan.CHUNK_BYTES", 100_000)
    url = write_dataset(tmp_path / "data", {"input_ids": counting_rows(1000, 4096)}, sequence=Sequence("pad", 4096))
    assert peak_memory(url, tmp_path, format) < 1000 * 4096 * 4 / 8


@pytest.mark.parametrize("format", ["parquet", "tars"])
def test_memory_does_not_grow_with_a_subset_whose_rows_are_far_above_the_average(tmp_path, format, monkeypatch):
    monkeypatch.setattr("wdsprep.exports.plan.FILE_BYTES", 1 << 30)
    monkeypatch.setattr("wdsprep.exports.plan.CHUNK_BYTES", 1 << 20)
    noise = np.random.default_rng(0).bytes
    sources = {
        "short": {"rows": [{"blob": b"x"}] * 5000},
        "long": {"rows": [{"blob": noise(500_000)} for _ in range(60)]},
    }
    wdsprep.write({"sources": sources, "keep": {"blob": {"bytes": "{blob}"}}}, tmp_path / "data", workers=1)
    url = write_layer(tmp_path / "data", tmp_path / "subset", {"source": "long"})
    assert peak_memory(url, tmp_path, format) < 60 * 500_000 / 2


def test_the_command_shows_progress_and_has_the_usual_exit_statuses(data, tmp_path):
    done = run_cli("export", data, "-o", tmp_path / "out", "--format", "megatron")
    assert (done.returncode, "export: 100%" in done.stderr, done.stdout[:8]) == (0, True, "4 files,")
    assert run_cli("export", data, "-o", tmp_path / "out").returncode == 1
    assert run_cli("export", data, "-o", tmp_path / "other", "--drop", "nothing").returncode == 2
