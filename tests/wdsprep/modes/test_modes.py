from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wdsprep
from tests.wdsprep.support import (
    BERT,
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
    samples_of,
    sentences,
    write,
)  # fmt: skip
from wdsprep.modes.fit import best_fit


@pytest.mark.parametrize("targets", [False, True])
@pytest.mark.slow
def test_pack_is_one_stream_across_units_and_shards(tmp_path, small_units, targets):
    texts = sentences(500)
    manifest = write(tmp_path, texts, "pack", 50, sequence={"targets": targets}, output={"shard_size": "40KB"})
    stream = flat([*ids, EOS] for ids in ids_of(texts))
    rows = (len(stream) - targets) // 50
    assert column(tmp_path / "out") == [stream[50 * row : 50 * row + 50 + targets] for row in range(rows)]
    starts = [np.unpackbits(sample["document_starts"])[:50].tolist() for sample in samples_of(tmp_path / "out")]
    assert flat(starts) == [at == 0 or stream[at - 1] == EOS for at in range(50 * rows)]
    assert manifest.splits["train"].tokens + manifest.dropped_tokens["tail"] == len(stream)
    assert len(manifest.shardlist) > 5


@pytest.mark.parametrize(("name", "eos"), [(XLMR, None), (BERT, None), ("openai-community/gpt2", False)])
def test_pack_does_not_double_an_ending_and_eos_can_be_turned_off(tmp_path, name, eos):
    texts = sentences(5)
    write(tmp_path, texts, "pack", 1, sequence={"eos": eos}, tokenizer=name)
    assert flat(column(tmp_path / "out")) == flat(ids_of(texts, name))


def test_truncation_keeps_eos_and_is_counted(tmp_path):
    texts = sentences(40)
    manifest = write(tmp_path, texts, "ragged", 16, sequence={"eos": True, "overflow": "truncate"})
    assert column(tmp_path / "out") == [[*ids[:15], EOS] for ids in ids_of(texts)]
    lost = [len(ids) - 15 for ids in ids_of(texts) if len(ids) > 15]
    counts = manifest.sources["a"]
    assert (counts.truncated_documents, counts.truncated_tokens) == (len(lost), sum(lost))
    assert sum(amount for top, amount in counts.lengths.items() if top > 16) == len(lost)


@pytest.mark.parametrize("overflow", ["truncate", "drop"])
@pytest.mark.parametrize("mode", ["pad", "ragged", "fit"])
def test_tokens_in_equal_tokens_out_and_reported_losses(tmp_path, mode, overflow):
    sizes = [15, 16, 17, 160]
    manifest = write(tmp_path, [" a" * n for n in sizes], mode, 16, sequence={"overflow": overflow, "eos": False})
    stored = sum(row.count(ids_of(" a")[0]) for row in column(tmp_path / "out"))
    counts = manifest.sources["a"]
    assert stored == manifest.splits["train"].tokens
    if overflow == "drop":
        assert (stored, counts.dropped) == (15 + 16, {"overflow": 2})
    else:
        assert stored + counts.truncated_tokens == sum(sizes)
        assert (counts.truncated_tokens == 0) == (mode == "fit")


@pytest.mark.parametrize("shuffle", [False, True])
def test_fit_keeps_documents_whole_and_splits_only_long_ones(tmp_path, small_units, shuffle):
    texts = sentences(400, longest=60)
    manifest = write(tmp_path, texts, "fit", 64, shuffle=shuffle, output={"shard_size": "100KB"})
    documents = [[*ids, EOS] for ids in ids_of(texts)]
    expected = Counter(tuple(ids[at : at + 64]) for ids in documents for at in range(0, len(ids), 64))
    assert Counter(documents_in(tmp_path / "out")) == expected
    masks = flat(column(tmp_path / "out", "attention_mask"))
    assert manifest.splits["train"].padding == masks.count(0) < 0.1 * len(masks)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=60))
def test_packing_fills_bins_as_plain_best_fit_decreasing_does(sizes):
    loads = []
    for size in sorted(sizes, reverse=True):
        fullest = max((at for at, load in enumerate(loads) if load + size <= 20), key=loads.__getitem__, default=None)
        if fullest is None:
            loads.append(size)
        else:
            loads[fullest] += size
    assert sorted(np.bincount(best_fit(np.array(sizes), 20), sizes)) == sorted(loads)


def test_the_shuffle_is_global_seeded_and_independent_of_workers(tmp_path, small_units):
    texts = sentences(1500, longest=8)
    recipe = recipe_for(tmp_path, texts, shuffle=True, keep={"line": "{text}"}, output={"shard_size": "300KB"})
    for name, workers, seed in [("one", 1, 0), ("three", 3, 0), ("other", 2, 1)]:
        wdsprep.write(recipe, tmp_path / name, workers=workers, overrides={"seed": seed})
    assert files_of(tmp_path / "one") == files_of(tmp_path / "three")
    order, other = ([texts.index(text) for text in column(tmp_path / name, "line")] for name in ("one", "other"))
    assert sorted(order) == sorted(other) == list(range(1500))
    assert max(abs(np.corrcoef(order, against)[0, 1]) for against in (range(1500), other, np.roll(order, 1))) < 0.1
    assert column(tmp_path / "one") == ids_of([texts[at] for at in order])


@pytest.mark.parametrize(("mode", "group"), [("pad", 1), ("pad", 7), ("ragged", 1)])
@pytest.mark.parametrize("keep", [{}, {"line": "{text}"}])
def test_shards_are_near_their_size_and_keys_count_rows(tmp_path, mode, group, keep):
    manifest = write(
        tmp_path, sentences(200, longest=300), mode, 400, keep=keep, output={"shard_size": 90_000, "group": group}
    )
    sizes = [path.stat().st_size for path in sorted((tmp_path / "out").glob("*.tar"))]
    assert sizes == [shard.filesize for shard in manifest.shardlist]
    assert min(sizes[:-1]) > 45_000
    assert max(sizes) <= 90_000 * (1.15 if keep and group > 1 else 1)
    assert column(tmp_path / "out", "__key__") == [f"train_{row:012d}" for row in range(0, 200, group)]


def test_rows_know_their_source_and_split(tmp_path):
    texts = {name: sentences(30, seed) for seed, name in enumerate("abc")}
    sources = {name: {"files": jsonl(tmp_path / f"{name}.jsonl", rows)} for name, rows in texts.items()}
    sources["b"]["into"] = "test"
    write(tmp_path, texts["a"], sources=sources)
    assert column(tmp_path / "out") == ids_of(texts["a"] + texts["c"])
    assert column(tmp_path / "out", "source") == [0] * 30 + [2] * 30
    assert column(tmp_path / "out", split="test") == ids_of(texts["b"])


def test_holdout_depends_on_seed_and_content_alone(tmp_path):
    def held_out(texts, seed):
        write(tmp_path, texts, holdout=0.2, seed=seed, keep={"line": "{text}"})
        train, validation = (column(tmp_path / "out", "line", split) for split in ("train", "validation"))
        assert sorted(train + validation) == sorted(texts)
        assert not set(train) & set(validation)
        return set(validation)

    texts = sentences(1000, longest=3)
    first = held_out(texts, 0)
    assert 150 < len(first) < 250
    assert held_out(texts[::-1] + texts[:100], 0) == first
    assert len(held_out(texts, 1) & first) < 80


def test_each_filter_counts_its_own_drops(tmp_path):
    low = max(ids_of("the a the a"))
    texts = ["the a the a", "\u3000 the a \n", " ", "the a zebra the a", {"text": None}]
    tokenizer = {"name": GPT2, "pad_token": "!"}  # Padding must be below vocab_size too.
    manifest = write(tmp_path, texts, tokenizer=tokenizer, filter={"min_chars": 6, "vocab_size": low + 1})
    assert column(tmp_path / "out") == ids_of(texts[:1])
    assert manifest.sources["a"].dropped == {"blank": 2, "min_chars": 1, "vocab_size": 1}
    with pytest.raises(wdsprep.WdsprepError, match=r"no rows were kept of the 5 read.*2 dropped as vocab_size"):
        write(tmp_path, texts, tokenizer=tokenizer, filter={"min_chars": 6, "vocab_size": low})


PAIRS = [
    {"q": "Why?", "a": " Because."},
    {"q": "Say it: ", "a": "it"},
    {"q": "One\n\n", "a": "Two"},
    {"q": " a" * 30, "a": " b"},
]


def test_an_adjacent_target_alone_carries_loss(tmp_path):
    manifest = write(tmp_path, PAIRS, length=12, source={"prompt": "{q}", "target": "{a}"}, sequence={"eos": True})
    assert column(tmp_path / "out") == [[*ids_of(pair["q"] + pair["a"]), EOS] for pair in PAIRS[:3]]
    learnt = [s["input_ids"][s["loss_mask"] == 1].tolist() for s in samples_of(tmp_path / "out")]
    assert learnt == [[*ids_of(text), EOS] for text in (" Because.", " it", "Two")]
    assert manifest.sources["a"].dropped == {"nothing_to_learn": 1}


@pytest.mark.parametrize("name", [BERT, XLMR, "FacebookAI/roberta-base"])
def test_the_target_is_found_with_other_kinds_of_tokenizer(tmp_path, name):
    pairs = [{"q": "Say 東京: ", "a": "it"}, {"q": "We are play", "a": "ing now"}]
    write(tmp_path, pairs, source={"prompt": "{q}", "target": "{a}"}, tokenizer=name)
    learnt = [s["input_ids"][s["loss_mask"] == 1].tolist() for s in samples_of(tmp_path / "out")]
    assert learnt == [ids_of(text, name)[1:] for text in (" it", " playing now")]


def test_fit_never_parts_a_target_from_its_prompt_nor_teaches_a_false_ending(tmp_path):
    pairs = [{"q": " a" * 9, "a": " b"}, {"q": " a" * 3, "a": " b" * 9}]
    manifest = write(tmp_path, pairs, "fit", 6, {"prompt": "{q}", "target": "{a}"}, {"overflow": "truncate"})
    assert column(tmp_path / "out") == [[*ids_of(" a a a b b"), EOS]]
    assert column(tmp_path / "out", "loss_mask") == [[0, 0, 0, 1, 1, 0]]
    assert manifest.sources["a"].dropped == {"nothing_to_learn": 1}


def test_packed_pairs_keep_their_loss_mask(tmp_path):
    write(tmp_path, PAIRS[:1] * 4, "pack", 4, source={"prompt": "{q}", "target": "{a}"})
    assert flat(column(tmp_path / "out", "loss_mask")) == [0, 0, 1, 1, 1] * 4


def test_fixed_slots_hold_prompt_and_target_apart(tmp_path):
    sequence = {"prompt_length": 6, "overflow": "truncate"}
    write(tmp_path, PAIRS, "pad", 9, {"prompt": "{q}", "target": "{a}"}, sequence, tokenizer=BERT)
    for sample, pair in zip(samples_of(tmp_path / "out"), PAIRS, strict=True):
        prompt = ids_of(pair["q"], BERT, truncation=True, padding="max_length", max_length=6)
        target = [*ids_of(pair["a"], BERT)[1:], 0, 0][:3]  # With [SEP], and without [CLS].
        assert sample["input_ids"].tolist() == prompt + target
        assert sample["attention_mask"].tolist() == [id_ != 0 for id_ in prompt + target]
        assert [sample["prompt_token_len"], sample["target_token_len"]] == [
            np.count_nonzero(prompt),
            np.count_nonzero(target),
        ]
