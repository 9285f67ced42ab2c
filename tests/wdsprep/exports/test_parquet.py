import io
import shutil
from itertools import compress
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image
from transformers import AutoTokenizer

import wdsprep
from tests.support import media
from tests.support.shards import npy, write_dataset
from tests.wdsprep.exports.support import LAYOUTS, ROWS, TEXTS, exported, loaded_rows, recipe, write
from tests.wdsprep.layers.functions import outputs_of
from tests.wdsprep.layers.support import ANIMALS, evaluated, of_number, write_base, write_layer
from tests.wdsprep.support import GPT2, SMOL, auto, ids_of
from train_io.format.manifest import Sequence
from wdsprep import RecipeError, WdsprepError

STORED = Path(__file__).parents[2] / "stored"
PER_TOKEN = {"input_ids", "attention_mask", "labels", "targets", "position_ids", "token_type_ids"}


def without_padding(url, split):
    """The Loader's default fields."""
    rows, kept = loaded_rows(url, split), wdsprep.info(url)["kept_sequences"]
    masks = ["attention_mask", *(f"{name}_attention_mask" for name in kept)]
    for row, real in zip(rows, loaded_rows(url, split, fields=masks), strict=True):
        row.pop("loss_mask", None), row.pop("valid")
        for name, value in row.items():
            sequence = next((each for each in kept if name.startswith(each)), None)
            if isinstance(value, list) and (sequence or name in PER_TOKEN):
                row[name] = list(compress(value, real[f"{sequence}_attention_mask" if sequence else "attention_mask"]))
    return rows


def assert_equals_loader(url, splits):
    assert list(splits) == [name for name, split in wdsprep.info(url)["splits"].items() if split["samples"]]
    for split, table in splits.items():
        expected = without_padding(url, split)
        rows = table.select_columns(list(expected[0])).to_list()
        images = [name for name, feature in table.features.items() if feature == datasets.Image()]
        assert [row | {name: row[name]["bytes"] for name in images} for row in rows] == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_load_dataset_gives_the_loaders_fields_without_padding(tmp_path, layout):
    wdsprep.write(LAYOUTS[layout], tmp_path / "data", workers=1)
    splits = exported(tmp_path / "data", tmp_path / "out")
    assert_equals_loader(tmp_path / "data", splits)
    assert (tmp_path / "out/train-00001.parquet").exists()


def test_left_padding_goes_and_plain_rows_have_just_the_three_usual_columns(tmp_path):
    url = write(tmp_path / "data", "pad", tokenizer=AutoTokenizer.from_pretrained(GPT2, padding_side="left"))
    expected = [{"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids} for ids in map(ids_of, TEXTS)]
    assert exported(url, tmp_path / "out")["train"].to_list() == expected


def test_packed_rows_have_their_documents_lengths_and_sources_and_no_mask(tmp_path):
    wdsprep.write(LAYOUTS["fit"], tmp_path / "data", workers=1)
    table = exported(tmp_path / "data", tmp_path / "out")["train"]
    assert table.column_names == ["input_ids", "labels", "position_ids", "seq_lengths", "source"]
    assert [[at for length in row for at in range(length)] for row in table["seq_lengths"]] == table["position_ids"]
    assert table["source"] == [row["source"] for row in loaded_rows(tmp_path / "data", fields=["source"])]


def test_the_tokenizer_comes_along_whole(tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    url = write(tmp_path / "data", "ragged", source={"messages": "chat"}, rows=[{"chat": chat}], tokenizer=SMOL)
    (ids,) = exported(write_layer(url, tmp_path / "subset"), tmp_path / "out")["train"]["input_ids"]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out/tokenizer")
    assert tokenizer.apply_chat_template(chat)["input_ids"] == ids
    assert tokenizer.special_tokens_map == auto(SMOL).special_tokens_map


def test_ids_beyond_int32_survive(tmp_path):
    url = write_dataset(
        tmp_path / "data", {"input_ids": np.array([[1, 2**32 - 1]], "u4")}, sequence=Sequence("pack", 2)
    )
    assert exported(url, tmp_path / "out")["train"][0]["labels"] == [1, 2**32 - 1]


def test_images_files_arrays_and_texts_are_kept(tmp_path):
    rows = [media.row_of(number) | {"jpg": media.PHOTOS[number % 5], "txt": f"é {number}"} for number in range(30)]
    keep = media.KEEP | {"jpg": {"image": "{jpg}"}, "txt": "{txt}", "cls": {"number": "{cls}"}}
    wdsprep.write({"sources": {"a": {"rows": rows}}, "keep": keep, "shuffle": False}, tmp_path / "data", workers=1)

    def pixels(image):
        return Image.open(io.BytesIO(image)).tobytes()

    for found, row in zip(exported(tmp_path / "data", tmp_path / "out")["train"], rows, strict=True):
        decoded = {"jpg": found["jpg"].tobytes(), "pages": [page.tobytes() for page in found["pages"]]}
        plain = {"jpg": pixels(row["jpg"]), "pages": list(map(pixels, row["pages"])), "mel": row["mel"].tolist()}
        assert found | decoded == row | plain


@pytest.mark.usefixtures("devices_in_threads")
def test_a_layers_columns_and_its_choice_of_rows_are_exported_with_the_classes_names(tmp_path):
    url = write_layer(write_base(tmp_path), tmp_path / "layer", {"animal": ["cat", "owl"]}, embed={"new": of_number()})
    table = exported(url, tmp_path / "out")["train"]
    assert table.features["animal"] == datasets.ClassLabel(names=ANIMALS)
    assert table["number"] == [n for n in range(90) if n % 3 != 1]
    for row in table:
        assert all(row[f"new_{name}"] == value.tolist() for name, value in outputs_of(row["number"]).items())


@pytest.mark.usefixtures("devices_in_threads")
@pytest.mark.parametrize(("ids", "slots"), [("input_ids", 128), ("input_ids[:, 1:]", 127), ("other", 100)])
def test_a_value_for_each_slot_beside_left_padding_stops_the_export(tmp_path, ids, slots):
    tokenizer, keep = AutoTokenizer.from_pretrained(GPT2, padding_side="left"), {"tokens": "{other}", "length": 100}
    base = write(tmp_path / "data", "pad", tokenizer=tokenizer, keep={"other": keep})
    inputs = ["input_ids", "attention_mask", "other", "other_attention_mask"]
    url = write_layer(base, tmp_path / "layer", embed={"twice": evaluated(f"2 * {ids}", *inputs)})
    with pytest.raises(WdsprepError, match=rf"twice has a value for each of a row's {slots} slots.* --drop twice"):
        wdsprep.export(url, tmp_path / "out")
    assert len(exported(url, tmp_path / "out", drop="twice")["train"]) == len(ROWS)


def test_another_tools_members_are_bytes_or_arrays_and_null_where_they_are_missing(tmp_path):
    members = {"a.txt": b"\xff", "a.v.npy": npy(np.ones(2)), "b.v.npy": npy(np.zeros(2)), "b.u.npy": npy(np.ones(1))}
    media.save_members(tmp_path / "train.tar", members)
    media.save_members(tmp_path / "test.tar", {"c.v.npy": npy(np.full(2, 2.0)), "c.cls": b"7"})
    for split in ("train", "test"):
        wdsprep.index(tmp_path / f"{split}.tar", tmp_path / "index", split=split)
    splits = exported(tmp_path / "index", tmp_path / "out")
    assert [*splits["train"], *splits["test"]] == [
        {"__key__": "a", "txt": b"\xff", "v": [1, 1], "u": None, "cls": None},
        {"__key__": "b", "txt": None, "v": [0, 0], "u": members["b.u.npy"], "cls": None},
        {"__key__": "c", "txt": None, "v": [2, 2], "u": None, "cls": b"7"},
    ]


@pytest.mark.parametrize("name", ["v1/pack", "v1/fit", "v1/ragged", "v2/pad", "v2/ragged"])
def test_datasets_of_earlier_releases_are_exported(tmp_path, name):
    shutil.copytree(STORED / name, tmp_path / "data")
    assert_equals_loader(tmp_path / "data", exported(tmp_path / "data", tmp_path / "out"))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out/tokenizer")
    assert tokenizer.pad_token_id == wdsprep.info(tmp_path / "data")["sequence"]["pad_id"]


def test_drop_leaves_out_a_column_and_refuses_an_unknown_one(tmp_path):
    wdsprep.write(recipe("ragged", keep={"word": "{other}"}), tmp_path / "data", workers=1)
    with pytest.raises(RecipeError, match=r"cannot drop words\. .* Did you mean word\?"):
        wdsprep.export(tmp_path / "data", tmp_path / "out", drop=["words"])
    assert "word" not in exported(tmp_path / "data", tmp_path / "out", drop=["word"])["train"].column_names
