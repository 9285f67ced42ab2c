"""A write that must stop does so in its first rows, unless only those rows have the problem."""

import pytest

import wdsprep
from tests.support.images import photo, save_tar
from tests.wdsprep.stages.test_stops import ALPACA, alpaca, with_file
from tests.wdsprep.support import recipe_for
from wdsprep import WdsprepError
from wdsprep.stages import trial


def test_a_large_source_stops_in_its_first_rows_before_any_is_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "WORTH_A_TRIAL_BYTES", 1)
    monkeypatch.setattr(trial, "_REGION_BYTES", 20_000)
    recipe = recipe_for(tmp_path, alpaca(10_000, lambda n: n % 5 < 3), source=ALPACA)
    for verb in (wdsprep.preview, lambda recipe: wdsprep.write(recipe, tmp_path / "out")):
        with pytest.raises(WdsprepError, match=r"sources\.a, in its first rows: \d+ of \d+ rows \(60%\)"):
            verb(recipe)
    assert not list((tmp_path / "out").rglob("read-*"))


def test_a_table_whose_few_blank_rows_all_come_first_is_not_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "WORTH_A_TRIAL_BYTES", 1)
    table = "id,text\n" + "".join(f"{n},{'' if n < 1500 else 'some more words'}\n" for n in range(20_000))
    recipe = with_file(tmp_path, "a.csv", table)
    assert wdsprep.preview(recipe).samples
    assert wdsprep.write(recipe, tmp_path / "out").sources["a"].dropped == {"blank": 1500}


def test_a_source_whose_few_blank_rows_all_come_first_is_not_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "WORTH_A_TRIAL_BYTES", 1)
    monkeypatch.setattr(trial, "_REGION_BYTES", 20_000)
    recipe = recipe_for(tmp_path, alpaca(10_000, lambda n: n < 900), source=ALPACA)
    assert wdsprep.preview(recipe).dropped["blank"] == 900
    assert wdsprep.write(recipe, tmp_path / "out").sources["a"].dropped == {"blank": 900}


def test_damaged_images_stop_a_write_in_its_first_rows(tmp_path):
    images = [photo(n) if n % 2 else b"junk" for n in range(300)]
    source = {"shards": save_tar(tmp_path / "a.tar", images, ["a"] * 300), "on_error": "skip"}
    recipe = recipe_for(tmp_path, [], keep={"photo": {"image": "{jpg}"}}) | {"sources": {"a": source}}
    with pytest.raises(WdsprepError, match=r"in its first rows: 128 of 256 rows"):
        wdsprep.write(recipe, tmp_path / "out")
