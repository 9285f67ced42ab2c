from collections import Counter

import numpy as np
import pytest

import wdsprep
from tests.wdsprep.support import (
    EOS,
    column,
    documents_in,
    files_of,
    flat,
    ids_of,
    recipe_for,
    sentences,
    sources_of,
    write,
)  # fmt: skip
from wdsprep.commands.info import summary


def counts_of(texts, url, split="train"):
    """How often each text is a row."""
    rows = Counter(map(tuple, column(url, split=split)))
    return [rows[tuple(ids)] for ids in ids_of(texts)]


def test_a_source_comes_in_whole_copies_and_a_share_spread_by_the_shuffle(tmp_path, small_units, capsys):
    texts = {name: sentences(200, seed, longest=8) for seed, name in enumerate("abc")}
    sources = sources_of(
        tmp_path, a=(texts["a"], {"repeat": 2.5}), b=(texts["b"], {"repeat": 0.25}), c=(texts["c"], {})
    )
    manifest = write(tmp_path, texts["a"], sources=sources, shuffle=True)
    a, b, c = (Counter(counts_of(texts[name], tmp_path / "out")) for name in "abc")
    assert (set(a), set(b), c) == ({2, 3}, {0, 1}, {1: 200})
    assert abs(a[3] - 100) <= 4
    assert abs(b[1] - 50) <= 4
    counts = manifest.sources
    assert (counts["a"].documents, counts["a"].repeats, counts["a"].dropped) == (400 + a[3], 200 + a[3], {})
    assert (counts["b"].documents, counts["b"].dropped) == (b[1], {"repeat": b[0]})
    assert "warning" not in capsys.readouterr().err

    rows = column(tmp_path / "out")
    places = [[at for at, row in enumerate(rows) if row == ids] for ids in ids_of(texts["a"])]
    assert np.median([each[1] - each[0] for each in places]) > len(rows) / 8
    tokens = sum(len(rows[at]) for at in flat(places))
    shown = f"a: {tokens / len(flat(rows)):.1%} of the tokens, {tokens:,} in {400 + a[3]} documents, with {200 + a[3]}"
    assert shown in summary(wdsprep.info(tmp_path / "out"))


def test_the_share_follows_the_seed_and_not_the_workers(tmp_path, small_units):
    recipe = recipe_for(tmp_path, sentences(200, longest=8), source={"repeat": 1.5})
    for name, workers, seed in [("one", 1, 0), ("three", 3, 0), ("reseeded", 1, 1)]:
        wdsprep.write(recipe | {"seed": seed}, tmp_path / name, workers=workers)
    assert files_of(tmp_path / "one") == files_of(tmp_path / "three")
    assert column(tmp_path / "one") != column(tmp_path / "reseeded")


@pytest.mark.parametrize("repeat", [0.5, 1.5])
@pytest.mark.parametrize("seed", range(4))
def test_the_share_is_even_where_each_document_is_a_unit(tmp_path, repeat, seed):
    for number in range(10):
        np.save(tmp_path / f"{number}.npy", np.full(7, number, np.uint16))
    sources = {"a": {"tokens": str(tmp_path / "*.npy"), "repeat": repeat}}
    write(tmp_path, [], "pack", 8, sources=sources, seed=seed)
    assert abs(len(column(tmp_path / "out")) - 10 * repeat) <= 1


@pytest.mark.parametrize("repeat", [0.5, 1.5])
def test_the_share_is_the_same_under_a_limit_and_after_another_source(tmp_path, repeat):
    texts = sentences(120, longest=8)
    parts = sources_of(tmp_path, x=(texts[:60], {}), y=(texts[50:] + texts[:5], {}), before=(["Before."], {}))
    sources = {"a": {"files": [parts["x"]["files"], parts["y"]["files"]], "repeat": repeat}}
    shares = []
    for keys in [{}, {"limit": {"train": 10**6}}, {"sources": {"before": parts["before"]} | sources}]:
        write(tmp_path, [], **({"sources": sources, "dedup": True, "holdout": 0.1} | keys))
        shares.append(counts_of(texts, tmp_path / "out"))
    assert shares[0] == shares[1] == shares[2]


@pytest.mark.parametrize("shuffle", [False, True])
def test_neither_a_duplicate_nor_a_held_out_document_is_repeated(tmp_path, small_units, shuffle):
    texts = sentences(200, longest=8)
    sources = sources_of(tmp_path, a=(texts * 2, {}), held=(texts[:20], {"into": "test"}))
    keys = {"sources": sources, "dedup": True, "holdout": 0.2, "shuffle": shuffle}
    once = write(tmp_path, texts * 2, **keys)
    expected = {split: counts_of(texts, tmp_path / "out", split) for split in once.splits}
    sources["a"]["repeat"] = 3
    thrice = write(tmp_path, texts * 2, **keys)
    expected["train"] = [3 * count for count in expected["train"]]
    assert {split: counts_of(texts, tmp_path / "out", split) for split in once.splits} == expected
    assert thrice.sources["a"].dropped == once.sources["a"].dropped
    assert sum(counts.dropped["duplicate"] for counts in thrice.sources.values()) == 220


@pytest.mark.parametrize("limit", [60, 230, 350, 1000])
def test_a_limit_counts_repeats_right_after_their_source(tmp_path, small_units, limit):
    first, second = sentences(100, longest=20), sentences(300, 1, longest=20)
    sources = sources_of(tmp_path, a=(first + first[:50], {"repeat": 3}), b=(second, {"repeat": 2}))
    write(tmp_path, first + first[:50], sources=sources, dedup=True, limit={"train": limit}, allow=["repeat"])
    assert column(tmp_path / "out") == ids_of((first * 3 + second * 2)[:limit])


def test_a_limit_counts_only_the_share(tmp_path, small_units):
    texts = sentences(600, longest=8)
    write(tmp_path, texts, source={"repeat": 0.1}, limit={"train": 40})
    assert Counter(counts_of(texts, tmp_path / "out")) == {0: 560, 1: 40}


def test_long_documents_and_token_files_are_repeated_whole(tmp_path, small_units):
    book, tokens = " ".join(sentences(150)), np.arange(1, 5000, dtype=np.uint16)
    (tmp_path / "book.txt").write_text(book)
    np.save(tmp_path / "tokens.npy", tokens)
    sources = {
        "book": {"files": str(tmp_path / "book.txt"), "document": "file", "repeat": 3},
        "tokens": {"tokens": str(tmp_path / "tokens.npy"), "repeat": 2},
    }
    expected = [(*ids_of(book), EOS)] * 3 + [(*tokens.tolist(), EOS)] * 2
    write(tmp_path, [], "pack", len(flat(expected)), sources=sources, shuffle=True, dedup=True)
    assert sorted(documents_in(tmp_path / "out")) == sorted(expected)


@pytest.mark.slow
def test_fit_seldom_puts_a_document_in_one_row_with_its_repeats(tmp_path):
    texts = [f"{count}" + " word" * count for count in range(1, 300)]  # No two have the same length.
    manifest = write(tmp_path, texts, "fit", 1024, source={"repeat": 3}, shuffle=True)
    assert Counter(documents_in(tmp_path / "out")) == {(*ids, EOS): 3 for ids in ids_of(texts)}
    rows = [[id_ for id_ in row if id_ not in (EOS, *ids_of(" word"))] for row in column(tmp_path / "out")]
    assert sum(len(row) > len(set(row)) for row in rows) < len(rows) / 20
    assert manifest.splits["train"].padding < manifest.splits["train"].tokens / 30


def test_preview_shows_each_sources_share_with_its_repeats(tmp_path):
    first, second = sentences(100), sentences(300, 1)
    sources = sources_of(tmp_path, a=(first, {"repeat": 4}), b=(second, {"repeat": 0.5}))
    shown = wdsprep.preview(recipe_for(tmp_path, first, sources=sources))
    a, b = 4 * len(flat(ids_of(first))), round(len(flat(ids_of(second))) / 2)
    assert shown.source_tokens == {"a": a, "b": b}
    assert f"a: about {a / (a + b):.1%} of the tokens" in str(shown)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"repeat": 2, "into": "test"}, "repeat is for training, and this source goes into test"),
        ({"repeat": 0}, "sources.a.repeat is 0, but it should be greater than 0. Write it as in repeat: 2.5"),
        ({"repeat": True}, "it must be a number"),
        ({"repeat": "nan"}, "sources.a.repeat is 'nan'"),
    ],
)
def test_a_repeat_that_cannot_apply_is_refused(tmp_path, keys, message):
    with pytest.raises(wdsprep.RecipeError, match=message):
        write(tmp_path, ["text"], source=keys)
