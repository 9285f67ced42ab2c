import random
import re

import numpy as np
import pytest

import wdsprep
from tests.wdsprep.support import SMOL, column, files_of, ids_of, pages, recipe_for, sources_of, write
from wdsprep.matching import word_runs
from wdsprep.stages.compare import decontaminate

TEST = {"into": "test"}
TRUNCATE = {"overflow": "truncate"}
WORDS = ["Straße", "STRASSE", "naïve", "it's", "x_1", "12", "東京", "ΟΔΟΣ", "οδος", "the", "The", "a"]


def words_in(text):
    return tuple(re.findall(r"[東京]|[^\W_東京]+", text.casefold()))


def runs_in(text, length=13):
    words = words_in(text)
    return {words[start : start + length] for start in range(len(words) - length + 1)}


def clean(texts, held_out):
    """A held-out text of under 13 words counts whole. None here has under five."""
    forbidden = set().union(*(runs_in(text) or {words_in(text)} for text in held_out))
    return [text for text in texts if not any(runs_in(text, length) & forbidden for length in range(5, 14))]


def awkward_texts():
    """Training texts with 9 to 15 of a test text's words, in other case and with other punctuation."""
    rng = random.Random(0)
    tests = [rng.choices(WORDS, k=rng.randint(5, 30)) for _ in range(60)]

    def spelled(words):
        return "".join(rng.choice([word, word.upper()]) + rng.choice([" ", ", ", "\n", " — ", "…"]) for word in words)

    def with_a_part_of(words):
        start = rng.randint(0, 5)
        before, after = (rng.choices(WORDS, k=rng.randint(0, 12)) for _ in range(2))
        return spelled(["On", *before, *words[start : start + rng.randint(9, 15)], *after])

    return [with_a_part_of(rng.choice(tests)) for _ in range(300)], list(map(spelled, tests))


@pytest.mark.parametrize("screen_bits", [1 << 29, 1024, 8], ids=["screened", "badly screened", "unscreened"])
def test_it_drops_what_a_few_plain_lines_would(tmp_path, small_units, monkeypatch, screen_bits):
    monkeypatch.setattr(decontaminate, "_MOST_SCREEN_BITS", screen_bits)
    texts, tests = awkward_texts()
    sources = sources_of(tmp_path, a=(texts, {}), t=(tests[:40], TEST), v=(tests[40:50], {"into": "dev"}))
    sources |= sources_of(tmp_path, unnamed=(tests[50:], {"into": "other"}))
    keys = {"length": 8, "sequence": TRUNCATE, "keep": {"text": "{text}"}}
    manifest = write(tmp_path, texts, sources=sources, decontaminate=["test", "dev"], **keys)
    expected = clean(texts, tests[:50])
    assert 50 < len(expected) < 250
    assert column(tmp_path / "out", "text") == expected
    assert manifest.sources["a"].dropped == {"contaminated": len(texts) - len(expected)}
    assert column(tmp_path / "out", "text", "test") == tests[:40]
    assert len(expected) < len(clean(texts, filter(runs_in, tests[:50])))  # Some go for a short test alone.


def test_the_bytes_do_not_depend_on_the_workers_and_a_limit_counts_clean_rows(tmp_path, small_units):
    texts, tests = awkward_texts()
    recipe = recipe_for(tmp_path, texts, length=400, decontaminate="test", shuffle=True)
    recipe["sources"] = sources_of(tmp_path, a=(texts, {}), t=(tests, TEST))
    for workers in (1, 3):
        wdsprep.write(recipe, tmp_path / str(workers), workers=workers, limit=5)
    assert sorted(column(tmp_path / "1")) == sorted(ids_of(clean(texts, tests)[:5]))
    assert files_of(tmp_path / "1") == files_of(tmp_path / "3")


def test_the_holdout_can_be_kept_out_of_training(tmp_path, small_units):
    texts, _ = awkward_texts()
    write(
        tmp_path, texts, length=8, sequence=TRUNCATE, holdout=0.2, decontaminate=["validation"], keep={"text": "{text}"}
    )
    held_out = column(tmp_path / "out", "text", "validation")
    others = [text for text in texts if text not in held_out]
    assert column(tmp_path / "out", "text") == clean(others, held_out) != others


def test_combining_marks_are_part_of_a_word():
    assert word_runs.word_count("हिन्दी भाषा, cafe\u0301s") == 3


@pytest.mark.parametrize("chars", [1, 7, 50])
def test_a_text_in_passages_has_the_runs_of_the_whole(monkeypatch, chars):
    monkeypatch.setattr(word_runs, "PASSAGE_CHARS", chars)
    text = "".join(awkward_texts()[0][:4]) + "." * 80 + "last"
    passages = list(word_runs.passages([text[:100], text[100:]]))
    whole = set(word_runs.held_out_runs([text]).hashes.tolist())
    assert len(whole) == len(runs_in(text))
    suspects = word_runs.suspect_runs(passages, lambda hashes: np.isin(hashes, np.array(list(whole), np.uint64)))
    assert set(suspects.hashes.tolist()) == whole
    assert set().union(*map(runs_in, passages)) == runs_in(text)


@pytest.mark.parametrize("mode", ["pack", "pad"])
def test_long_documents_and_long_rows_are_searched_to_their_ends(tmp_path, small_units, monkeypatch, mode):
    monkeypatch.setattr(word_runs, "PASSAGE_CHARS", 500)
    books, (question,) = pages(5, words=1500), pages(1, 1, words=13)
    for name, text in {"1": books[0], "2": f"{books[1]} {question}", "held": books[2]}.items():
        (tmp_path / f"{name}.txt").write_text(text)
    rows = ["Short.", books[3], f"{books[4]} {question}", books[2][-300:], "Also short."]
    sources = sources_of(tmp_path, a=(rows, {}), questions=([question], TEST))
    sources["books"] = {"files": str(tmp_path / "[12].txt"), "document": "file"}
    sources["held"] = {"files": str(tmp_path / "held.txt"), "document": "file", **TEST}
    manifest = write(
        tmp_path, rows, mode, 13, sequence=TRUNCATE if mode == "pad" else {}, sources=sources, decontaminate="test"
    )
    assert (manifest.sources["a"].documents, manifest.sources["books"].documents) == (3, 1)
    assert [(each.place, each.matched_place) for each in manifest.dropped_examples] == [
        ("a, in train", "questions, in test"),
        ("a, in train", "held, in test"),
        ("books, in train", "questions, in test"),
    ]
    assert all(runs_in(each.text) & runs_in(each.matched_text) for each in manifest.dropped_examples)


PREAMBLE = "Below is an instruction that describes a task. Write a response that appropriately completes the request."


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        ({"text": "{first}", "pair": "{second}"}, {}),
        ({"prompt": PREAMBLE + "\n{first}\n", "target": "{second}"}, {}),
        ({"text": "{first}"}, {"keep": {"other": {"tokens": "{second}"}}}),
        ({"messages": "chat"}, {"tokenizer": SMOL, "allow": ["unread_column"]}),
        ({"messages": "chat", "system": "system"}, {"tokenizer": SMOL}),
    ],
)
def test_every_sequence_of_a_row_counts_and_no_fixed_text_does(tmp_path, source, keys):
    a, b, c, d, e, f = pages(6, words=15)
    rows = [
        {"first": first, "second": second, "system": PREAMBLE}
        | {"chat": [{"role": "user", "content": first}, {"role": "assistant", "content": second}]}
        for first, second in [(a, b), (a, c), (d, b), (e, f)]
    ]
    sources = sources_of(tmp_path, a=(rows[1:], source), t=(rows[:1], source | TEST))
    manifest = write(tmp_path, rows[1:], sources=sources, decontaminate="test", **keys)
    assert (manifest.splits["train"].samples, manifest.sources["a"].dropped) == (1, {"contaminated": 2})


def test_boilerplate_in_both_drops_every_document_with_it_and_the_report_shows_it(tmp_path, small_units, capsys):
    texts = [f"{page}. {PREAMBLE.upper()}" for page in pages(400, words=3)] + ["Clean."]
    sources = sources_of(tmp_path, a=(texts, {}), t=([f"{PREAMBLE} What is two and two?"], TEST))
    manifest = write(tmp_path, texts, sources=sources, decontaminate="test", shuffle=True)
    assert column(tmp_path / "out") == ids_of(["Clean."])
    warning = "400 of 401 rows (100%) were dropped as contaminated. Each has a short held-out text, or 13 words"
    assert warning in capsys.readouterr().err
    assert [each.text for each in manifest.dropped_examples] == texts[:4]
    page = wdsprep.report(tmp_path / "out", tmp_path / "report.html").read_text()
    assert f"matched t, in test</header>\n<pre>{PREAMBLE} What is two and two?</pre>" in page


def test_splits_and_sources_that_cannot_be_compared_are_refused(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(100, dtype=np.uint16))
    sources = sources_of(tmp_path, a=(["text"], {}), t=(["text"], TEST))
    for keys, message in [
        ({"decontaminate": ["tset"]}, "decontaminate names the split tset, but the splits are train, test"),
        ({"decontaminate": ["train"]}, "remove train from it"),
        ({"decontaminate": True}, r"Write it as in decontaminate: \[test\]"),
        ({"sources": {"t": sources["t"]}}, "no source goes into train"),
        ({"sources": sources | {"ids": {"tokens": str(tmp_path / "ids.npy")}}}, "sources.ids holds only ids"),
    ]:
        with pytest.raises(wdsprep.RecipeError, match=message):
            write(tmp_path, ["text"], "pack", **{"sources": sources, "decontaminate": ["test"]} | keys)
