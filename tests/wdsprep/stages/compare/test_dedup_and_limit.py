import random

import pytest

import wdsprep
from tests.wdsprep.support import (
    EOS,
    GPT2,
    XLMR,
    column,
    documents_in,
    files_of,
    flat,
    ids_of,
    jsonl,
    recipe_for,
    sentences,
    write,
)  # fmt: skip


@pytest.mark.parametrize(("name", "shuffle"), [(GPT2, False), (GPT2, True), (XLMR, True)])
def test_dedup_equals_a_python_set_in_which_held_out_copies_win(tmp_path, small_units, name, shuffle):
    pool, rng = sentences(700, longest=6), random.Random(0)
    texts = {source: rng.choices(pool, k=count) for source, count in {"a": 600, "b": 100, "c": 600, "d": 100}.items()}
    splits = {"a": "train", "b": "validation", "c": "train", "d": "test"}
    sources = {s: {"files": jsonl(tmp_path / f"{s}.jsonl", texts[s]), "into": splits[s]} for s in texts}
    manifest = write(tmp_path, texts["a"], sources=sources, dedup=True, shuffle=shuffle, tokenizer=name)

    seen, expected, arrange = set(), {}, sorted if shuffle else list
    for source in "bdac":
        kept = [text for text in dict.fromkeys(texts[source]) if text not in seen]
        seen.update(kept)
        expected.setdefault(splits[source], []).extend(kept)
        assert manifest.sources[source].dropped["duplicate"] == len(texts[source]) - len(kept)
    for split, kept in expected.items():
        assert arrange(column(tmp_path / "out", split=split)) == arrange(ids_of(kept, name))


def test_limit_keeps_the_first_survivors_before_the_shuffle_with_any_workers(tmp_path, small_units):
    texts = sentences(900, longest=10)
    recipe = recipe_for(tmp_path, texts, shuffle=True, filter={"min_chars": 30})
    for workers in (1, 3):
        wdsprep.write(recipe, tmp_path / str(workers), workers=workers, limit=200)
    expected = ids_of([text for text in texts if len(text.strip()) >= 30][:200])
    assert column(tmp_path / "1") != expected
    assert sorted(column(tmp_path / "1")) == sorted(expected)
    assert files_of(tmp_path / "1") == files_of(tmp_path / "3")


def test_reading_stops_once_the_limit_is_met(tmp_path, small_units):
    recipe = recipe_for(tmp_path, sentences(3000, longest=3))
    recipe["sources"]["b"] = {"files": jsonl(tmp_path / "b.jsonl", sentences(10, 1))}
    with open(tmp_path / "a.jsonl", "a") as file:
        file.write("not JSON\n")
    manifest = wdsprep.write(recipe, tmp_path / "out", limit=10)
    assert manifest.splits["train"].samples == 10
    assert (manifest.sources["a"].read < 300, manifest.sources["b"].read) == (True, 0)


def test_a_limit_counts_rows_after_dedup(tmp_path, small_units):
    unique = sentences(120, longest=4)
    texts = flat(unique[:count] for count in range(1, 121, 3))
    recipe = recipe_for(tmp_path, texts, dedup=True, limit={"train": 80})
    recipe["sources"]["held"] = {"files": jsonl(tmp_path / "held.jsonl", unique[5:15]), "into": "validation"}
    wdsprep.write(recipe, tmp_path / "out")
    assert column(tmp_path / "out") == ids_of((unique[:5] + unique[15:])[:80])


def test_a_limit_on_train_leaves_the_held_out_share_as_it_is(tmp_path, small_units):
    texts = sentences(500, longest=4)
    write(tmp_path, texts, holdout=0.1)
    train, validation = (column(tmp_path / "out", split=split) for split in ("train", "validation"))
    for limit in ({"train": 20}, {"train": 20, "validation": 7}):
        write(tmp_path, texts, holdout=0.1, limit=limit)
        assert column(tmp_path / "out") == train[:20]
        assert column(tmp_path / "out", split="validation") == validation[: limit.get("validation")]


@pytest.mark.parametrize("targets", [False, True])
def test_a_limit_on_packed_rows_is_exact(tmp_path, small_units, targets):
    texts = sentences(300)
    write(tmp_path, texts, "pack", 4, sequence={"targets": targets}, limit={"train": 401})
    stream = flat([*ids, EOS] for ids in ids_of(texts))
    assert column(tmp_path / "out") == [stream[at : at + 4 + targets] for at in range(0, 4 * 401, 4)]


@pytest.mark.parametrize(("limit", "longest"), [(1, 25), (7, 90), (40, 25), (65, 90)])
def test_a_limit_on_fitted_rows_keeps_the_start_of_the_source(tmp_path, small_units, limit, longest):
    texts = sentences(150, longest=longest)
    manifest = write(tmp_path, texts, "fit", 64, limit={"train": limit}, shuffle=True)
    documents = [[*ids, EOS] for ids in ids_of(texts)]
    stretches = [tuple(ids[at : at + 64]) for ids in documents for at in range(0, len(ids), 64)]
    found = documents_in(tmp_path / "out")
    assert len(column(tmp_path / "out")) == limit
    assert sorted(found) == sorted(stretches[: len(found)])
    started = documents[: manifest.sources["a"].documents]
    assert len(flat(found)) + manifest.dropped_tokens.get("limit", 0) == len(flat(started))


def test_a_train_split_that_loses_every_row_is_an_error(tmp_path):
    recipe = recipe_for(tmp_path, sentences(5), dedup=True)
    recipe["sources"]["held"] = recipe["sources"]["a"] | {"into": "validation"}
    with pytest.raises(wdsprep.WdsprepError, match=r"no rows were kept for train.*5 dropped as duplicate"):
        wdsprep.write(recipe, tmp_path / "out")
