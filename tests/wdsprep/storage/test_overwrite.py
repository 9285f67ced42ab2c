"""--overwrite never leaves fewer than one dataset."""

import os
import random
import shutil

import pytest

import wdsprep
from tests.wdsprep.killing import kill, watch
from tests.wdsprep.support import column, files_of, ids_of, recipe_for, sentences, shrink
from wdsprep.stages import shards

OLD, NEW = sentences(90, seed=1), sentences(50, seed=2)
STORES = ["disk", pytest.param("s3", marks=[pytest.mark.s3, pytest.mark.slow])]
MOMENTS = {
    "a new shard": ("after publish train", 2),
    "the new manifest": ("after publish manifest", 1),
    "the old manifest's removal": ("after remove manifest", 1),
    "the third move": ("before rename|before remove train-00000[01]", 2),
    "the manifest's move": ("before publish manifest", 2),
    "the clean-up": ("after publish manifest", 2),
}


def recipe_of(folder, texts):
    """The old and the new shards have the same names and sizes. With dedup, hashes must move too."""
    folder.mkdir(exist_ok=True)
    return recipe_for(folder, texts, "pad", 128, dedup=True, output={"shard_size": 21_504})


def rows_of(out):
    masks = column(out, "attention_mask")
    return [ids[: sum(mask)] for ids, mask in zip(column(out), masks, strict=True)]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """The old dataset; and of an undisturbed overwrite, the files and the number of moments."""
    folder = tmp_path_factory.mktemp("overwrite")
    wdsprep.write(recipe_of(folder / "in", OLD), folder / "old")
    shutil.copytree(folder / "old", folder / "new")
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch.setattr)
        watch(patch.setattr, folder / "log")
        wdsprep.write(recipe_of(folder / "in", NEW), folder / "new", workers=1, overwrite=True)
    return folder / "old", files_of(folder / "new"), len((folder / "log").read_text().splitlines())


def kill_and_recover(request, tmp_path, clean, store, pattern, nth):
    """Returns which dataset there is once the inputs are gone and the command has run again."""
    out, (old, new_files, _) = str(tmp_path / "out"), clean
    if store == "s3":
        out = request.getfixturevalue("bucket") + "/out"
        request.getfixturevalue("s3").pipe({f"{out}/{name}": data for name, data in files_of(old).items()})
    else:
        shutil.copytree(old, out)
    recipe, scratch = recipe_of(tmp_path / "in", NEW), str(tmp_path / "scratch")
    kill(recipe, tmp_path, out, scratch, pattern, nth)
    if "manifest.json" in files_of(out):
        wdsprep.verify(out)
    shutil.rmtree(tmp_path / "in")
    try:
        wdsprep.write(recipe, out, scratch=scratch, overwrite=True)
        assert files_of(out).keys() == new_files.keys()
    except wdsprep.WdsprepError as error:
        assert "a.jsonl does not exist" in str(error)
    wdsprep.verify(out)
    return {len(OLD): "old", len(NEW): "new"}[len(rows_of(out))], rows_of(out)


@pytest.mark.slow
@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("moment", MOMENTS)
def test_a_kill_leaves_the_old_dataset_or_a_new_one_that_needs_no_inputs(request, tmp_path, clean, store, moment):
    found = kill_and_recover(request, tmp_path, clean, store, *MOMENTS[moment])
    assert found == (("old", ids_of(OLD)) if moment == "a new shard" else ("new", ids_of(NEW)))


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("seed", range(int(os.environ.get("WDSPREP_KILLS", 2)) // 2))
def test_a_kill_at_a_seeded_moment_leaves_one_whole_dataset(request, tmp_path, clean, store, seed):
    moment = random.Random(seed).randint(clean[2] // 3, clean[2] - 8)
    assert kill_and_recover(request, tmp_path, clean, store, ".", moment)[1] in (ids_of(OLD), ids_of(NEW))


def test_a_failure_in_the_last_stage_leaves_the_old_dataset_and_the_rerun_goes_on(tmp_path, clean, monkeypatch, capsys):
    out, recipe, slabs = shutil.copytree(clean[0], tmp_path / "out"), recipe_of(tmp_path / "in", NEW), shards._slabs

    def fill_the_disk_at_the_third_shard(job, task, index):
        if task.file_name == "train-000002.tar":
            raise OSError(28, "No space left on device")
        yield from slabs(job, task, index)

    with monkeypatch.context() as patch, pytest.raises(wdsprep.WdsprepError, match="The disk is full"):
        patch.setattr(shards, "_slabs", fill_the_disk_at_the_third_shard)
        wdsprep.write(recipe, out, workers=1, overwrite=True)
    wdsprep.verify(out)
    assert rows_of(out) == ids_of(OLD)
    wdsprep.write(recipe, out, overwrite=True)
    # Read, dedup, arrange, hashes and two shards.
    assert "Resumed: 6 tasks were finished already" in capsys.readouterr().err
    assert (rows_of(out), files_of(out).keys()) == (ids_of(NEW), clean[1].keys())


@pytest.mark.parametrize("next_texts", [NEW, OLD[:20]], ids=["the same inputs", "other inputs"])
def test_a_waiting_dataset_is_put_in_place_before_anything_else(tmp_path, clean, next_texts):
    out = shutil.copytree(clean[0], tmp_path / "out")
    kill(recipe_of(tmp_path / "in", NEW), tmp_path, str(out), None, "before rename", 7)
    wdsprep.write(recipe_of(tmp_path / "in", next_texts), out, overwrite=next_texts is not NEW)
    assert rows_of(out) == ids_of(next_texts)
    assert not (out / ".wdsprep/replacement").exists()


def test_a_waiting_dataset_is_put_in_place_even_by_a_write_that_finds_no_inputs(tmp_path, clean):
    out, recipe = shutil.copytree(clean[0], tmp_path / "out"), recipe_of(tmp_path / "in", NEW)
    kill(recipe, tmp_path, str(out), None, "before rename", 7)
    with pytest.raises(wdsprep.WdsprepError, match=r"gone\.jsonl does not exist"):
        wdsprep.write(recipe, out, overrides={"sources.a.files": str(tmp_path / "gone.jsonl")})
    assert rows_of(out) == ids_of(NEW)


def test_an_old_shard_is_never_taken_for_a_new_one_that_was_lost(tmp_path, clean):
    out, recipe = shutil.copytree(clean[0], tmp_path / "out"), recipe_of(tmp_path / "in", NEW)
    kill(recipe, tmp_path, str(out), None, *MOMENTS["the new manifest"])
    (out / ".wdsprep/replacement/train-000001.tar").unlink()
    with pytest.raises(wdsprep.WdsprepError, match=r"has lost train-000001\.tar"):
        wdsprep.write(recipe, out, overwrite=True)
    assert (wdsprep.verify(out).splits["train"].samples, rows_of(out)) == (len(OLD), ids_of(OLD))
