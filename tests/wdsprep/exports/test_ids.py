"""The formats flat and megatron. The second is read by megatron-core itself."""

import warnings

import numpy as np
import pytest

import wdsprep
from tests.support.shards import write_dataset
from tests.wdsprep.exports.support import LAYOUTS, PROMPTED, TEXTS, exported, write
from tests.wdsprep.layers.support import write_base, write_layer
from tests.wdsprep.support import GPT2, XLMR, auto, column, flat, ids_of
from train_io.format.manifest import Sequence
from wdsprep import WdsprepError


def megatron_documents(url, output, split="train", **options):
    with warnings.catch_warnings(action="ignore"):  # Of the GPU libraries that it lacks.
        from megatron.core.datasets.indexed_dataset import IndexedDataset

    wdsprep.export(url, output, "megatron", **options)
    dataset = IndexedDataset(str(output / split))
    assert dataset.document_indices.tolist() == list(range(len(dataset) + 1))
    return [dataset[number].tolist() for number in range(len(dataset))], dataset.index.dtype


def documents_of(tokenizer):
    eos = auto(tokenizer).eos_token_id
    return [ids if ids[-1] == eos else [*ids, eos] for ids in (ids_of(text, tokenizer) for text in TEXTS)]


@pytest.mark.parametrize(("tokenizer", "dtype"), [(GPT2, np.uint16), (XLMR, np.int32)])
@pytest.mark.parametrize("mode", ["pad", "ragged", "fit"])
def test_megatron_reads_back_every_document(tmp_path, mode, tokenizer, dtype):
    url = write(tmp_path / "data", mode, sequence={"eos": True}, tokenizer=tokenizer)
    documents, found_type = megatron_documents(url, tmp_path / "out")
    order = sorted if mode == "fit" else list
    assert (order(documents), found_type) == (order(documents_of(tokenizer)), dtype)
    assert (max(flat(documents)) > 65_535) == (tokenizer == XLMR)


@pytest.mark.parametrize("targets", [False, True])
@pytest.mark.parametrize("length", [5, 64])
def test_the_documents_that_pack_has_cut_are_joined_again_up_to_the_dropped_tail(tmp_path, length, targets):
    keys = {"sequence": {"targets": targets}, "tokenizer": XLMR, "output": {"group": 3}}
    url = write(tmp_path / "data", "pack", length, **keys)
    *whole, last = documents = megatron_documents(url, tmp_path / "megatron")[0]
    expected, tail = documents_of(XLMR), wdsprep.info(url)["dropped_tokens"].get("tail", 0)
    assert (whole, last) == (expected[: len(whole)], expected[len(whole)][: len(last)])
    assert len(flat(documents)) + tail == len(flat(expected))
    wdsprep.export(url, tmp_path / "flat", "flat")
    assert np.fromfile(tmp_path / "flat/train.bin", "<u4").tolist() == flat(documents)


def test_a_gap_in_a_subset_of_packed_rows_ends_a_document(tmp_path):
    base = write(tmp_path / "data", "pack", 8, sequence={"targets": True}, rows=["word " * 100])
    rows, subset = column(base), write_layer(base, tmp_path / "subset", {"__index__": [1, 2, 5]})
    assert megatron_documents(subset, tmp_path / "out")[0] == [rows[1] + rows[2][1:], rows[5]]
    wdsprep.export(subset, tmp_path / "tars", "tars")
    with pytest.raises(WdsprepError, match="does not record where rows were left out"):
        wdsprep.export(tmp_path / "tars", tmp_path / "again", "megatron")


def test_flat_has_each_splits_ids_end_to_end_without_padding(tmp_path):
    sources = {"a": {"rows": TEXTS[:40]}, "b": {"rows": TEXTS[40:], "into": "val"}}
    url = write(tmp_path / "data", "pad", sources=sources, sequence={"eos": True}, keep={"line": "{text}"})
    assert list(wdsprep.export(url, tmp_path / "out", "flat")) == ["train.bin", "val.bin"]
    assert np.fromfile(tmp_path / "out/train.bin", np.uint16).tolist() == flat(documents_of(GPT2)[:40])
    assert np.fromfile(tmp_path / "out/val.bin", np.uint16).tolist() == flat(documents_of(GPT2)[40:])


@pytest.mark.parametrize("format", ["flat", "megatron"])
@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("fitted prompts", "also have loss_mask, so prompts would be learnt.* add --drop loss_mask"),
        ("slots", "prompt_token_len, target_token_len"),
        ("kept labels", r"also have labels\. .* add --drop labels\."),
        ("pair", "also have token_type_ids, labels"),
    ],
)
def test_a_format_that_cannot_hold_what_the_rows_mean_stops(tmp_path, format, layout, message):
    wdsprep.write(LAYOUTS[layout], tmp_path / "data", workers=1)
    with pytest.raises(WdsprepError, match=message):
        wdsprep.export(tmp_path / "data", tmp_path / "out", format)
    assert not (tmp_path / "out").exists()


def test_a_field_can_be_dropped_on_purpose(tmp_path):
    url = write(tmp_path / "data", "ragged", keep={"score": {"number": "{n}"}, "answer": {"tokens": PROMPTED}})
    assert megatron_documents(url, tmp_path / "out", drop=["score", "answer"])[0] == list(map(ids_of, TEXTS))
    columns = exported(url, tmp_path / "parquet", drop="answer")["train"].column_names
    assert columns == ["input_ids", "attention_mask", "labels", "score"]


def test_rows_without_tokens_and_ids_beyond_int32_stop(tmp_path):
    with pytest.raises(WdsprepError, match="has no input_ids"):
        wdsprep.export(write_base(tmp_path), tmp_path / "out", "flat")
    np.save(tmp_path / "ids.npy", np.array([1, 2**31], np.uint32))
    recipe = {
        "sources": {"a": {"tokens": tmp_path / "ids.npy"}},
        "sequence": {"mode": "pack", "length": 2, "eos": False},
    }
    wdsprep.write(recipe, tmp_path / "data")
    with pytest.raises(WdsprepError, match="has the id 2,147,483,648, and megatron's are int32"):
        wdsprep.export(tmp_path / "data", tmp_path / "out", "megatron")


def test_ids_of_one_byte_become_a_type_that_megatron_trains_on(tmp_path):
    url = write_dataset(tmp_path / "data", {"input_ids": np.array([[1, 255]], "u1")}, sequence=Sequence("pad", 2))
    assert megatron_documents(url, tmp_path / "out") == ([[1, 255]], np.uint16)
