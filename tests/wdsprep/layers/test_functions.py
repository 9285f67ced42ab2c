"""`embed` with a function of the user's."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import webdataset

import wdsprep
from tests.support.images import drawn, encoded, save_tar
from tests.support.media import save_members
from tests.train_io.helpers import Job
from tests.wdsprep.layers.functions import outputs_of
from tests.wdsprep.layers.support import (
    FUNCTIONS,
    ROWS,
    checked_numbers,
    evaluated,
    of_number,
    stored,
    write_base,
    write_layer,
)
from tests.wdsprep.support import BERT, column, files_of, recipe_for, sentences
from train_io import Loader
from train_io.dataset import Dataset
from wdsprep import RecipeError, WdsprepError


def test_every_value_is_the_functions_on_any_workers_and_the_base_is_untouched(tmp_path, base, with_columns):
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in base.rglob("*") if path.is_file()}
    again = write_layer(base, base.parent / "again", embed={"new": of_number()}, workers=2)
    assert files_of(again) == files_of(with_columns)
    assert [row for step in Job(again, 7, ids=checked_numbers, shuffle=False).steps() for row in step] == [*range(ROWS)]
    assert before == {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in base.rglob("*") if path.is_file()}


def test_stock_webdataset_zips_the_column_tars_with_those_of_the_base(base, with_columns):
    tars = [sorted(map(str, folder.glob("*.tar"))) for folder in (base, with_columns)]
    assert len(tars[0]) > 1
    for pair in zip(*tars, strict=True):
        for old, new in zip(*(webdataset.WebDataset(tar, shardshuffle=False).decode() for tar in pair), strict=True):
            expected = outputs_of(int(old["number.npy"]))
            assert (new["__key__"], new["new_twice.npy"]) == (old["__key__"], expected["twice"])
            assert torch.tensor(new["new_grid.bfloat16.npy"]).view(torch.bfloat16).equal(expected["grid"])
            assert "number.npy" not in new


def test_load_dataset_reads_the_columns(tmp_path, with_columns):
    import datasets

    rows = datasets.load_dataset(str(with_columns), cache_dir=str(tmp_path))["train"]
    assert list(rows["new_twice.npy"]) == list(range(0, 2 * ROWS, 2))


def test_single_rows_have_bfloat16_as_float32(with_columns):
    dataset = Dataset(with_columns)
    for row in (dataset[5], dataset.row(5)):
        assert row["new_grid"].dtype == np.float32
        assert row["new_grid"].tolist() == outputs_of(5)["grid"].tolist()


def test_columns_that_outgrow_a_shard_are_divided(tmp_path, base):
    out = write_layer(base, tmp_path / "out", embed={"new": of_number()}, output={"shard_size": 30_000})
    assert max(tar.stat().st_size for tar in out.glob("*.tar")) <= 30_000
    assert stored(out, "new_twice") == list(range(0, 2 * ROWS, 2))


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("number[number != 41]", r"from row 40 \(train_000000000040\) of the split train .* 3 rows of new, and not 4"),
        ("number.float() if 41 in number else number", r"row 40 \(.* as float32, and the first row got int64"),
        ("[n if n != 41 else 0.5 for n in number.tolist()]", r"row 41 \(.* as float64, and the first row got int64"),
        ("1 / (number - 41)", r"row 41 \(.* gets new with the value inf"),
        ("((number - 41) / (number - 41)).bfloat16()", r"row 41 \(.* gets new with the value nan"),
        ("[1 // (n - 41) for n in number.tolist()]", r"row 41 \(.*failed: ZeroDivisionError.*functions\.py:"),
        ("{'a' if 41 in number else 'b': number}", r"row 40 \(.* the fields new_a, and the first row got new_b"),
        ("number.topk(1)", r"row 0 \(.* gets a topk as new\. Return a tensor"),
        ("[str(n) for n in number]", r"row 0 \(.* with the type <U"),
        ("{'Big': number}", "returned the key 'Big'"),
        ("number.sum()", r"row 0 \(.* gets 0 rows"),
        (
            "number / number.max().clamp(min=1)",
            r"row 1 \(.* other values alone than in a batch.*allow: \[batch_effects\]",
        ),
        ("number > number.float().mean()", "other values alone"),
        ("torch.stack([number % 2, 1 - number % 2], 1).flip(0)", "other values alone"),
        ("(number + 1000.0).flip(0)", "other values alone"),
        ("torch.ones(len(number), int(number.max()) + 1)", r"row 0 \(.* the shape \(1,\) alone, and \(4,\) in a batch"),
    ],
)
def test_a_wrong_output_is_an_error_that_names_the_row(tmp_path, expression, message):
    base = write_base(tmp_path, rows=64, output={})
    with pytest.raises(WdsprepError, match=message):
        write_layer(base, tmp_path / "out", embed={"new": evaluated(expression, batch_size=4)})
    assert not (tmp_path / "out/manifest.json").exists()


def test_a_random_function_is_written_and_then_finished(tmp_path, base, capsys):
    for _ in range(2):
        out = write_layer(base, tmp_path / "out", embed={"new": evaluated("torch.rand(len(number))")})
    assert len(set(stored(out, "new"))) == ROWS
    assert "Nothing to do" in capsys.readouterr().err


def test_a_function_may_fill_the_same_memory_again(tmp_path, base):
    code = (
        "def load(device):\n    kept = torch.empty(8)\n    return lambda b: kept[:len(b['number'])].copy_(b['number'])"
    )
    (tmp_path / "f.py").write_text(f"import torch\n{code}")
    entry = {"fn": f"{tmp_path}/f.py:load", "inputs": "number", "batch_size": 2}
    assert stored(write_layer(base, tmp_path / "out", embed={"new": entry}), "new") == list(range(ROWS))


@pytest.mark.parametrize(
    ("embed", "message"),
    [
        ({"word": evaluated("number")}, "embed.word gives the field word, and that name is taken"),
        ({"labels": evaluated("number")}, "that name is taken"),
        ({"a": evaluated("{'b': number}"), "a_b": evaluated("number")}, "embed.a_b gives the field a_b"),
        ({"new": evaluated("number", "numbr")}, "no field 'numbr'.*Did you mean number"),
        ({"new": {"fn": f"{FUNCTIONS}:outputs_of"}}, r"outputs_of raised TypeError.*as outputs_of\(device, \*\*args\)"),
        ({"new": {"fn": f"{FUNCTIONS}:evaluated"}}, "does not fit the args"),
        ({"new": evaluated(torch.float16)}, "embed.new.args.expression.* JSON"),
        ({"new": {"fn": "x.py:f", "text": "{word}"}}, "text is not a key beside fn"),
    ],
)
def test_a_wrong_entry_names_its_fix(tmp_path, base, embed, message):
    with pytest.raises(RecipeError, match=message):
        write_layer(base, tmp_path / "out", embed=embed)


@pytest.mark.parametrize(
    ("mode", "keys"), [("ragged", {}), ("pad", {"output": {"group": 4}}), ("pack", {}), ("fit", {"tokenizer": BERT})]
)
def test_outputs_for_each_token_have_no_padding_of_their_batch_and_derived_fields_stay(tmp_path, mode, keys):
    wdsprep.write(
        recipe_for(tmp_path, sentences(60, longest=6), mode, 32, **keys), base := tmp_path / "base", workers=1
    )
    where, entry = {"__index__": {"min": 3}}, evaluated("input_ids.cumsum(1)", "input_ids")
    out = write_layer(base, tmp_path / "out", where, embed={"sums": entry})
    rows = Dataset(base)
    assert stored(out, "sums") == [rows.row(n)["input_ids"].astype(int).cumsum().tolist() for n in range(3, len(rows))]
    for settings in ({}, {"flatten": True}):
        whole = Loader(base, 1, shuffle=False, **settings)
        whole.skip(3)
        for old, new in zip(whole, Loader(out, 1, shuffle=False, **settings), strict=True):
            torch.testing.assert_close({name: new[name] for name in old}, old)


def test_a_batch_effect_is_found_where_the_first_rows_all_differ_in_length(tmp_path):
    texts = ["word " * (1 + number % 20) + str(number) for number in range(100)]
    wdsprep.write(recipe_for(tmp_path, texts), base := tmp_path / "base", workers=1)
    with pytest.raises(WdsprepError, match="other values alone"):
        write_layer(
            base, tmp_path / "out", embed={"new": evaluated("input_ids - input_ids.float().mean(0)", "input_ids")}
        )


def test_a_teacher_on_packed_answers_needs_their_positions(tmp_path):
    recipe = recipe_for(tmp_path, [{"a": "x", "b": "y"}] * 3, "fit", 8, {"prompt": "{a}", "target": "{b}"})
    wdsprep.write(recipe, base := tmp_path / "base", workers=1)
    with pytest.raises(RecipeError, match=r"attend to each other, as inputs is \['input_ids'\].*attend_across to True"):
        write_layer(base, tmp_path / "out", embed={"new": evaluated("input_ids", "input_ids")})
    out = write_layer(base, tmp_path / "out", embed={"new": evaluated("position_ids", "input_ids", "position_ids")})
    assert stored(out, "new") == stored(base, "position_ids")


def test_a_row_without_a_member_under_inputs_is_a_bad_row(tmp_path):
    members = {f"{n}.cls": b"1" for n in range(20)} | {f"{n}.txt": b"a" * n for n in range(20) if n != 12}
    wdsprep.index(save_members(tmp_path / "0.tar", dict(sorted(members.items()))), tars := tmp_path / "tars")
    embed = {"samples": evaluated("np.array(list(map(len, txt)), '>i4')", "txt")}
    with pytest.raises(WdsprepError, match=r"\(12\).* has no member txt"):
        write_layer(tars, tmp_path / "out", embed=embed)
    rows = Dataset(write_layer({"url": tars, "on_error": "skip"}, tmp_path / "out", embed=embed))
    assert sorted(rows.row(n)["samples"] for n in range(len(rows))) == [n for n in range(20) if n != 12]


def test_padding_on_the_left_needs_its_mask(tmp_path):
    recipe = recipe_for(
        tmp_path, [{"a": "x", "b": "y"}], "pad", 8, {"prompt": "{a}", "target": "{b}"}, {"prompt_length": 4}
    )
    wdsprep.write(recipe, base := tmp_path / "base", workers=1)
    with pytest.raises(RecipeError, match=r"Add attention_mask to inputs.* attend_across to True"):
        write_layer(base, tmp_path / "out", embed={"new": evaluated("input_ids", "input_ids")})
    assert column(base) == stored(
        write_layer(base, tmp_path / "out", embed={"new": evaluated("input_ids", "input_ids", attend_across=True)}),
        "new",
    )


def photos_in(folder, broken=()):
    images = [b"no image" if n in broken else encoded(drawn("red", "square", 8 + n % 3), "PNG") for n in range(30)]
    wdsprep.index(save_tar(folder / "0.tar", images, ["a"] * len(images)), folder / "photos")
    return str(folder / "photos")


def measured_photos(**keys):
    expression = "{'side': [pixels.shape[1]] * len(pixels), 'noise': noise}"
    return {"new": evaluated(expression, "jpg", sample_transform=f"{FUNCTIONS}:pixels", **keys)}


def test_transformed_rows_come_in_batches_of_one_shape_with_their_own_random_numbers(tmp_path):
    photos = photos_in(tmp_path)
    first = write_layer(photos, tmp_path / "first", embed=measured_photos())
    second = write_layer(photos, tmp_path / "second", {"__index__": {"min": 5}}, 2, embed=measured_photos(batch_size=3))
    assert stored(first, "new_side") == [8 + n % 3 for n in range(30)]
    assert stored(first, "new_noise")[5:] == stored(second, "new_noise")
    assert len(set(stored(first, "new_noise"))) == 30


def test_a_row_that_cannot_be_transformed_is_a_bad_row(tmp_path):
    photos = photos_in(tmp_path, broken=[0, 17])
    with pytest.raises(WdsprepError, match=r"row 0 \(000000000\).*raised UnidentifiedImageError.*on_error: skip"):
        write_layer(photos, tmp_path / "out", embed=measured_photos())
    out = write_layer({"url": photos, "on_error": "skip"}, tmp_path / "out", embed=measured_photos())
    assert stored(out, "__key__") == [f"{n:09d}" for n in range(30) if n not in (0, 17)]
    counts = wdsprep.info(out)["sources"]["base"]
    assert (counts["dropped"], len(counts["bad_rows"])) == ({"bad_row": 2}, 2)
    assert b"Unidentified" not in (out / "manifest.json").read_bytes()


def test_many_bad_rows_stop_the_write(tmp_path):
    skipping = {"url": photos_in(tmp_path, broken=range(10)), "on_error": "skip"}
    with pytest.raises(WdsprepError, match=r"10 of 30 rows cannot be used.*allow: \[bad_row\]"):
        write_layer(skipping, tmp_path / "out", embed=measured_photos())
    assert len(Dataset(write_layer(skipping, tmp_path / "out", embed=measured_photos(), allow="bad_row"))) == 20


def test_a_single_bad_row_stops_no_write(tmp_path):
    skipping = {"url": photos_in(tmp_path, broken=[1]), "on_error": "skip"}
    assert (
        len(Dataset(write_layer(skipping, tmp_path / "out", {"__index__": {"max": 3}}, embed=measured_photos()))) == 3
    )


def test_a_manifest_holds_no_argument_or_folder(tmp_path, base):
    out = write_layer(base, tmp_path / "out", embed={"new": evaluated("number + len('hunter2')")})
    assert not any(word in data for data in files_of(out).values() for word in (b"hunter2", bytes(FUNCTIONS.parent)))


@pytest.mark.slow
def test_a_function_that_ends_its_process_is_named(tmp_path, base):
    (tmp_path / "r.yaml").write_text(f"base: {base}\nembed: {{new: 'f.py:load'}}\noutput: out")
    (tmp_path / "f.py").write_text("import os\ndef load(device):\n    os._exit(3)")
    for verb in ("write", "preview"):
        done = subprocess.run(
            [sys.executable, "-m", "wdsprep", verb, tmp_path / "r.yaml"], capture_output=True, env=os.environ
        )
        assert (done.returncode, b"exited with status 3" in done.stderr) == (1, True)
