"""A dataset on a base is a dataset in every respect."""

import json
import shutil
import tarfile

import pytest
import webdataset

import train_io
import wdsprep
from tests.support.shards import tar_member
from tests.train_io.helpers import Job, check_resuming_at_every_step
from tests.wdsprep.layers.support import ROWS, checked_numbers, evaluated, of_number, stored, write_base, write_layer
from train_io import DatasetError, Loader, Mix
from train_io.dataset import Dataset
from train_io.format.checksums import json_checksum
from train_io.reading.blocks import ShardFile
from wdsprep import RecipeError, WdsprepError

NESTED = [n for n in range(ROWS) if n % 3 and n % 10 >= 2]


@pytest.fixture(scope="module")
def nested(base):
    """A subset of a subset, with columns from both."""
    first = write_layer(base, base.parent / "first", {"animal": ["dog", "owl"]}, embed={"new": of_number()})
    embed = {"sum": evaluated("number + new_twice", "number", "new_twice")}
    return write_layer(first, base.parent / "second", {"new_score": {"min": 0.2}}, embed=embed)


def checked(batch):
    assert batch["sum"].tolist() == (3 * batch["number"]).tolist()
    return checked_numbers(batch)


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (2, 2), (6, 0)])
def test_an_epoch_has_each_row_once_in_the_same_steps_on_any_ranks(nested, ranks, workers):
    steps = list(Job(nested, 6 // ranks, ranks, ids=checked, num_workers=workers).steps())
    assert sorted(row for step in steps for row in step) == NESTED
    assert steps == list(Job(nested, 2, 3, ids=checked).steps())


def test_resumes_on_other_ranks_and_batches_lose_and_repeat_no_row(nested):
    check_resuming_at_every_step(
        lambda: Job(nested, 6, 2, ids=checked), lambda state: Job(nested, 4, 3, state=state, ids=checked)
    )
    seen, state = [], None
    for batch_size, ranks in ((2, 3), (5, 1), (1, 4)):
        job = Job(nested, batch_size, ranks, state=state, ids=checked)
        seen, state = seen + job.take(2), job.state()
    seen += Job(nested, 3, 2, state=state, ids=checked).steps()
    assert sorted(row for step in seen for row in step) == NESTED


def test_rows_keep_their_keys_and_have_numbers_of_their_own(nested):
    keys = [f"train_{n:012d}" for n in NESTED]
    assert (stored(nested, "__key__"), stored(nested, "__index__")) == (keys, list(range(len(NESTED))))
    assert wdsprep.show(nested, keys[5]) == wdsprep.show(nested, 5)
    assert wdsprep.show(nested, 5)[0].extras["sum"] == str(3 * NESTED[5])
    for missing in ("train_000000000003", "train_000000000500", len(NESTED)):
        with pytest.raises(WdsprepError, match="has no row"):
            wdsprep.show(nested, missing)
    samples = list(train_io.pipeline(str(nested), shuffle=False).decode())
    assert [(each["__key__"], each["sum.npy"] / 3) for each in samples] == list(zip(keys, NESTED, strict=True))


def test_every_verb_takes_it(tmp_path, nested):
    facts = wdsprep.info(nested)
    assert (facts["base"], facts["splits"]["train"]["samples"]) == ("../first", len(NESTED))
    assert {"word", "new_grid", "sum"} <= facts["fields"].keys()
    assert "new_twice" in wdsprep.report(nested, tmp_path / "page.html").read_text()
    job = Job(nested, 4, ids=checked)
    job.take(2)
    shown = wdsprep.show(nested, state=job.state())
    assert [[int(sample.extras["number"]) for sample in shown]] == job.take(1)


def test_a_preview_counts_what_each_threshold_keeps_and_shows_both_sides(tmp_path, base):
    where = {"animal": "cat", "number": {"max": 60}, "new_score": {"min": 0.45}}
    preview = wdsprep.preview({"base": base, "embed": {"new": of_number()}, "filter": {"where": where}})
    _, scores = preview.thresholds
    assert scores.kept_rows == {least: sum(n % 10 / 10 >= least for n in range(0, 61, 3)) for least in scores.kept_rows}
    assert preview.rows == scores.kept_rows[0.45] == 10
    sides = [[int(sample.extras["number"]) % 10 for _, sample in rows] for rows in (scores.below, scores.above)]
    assert sides == [[4, 4], [5, 5]]
    assert "0.45*" in str(preview)


def test_only_the_layers_and_blocks_that_are_needed_are_read(tmp_path, nested, monkeypatch):
    few = write_layer(nested, tmp_path / "few", {"number": [2, 88]})
    read, fetch = {}, ShardFile._fetch

    def counted(file, *arguments):
        data, folder = fetch(file, *arguments), file.place.split("/")[-2]
        read[folder] = read.get(folder, 0) + len(data)
        return data

    monkeypatch.setattr(ShardFile, "_fetch", counted)
    for field, folders in {"sum": ["second"], "new_twice": ["first"], "word": ["base0"], "__key__": []}.items():
        read.clear()
        assert len(stored(few, field)) == 2
        assert len(read) == len(folders)
        assert all(
            name in folder and size <= 2 * 5120 for (name, size), folder in zip(read.items(), folders, strict=True)
        )


def test_lists_mixes_and_the_cache_take_it(tmp_path, base, nested):
    other = write_layer(write_base(tmp_path, rows=10, first=100), tmp_path / "other", embed={"new": of_number()})
    for _ in range(2):
        job = Job([nested, other], 4, 2, ids=checked_numbers, cache_dir=tmp_path / "cache")
        assert sorted(row for step in job.steps() for row in step) == [*NESTED, *range(100, 110)]
    mixed = [row for step in Job(Mix({nested: 1, other: 3}, 40), 4, ids=checked_numbers).steps() for row in step]
    assert sum(row >= 100 for row in mixed) == 30
    assert "new_twice" not in next(iter(Loader([base, other], 4)))
    unlike = write_layer(tmp_path / "base", tmp_path / "unlike", embed={"new_twice": evaluated("3 * number")})
    with pytest.raises(DatasetError, match="the model of new_twice has the fingerprint"):
        Loader([other, unlike], 4)


@pytest.fixture
def copied(tmp_path, nested):
    for name in ("base", "first", "second"):
        shutil.copytree(nested.parent / name, tmp_path / name)
    return tmp_path / "second"


def test_it_moves_with_its_bases_and_names_one_that_is_missing_or_replaced(tmp_path, nested, copied):
    Loader(copied, 4).load_state_dict(Loader(nested, 4).state_dict())
    assert stored(copied) == NESTED
    write_base(tmp_path, first=1)
    for opening in (lambda: Loader(copied, 4), lambda: wdsprep.info(copied), lambda: wdsprep.verify(copied)):
        with pytest.raises(DatasetError, match=f"first is built on {tmp_path}/base, whose split train has been repl"):
            opening()
    shutil.rmtree(tmp_path / "first")
    with pytest.raises(DatasetError, match=f"second is built on {tmp_path}/first, which is missing"):
        Loader(copied, 4)


@pytest.mark.parametrize(
    "pattern", ["base/*2.tar", "first/*1.tar", "first/.wdsprep/index/*.rows", "second/.*/*/*.rows"]
)
def test_damage_in_any_layer_is_an_error_that_names_the_file(tmp_path, copied, pattern):
    file = min(tmp_path.glob(pattern))
    file.write_bytes(bytes(byte ^ 1 for byte in file.read_bytes()))
    with pytest.raises(DatasetError, match=file.name):
        list(Loader(copied, 4))
    with pytest.raises(WdsprepError, match=file.name):
        wdsprep.verify(copied)


@pytest.mark.parametrize("changes", [{"rows": 1}, {"checksum": None}, {"first": 80}])
def test_choices_that_contradict_the_manifest_are_refused(copied, changes):
    content = json.loads((copied / "manifest.json").read_text())
    del content["checksum"]
    content["base"]["splits"]["train"]["choices"][0] |= changes
    (copied / "manifest.json").write_text(json.dumps(content | {"checksum": json_checksum(content)}))
    with pytest.raises(DatasetError, match="do not add up"):
        Loader(copied, 4)


def test_no_output_may_be_a_part_of_the_base(copied):
    with pytest.raises(RecipeError, match=r"the output .*base holds .*, or a part of it"):
        write_layer(copied, copied.parent / "base", overwrite=True)


def test_columns_have_any_key_of_another_tools_tars(tmp_path):
    keys = ["short", "v1.5/" + "long" * 40, "café/猫", "x" * 93, "last"]
    members = [tar_member(f"{key}.txt", b"%d" % n, tarfile.PAX_FORMAT) for n, key in enumerate(keys)]
    (tmp_path / "0.tar").write_bytes(b"".join(members) + bytes(1024))
    wdsprep.index(tmp_path / "0.tar", tmp_path / "tars")
    out = write_layer(tmp_path / "tars", tmp_path / "out", embed={"new": evaluated("list(map(int, txt))", "txt")})
    samples = webdataset.WebDataset(str(out / "train-000000.tar"), shardshuffle=False).decode()
    assert [(sample["__key__"], sample["new.npy"]) for sample in samples] == [(key, n) for n, key in enumerate(keys)]
    (batch,) = Loader(out, 5, shuffle=False)
    assert (batch["txt"], batch["new"].tolist()) == ([b"0", b"1", b"2", b"3", b"4"], [0, 1, 2, 3, 4])
    assert [sample["new.npy"] for sample in train_io.pipeline(str(out), shuffle=False).decode()] == [0, 1, 2, 3, 4]
    loader = Loader(out, 5, shuffle=False, fields=["__key__", "new"])
    (tmp_path / "0.tar").unlink()
    assert next(iter(loader))["__key__"] == keys


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"base": "b", "keep": {}}, "keep is not a key. It is not for a recipe with base"),
        ({"base": "b", "filter": {"min_chars": 3}}, "It is not for a recipe with base, whose keys are where"),
        ({"base": "b", "output": {"group": 8}}, "remove output.group"),
        ({"sources": {"a": {"files": "a"}}, "embed": {"a": {"fn": "a.py:b"}}}, "fn is not a key. It needs base"),
        ({"sources": {"a": {"files": "a"}}, "filter": {"where": {}}}, "where is not a key. It needs base"),
    ],
)
def test_a_key_of_the_other_kind_of_recipe_is_named_as_that(tmp_path, recipe, message):
    with pytest.raises(RecipeError, match=message):
        wdsprep.write(recipe, tmp_path)


@pytest.mark.s3
def test_a_layer_on_a_bucket_lies_beside_it_or_on_a_disk(tmp_path, bucket, base):
    remote = write_base(tmp_path, f"{bucket}/base")
    beside = write_layer(remote, f"{bucket}/columns", {"animal": "cat"}, embed={"new": of_number()})
    local = write_layer(beside, tmp_path / "subset", {"new_even": True})
    assert (wdsprep.info(beside)["base"], wdsprep.info(local)["base"]) == ("../base", beside)
    assert sorted(row for step in Job(local, 2, 2, ids=checked_numbers).steps() for row in step) == [*range(0, ROWS, 6)]
    with pytest.raises(WdsprepError, match="a remote dataset never opens local files"):
        write_layer(base, f"{bucket}/on-a-disk")


@pytest.mark.s3
def test_the_keys_of_a_dataset_never_go_to_the_store_of_its_base(tmp_path, s3, bucket):
    s3.mkdir(other := f"{bucket}-other")
    layer = write_layer(write_base(tmp_path, f"{other}/base"), f"{bucket}/layer")
    options = {"config_kwargs": {"user_agent_extra": "secret"}}
    own, below = Dataset(layer, storage_options=options).layers
    assert (own.store.options, below.store.options) == (options, {})
