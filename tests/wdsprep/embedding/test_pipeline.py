"""The order of a write's work, and what is left when the model fails."""

import shutil
import threading
from unittest import mock

import numpy as np
import pytest
from transformers import AutoTokenizer

import wdsprep
from tests.support.encoders import edit_json, reference_vectors
from tests.support.processes import wait_until
from tests.wdsprep.embedding.conftest import recipe
from tests.wdsprep.support import files_of
from tests.workflows.support import Written
from wdsprep.embedding import embedders
from wdsprep.embedding.devices import Device
from wdsprep.embedding.embedders import Embedder

pytestmark = pytest.mark.usefixtures("devices_in_threads")

ROWS = [{"text": f"photo {number % 50}", "title": "word " * number} for number in range(1, 81)]
DAMAGE = {
    "missing": lambda weights: weights.unlink(),
    "cut": lambda weights: weights.write_bytes(weights.read_bytes()[:-100]),
    "no pickle": lambda weights: weights.rename(weights.with_name("pytorch_model.bin")).write_text("<html>"),
    "other shapes": lambda weights: edit_json(weights.with_name("config.json"), text_config={"num_hidden_layers": 1}),
}


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr("wdsprep.stages.arrange.EMBEDDED_ROWS_A_SEGMENT", 4)


@pytest.mark.parametrize("damage", DAMAGE)
def test_bad_weights_fail_before_a_row_is_read(tmp_path, siglip, damage):
    model = shutil.copytree(siglip, tmp_path / "model")
    DAMAGE[damage](model / "model.safetensors")
    settings = recipe(tmp_path, ROWS, embed={"v": str(model)})
    with open(tmp_path / "rows.jsonl", "a") as file:
        file.write("{a line that would be the error if it were read\n")
    with pytest.raises(wdsprep.WdsprepError, match=r"weights of .* do not load|would be random"):
        wdsprep.write(settings, tmp_path / "out")


def test_two_fields_share_a_model_and_a_shard_is_written_while_it_still_runs(tmp_path, siglip, monkeypatch, capsys):
    loads, rows_run, load, embed = [], [], embedders.load_tower, Embedder.embed

    def counted_load(*arguments):
        loads.append(load(*arguments))
        loads[-1].register_forward_pre_hook(lambda _, inputs: rows_run.append(len(inputs[0])))
        return loads[-1]

    def holding_back_the_end(self, *arguments):
        if sum(rows_run) > 50:
            wait_until(lambda: list((tmp_path / "out").glob("*.tar")), "a shard before the last vectors")
        return embed(self, *arguments)

    monkeypatch.setattr(embedders, "load_tower", counted_load)
    monkeypatch.setattr(Embedder, "embed", holding_back_the_end)
    fields = {"text": siglip, "title": {"model": siglip, "text": "{title}", "dtype": "float16"}}
    settings = recipe(tmp_path, ROWS, embed=fields, shuffle=False)
    written = Written(settings, tmp_path / "out", {"output.shard_size": "30KB"})

    tokenizer = AutoTokenizer.from_pretrained(siglip)
    texts, titles = [row["text"] for row in ROWS], [row["title"] for row in ROWS]
    distinct = {tuple(ids) for ids in tokenizer([*texts, *titles], truncation=True, max_length=64)["input_ids"]}
    assert (len(loads), sum(rows_run)) == (1, len(distinct) + 1)  # One more row tries the weights.
    too_long = sum(len(ids) > 64 for ids in tokenizer(titles)["input_ids"])
    assert [model["truncated_texts"] for model in written.manifest.models.values()] == [0, too_long]
    np.testing.assert_allclose([row["text"] for row in written.rows()], reference_vectors(siglip, texts), atol=2e-5)
    assert "hint" not in capsys.readouterr().err


@pytest.mark.slow
def test_two_gpus_share_the_work_and_float32_gets_a_hint(tmp_path, siglip, monkeypatch, capsys):
    both_busy, embed = threading.Barrier(2, timeout=60), Embedder.embed
    waited = set()

    def meeting_the_other(self, ids, *options):
        if options and self not in waited:
            waited.add(self)
            both_busy.wait()
        return embed(self, ids, *options)

    monkeypatch.setattr("wdsprep.embedding.devices.devices", lambda choice: ["cuda:0", "cuda:1"])
    monkeypatch.setattr(embedders, "Device", lambda name: Device("cpu"))
    monkeypatch.setattr(Embedder, "embed", meeting_the_other)
    written = Written(recipe(tmp_path, ROWS[:30], embed={"v": siglip}, shuffle=False), tmp_path / "out", {})
    expected = reference_vectors(siglip, [row["text"] for row in ROWS[:30]])
    np.testing.assert_allclose([row["v"] for row in written.rows()], expected, atol=2e-5)
    assert len(waited) == 2
    assert "set precision: half in embed.v" in capsys.readouterr().err


@pytest.mark.slow
def test_an_overwrite_whose_model_fails_after_some_shards_leaves_the_old_dataset(tmp_path, siglip, monkeypatch):
    out, calls, embed = tmp_path / "out", [], Embedder.embed
    wdsprep.write(recipe(tmp_path, ROWS), out)
    old = files_of(out)

    def failing_late(self, *arguments):
        calls.append(self)
        if len(calls) > 15:
            wait_until(lambda: list(out.glob("*/*/*.tar")), "a new shard")
            raise wdsprep.WdsprepError("the GPU is gone")
        return embed(self, *arguments)

    monkeypatch.setattr(Embedder, "embed", failing_late)
    with pytest.raises(wdsprep.WdsprepError, match="the GPU is gone"):
        wdsprep.write(recipe(tmp_path, ROWS, embed={"v": siglip}, output={"shard_size": "20KB"}), out, overwrite=True)
    assert old.items() <= files_of(out).items()


@pytest.mark.parametrize("loses_a_shard", [False, True])
def test_vectors_leave_scratch_with_their_shard_and_are_made_again_only_if_it_is_lost(
    tmp_path, siglip, monkeypatch, loses_a_shard
):
    out, texts = tmp_path / "out", [f"photo {number}" for number in range(80)]
    settings = recipe(tmp_path, [{"text": text} for text in texts], embed={"v": siglip}, shuffle=False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("wdsprep.stages.publish.publish", mock.Mock(side_effect=KeyboardInterrupt))
        wdsprep.write(settings, out, overrides={"output.shard_size": "100KB"})
    assert len(list(out.glob("*.tar"))) == 3
    assert len([path for path in out.glob(".wdsprep/scratch/*/embed-*") if not path.suffix]) == 1
    if loses_a_shard:
        (out / "train-000001.tar").unlink()

    rows_run, embed = [], Embedder.embed
    monkeypatch.setattr(
        Embedder, "embed", lambda self, ids, *more: rows_run.append(len(ids)) or embed(self, ids, *more)
    )
    written = Written(settings, out, {"output.shard_size": "100KB"})
    np.testing.assert_allclose([row["v"] for row in written.rows()], reference_vectors(siglip, texts), atol=2e-5)
    assert rows_run.count(4) == (8 if loses_a_shard else 0)  # Rows 26 to 52 lie in eight segments.


def test_only_half_changes_a_recipes_fingerprint(tmp_path, siglip):
    settings = recipe(tmp_path, ROWS[:3], embed={"v": {"model": siglip}})

    def fingerprint_with(**changes):
        return wdsprep.write(settings, tmp_path / "out", overrides=changes, overwrite=True, workers=1).fingerprint

    default = fingerprint_with()
    assert fingerprint_with(**{"embed.v.precision": "float32"}) == default
    assert fingerprint_with(**{"embed.v.precision": "half"}) != default
