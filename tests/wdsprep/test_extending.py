"""A new kind of thing is one file, and one line that lists it."""

import importlib
import sys

import numpy as np
import pytest

import wdsprep
from tests.test_manual import blocks
from tests.wdsprep.support import GPT2, column, ids_of, jsonl, sentences, write
from train_io import Loader
from train_io.format.manifest import Field
from train_io.ragged import length_mask
from wdsprep.arrays import truncate
from wdsprep.commands.recipe_loading import parse_setting
from wdsprep.fields import KEPT_KINDS
from wdsprep.fields.kind import KeptField
from wdsprep.recipe.schema import KeptSection
from wdsprep.stages.run import DROPPING_STAGES
from wdsprep.storage.spill import read_columns, write_sorted

TITLES = [*sentences(200, seed=1, longest=3), "7", ""]
ROWS = [{"text": text, "title": title} for text, title in zip(sentences(len(TITLES)), TITLES, strict=True)]


@pytest.fixture
def list_kind():
    before = list(KEPT_KINDS)
    yield KEPT_KINDS.append
    KEPT_KINDS[:] = before


@pytest.fixture
def letters_recipe(tmp_path, monkeypatch, list_kind):
    """The manual's file, listed as the manual says, and a recipe that ends with the manual's entry of `keep`."""
    (tmp_path / "letters.py").write_text(blocks("CONTRIBUTING.md", "python")[0])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "letters", raising=False)
    list_kind(importlib.import_module("letters").LetterCounts)
    jsonl(tmp_path / "a.jsonl", ROWS)
    start = f"tokenizer: {GPT2}\nsources: {{a: {{files: a.jsonl}}}}\nsequence: {{mode: ragged, length: 200}}\n"
    (tmp_path / "r.yaml").write_text(start + blocks("CONTRIBUTING.md", "yaml")[0])
    return tmp_path / "r.yaml"


def test_the_manuals_kind_of_field_is_written_shuffled_loaded_and_shown(tmp_path, letters_recipe, small_units):
    manifest = wdsprep.write(letters_recipe, tmp_path / "out", workers=2)
    counts = {tuple(ids_of(row["text"])): [row["title"].count(letter) for letter in "aeiouy"] for row in ROWS}
    expected = {ids: vowels for ids, vowels in counts.items() if any(vowels)}
    batches = Loader(tmp_path / "out", 1, fields=["input_ids", "vowels"])
    assert {tuple(batch["input_ids"][0].tolist()): batch["vowels"][0].tolist() for batch in batches} == expected
    assert manifest.sources["a"].dropped == {"no_letters": len(ROWS) - len(expected)}
    stored_first = expected[tuple(column(tmp_path / "out")[0])]
    assert wdsprep.show(tmp_path / "out")[0].extras == {"vowels": " + ".join(map(str, stored_first))}
    source_first = next(iter(expected.values()))
    assert wdsprep.preview(letters_recipe).samples[0].extras == {"vowels": " + ".join(map(str, source_first))}


@pytest.mark.parametrize(
    ("entry", "dtype"),
    [('{letters_in: "{title}"}', "uint32"), ('{text: "{title}"}', "text"), ("{title}", "text"), ("{title}: x", "text")],
)
def test_set_takes_an_entry_of_any_kind_or_a_template(tmp_path, letters_recipe, entry, dtype):
    manifest = wdsprep.write(letters_recipe, tmp_path / "out", overrides=dict([parse_setting(f"keep.more={entry}")]))
    assert (manifest.fields[-1].name, manifest.fields[-1].dtype) == ("more", dtype)


def test_a_new_kinds_keys_are_checked_and_part_of_the_fingerprint(tmp_path, letters_recipe):
    wdsprep.write(letters_recipe, tmp_path / "out")
    with pytest.raises(wdsprep.WdsprepError, match="another recipe"):
        wdsprep.write(letters_recipe, tmp_path / "out", overrides={"keep.vowels.letters": "ae"})
    with pytest.raises(wdsprep.RecipeError, match=r"r\.yaml:5: keep\.vowels: leters is not a key.*letters_in, letters"):
        wdsprep.write(letters_recipe, tmp_path / "out", overrides={"keep.vowels.leters": "ae"})
    with pytest.raises(wdsprep.RecipeError, match=r"one of the keys text, .*, letters_in"):
        wdsprep.write(letters_recipe, tmp_path / "out", overrides={"keep.vowels.letters_in": None})


class SecondSequence(KeptField):
    class Settings(KeptSection):
        ids_of: str

    def stored_fields(self):
        return [Field(self.name, "uint16", (5,)), Field(f"{self.name}_mask", "uint8", (5,))]

    def to_columns(self, candidates):
        return {self.key: truncate(candidates.tokenize(self.key), 5)}

    def to_members(self, columns):
        mask = length_mask(columns[self.key].lengths, 5, "right")
        return {self.name: columns[self.key].padded(mask, self.tokens.mode.sequence.pad_id), f"{self.name}_mask": mask}


def test_a_kind_can_tokenize_and_store_several_members(tmp_path, list_kind):
    list_kind(SecondSequence)
    write(tmp_path, ROWS, "pad", keep={"title": {"ids_of": "{title}"}})
    assert column(tmp_path / "out", "title") == [(ids + [50256] * 5)[:5] for ids in ids_of(TITLES)]
    assert column(tmp_path / "out", "title_mask") == [([1] * len(ids) + [0] * 5)[:5] for ids in ids_of(TITLES)]


def test_a_dropping_stage_is_counted_under_its_own_reason_before_the_limit(tmp_path, small_units, monkeypatch):
    def find_odd_lengths(runner, intake):
        columns = read_columns(runner.job.scratch, [spill.records.whole for spill in intake.spills["train"]])
        keys = columns["sort_key"][columns["ids"].lengths % 2 == 1]
        return {"train": [write_sorted(runner.job.scratch, f"odd-{len(keys)}", {"sort_key": keys})]}

    monkeypatch.setitem(DROPPING_STAGES, "odd", find_odd_lengths)
    texts = sentences(600, longest=8)
    even = [ids for ids in ids_of(texts) if len(ids) % 2 == 0]
    manifest = write(tmp_path, texts + texts[:100], dedup=True, shuffle=True)
    assert sorted(column(tmp_path / "out")) == sorted(even)
    assert manifest.sources["a"].dropped == {"duplicate": 100, "odd": 600 - len(even)}
    write(tmp_path, texts, limit={"train": 250})
    np.testing.assert_equal(column(tmp_path / "out"), even[:250])
