import numpy as np
import pytest

import wdsprep
from tests.support.proxy import Proxy
from tests.wdsprep.support import column, files_of, ids_of, recipe_for, sentences
from train_io.ragged import Ragged
from wdsprep.stages import publish, shards
from wdsprep.storage.folder import Folder
from wdsprep.storage.spill import read_columns, read_outlines, write_sorted

TEXTS = sentences(600)


def scratch_before_the_shards(recipe, out):
    """The sizes of the scratch files that hold data, by their names."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(publish, "plan_shards", None)
        wdsprep.write(recipe, out)
    return {path.name: path.stat().st_size for path in out.glob(".wdsprep/scratch/*/*-*") if not path.suffix}


def test_spills_give_back_their_rows_in_the_order_of_their_keys_and_outlines_their_lengths(tmp_path):
    rows = [[7] * 3, [], [70_000], [1, 2]]
    keys, vectors = np.array([9, 2, 5, 0], np.uint64) << np.uint64(60), np.arange(8.0).reshape(4, 2)
    scratch = Folder(tmp_path)
    wide = write_sorted(scratch, "wide", {"sort_key": keys, "ids": Ragged.from_lists(rows, np.uint32), "v": vectors})
    narrow = write_sorted(
        scratch, "narrow", {"sort_key": keys[:1], "ids": Ragged.from_lists([[4]], "u2"), "v": vectors[:1]}
    )
    columns, outlines = (read(scratch, [wide.whole, narrow.whole]) for read in (read_columns, read_outlines))
    assert [columns["ids"].row(row).tolist() for row in range(5)] == [[1, 2], [], [70_000], [7, 7, 7], [4]]
    assert columns["v"].tolist() == outlines["v"].tolist() == vectors[[3, 1, 2, 0, 0]].tolist()
    assert (outlines["ids"].lengths.tolist(), outlines["ids"].values.nbytes) == ([2, 0, 1, 3, 1], 0)


@pytest.mark.parametrize("mode", ["pack", "fit", "ragged"])
def test_the_ids_are_in_the_scratch_folder_only_once(tmp_path, mode):
    texts = [" ".join(TEXTS[start:]) for start in range(20)]
    sizes = scratch_before_the_shards(recipe_for(tmp_path, texts, mode, 16_384, shuffle=True), tmp_path / "out")
    assert 1 < sum(sizes.values()) / (2 * sum(map(len, ids_of(texts)))) < 1.05


def test_merged_spills_are_deleted_and_their_tasks_are_not_run_again(tmp_path, small_units, capsys):
    recipe, out = recipe_for(tmp_path, TEXTS, shuffle=True), tmp_path / "out"
    sizes = scratch_before_the_shards(recipe, out)
    reads = len(list(out.glob(".wdsprep/scratch/*/read-*.done")))
    assert sum(name.startswith("read") for name in sizes) < reads / 2  # A slice that needs no merge keeps its file.
    manifest = wdsprep.write(recipe, out)
    assert f"and {len(manifest.shardlist)} ran now" in capsys.readouterr().err
    assert sorted(column(out)) == sorted(ids_of(TEXTS))


def test_a_lost_file_whose_own_inputs_are_deleted_starts_the_work_again(tmp_path, small_units):
    recipe, out = recipe_for(tmp_path, TEXTS, shuffle=True), tmp_path / "out"
    lost = min(name for name in scratch_before_the_shards(recipe, out) if name.startswith("merge"))
    next(out.glob(f".wdsprep/scratch/*/{lost}")).unlink()
    with pytest.raises(wdsprep.WdsprepError, match="Run the same command again"):
        wdsprep.write(recipe, out)
    wdsprep.write(recipe, out)
    assert sorted(column(out)) == sorted(ids_of(TEXTS))


@pytest.mark.parametrize("mode", ["pack", "fit", "ragged"])
def test_a_shard_that_is_built_by_several_threads_has_the_same_bytes(tmp_path, small_units, monkeypatch, mode):
    monkeypatch.setattr("wdsprep.stages.shards._SLAB_BYTES", 20_000)
    recipe = recipe_for(tmp_path, TEXTS, mode, 16, shuffle=True)
    assert len(wdsprep.write(recipe, tmp_path / "one", workers=1).shardlist) == 1
    wdsprep.write(recipe, tmp_path / "four", workers=4)
    assert files_of(tmp_path / "four") == files_of(tmp_path / "one")


@pytest.mark.parametrize(("failing_batch", "single_deletes"), [(None, 0), (1, 25), (3, 5)])
def test_scratch_on_s3_is_deleted_in_batches_and_what_they_leave_one_by_one(
    bucket, s3, s3_server, monkeypatch, failing_batch, single_deletes
):
    monkeypatch.setattr("wdsprep.storage.s3.DELETES_A_REQUEST", 10)
    s3.pipe({f"{bucket}/scratch/{number}": b"x" for number in range(25)} | {f"{bucket}/scratch-not": b"x"})
    batches = []

    def hook(request):
        if request.method == "POST":
            batches.append(request)
            return 501 if failing_batch and len(batches) >= failing_batch else None

    with Proxy(s3_server, hook) as proxy:
        Folder(bucket, proxy.storage_options).remove_tree("scratch")
    assert (len(batches), len(proxy.requests("DELETE"))) == (failing_batch or 3, single_deletes)
    assert list(files_of(bucket)) == ["scratch-not"]


@pytest.mark.parametrize("change", [slice(3, None), np.array([0, 0, *range(600)])], ids=["lost", "added"])
def test_a_segment_that_differs_from_its_count_is_never_published(tmp_path, monkeypatch, change):
    load_segment = shards.load_segment
    monkeypatch.setattr(shards, "load_segment", lambda *arguments: load_segment(*arguments).select(change))
    with pytest.raises(AssertionError, match="positions, and had"):
        wdsprep.write(recipe_for(tmp_path, TEXTS, "pack", 16), tmp_path / "out")
    assert not list(tmp_path.glob("out/*.*[rn]"))
