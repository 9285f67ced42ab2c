"""Kept sequences and pairs, against the tokenizer itself."""

import numpy as np
import pytest

import wdsprep
from tests.support.encoders import save_siglip
from tests.wdsprep.support import BERT, GPT2, SMOL, XLMR, auto, column, ids_of, jsonl, samples_of, sentences, write

T5 = "google-t5/t5-small"
FIRSTS, SECONDS = sentences(60, 1, longest=9), sentences(60, 2, longest=9)
ROWS = [{"text": first, "other": second} for first, second in zip(FIRSTS, SECONDS, strict=True)]


@pytest.mark.parametrize("mode", ["pad", "ragged"])
@pytest.mark.parametrize(("name", "length"), [(BERT, 16), (BERT, 17), (XLMR, 17), (T5, 17), (GPT2, 17), ("python", 31)])
def test_a_pair_is_joined_and_truncated_as_the_tokenizer_does(tmp_path, mode, name, length):
    name = save_siglip(tmp_path / "siglip") if name == "python" else name
    manifest = write(tmp_path, ROWS, mode, length, source={"pair": "{other}"}, tokenizer=name)
    options = {"truncation": True, "max_length": length, "split_special_tokens": True}
    expected = [auto(name)(first, second, **options) for first, second in zip(FIRSTS, SECONDS, strict=True)]
    for sample, wanted in zip(samples_of(tmp_path / "out"), expected, strict=True):
        real = sample.get("attention_mask", np.ones(len(sample["input_ids"]))) > 0
        assert sample["input_ids"][real].tolist() == wanted["input_ids"]
        assert ("token_type_ids" in sample) == ("token_type_ids" in wanted)
        if "token_type_ids" in wanted:
            assert sample["token_type_ids"][real].tolist() == wanted["token_type_ids"]
            assert not sample["token_type_ids"][~real].any()
    assert 0 < manifest.sources["a"].truncated_documents < len(ROWS)


def test_the_stop_on_blanks_says_that_an_optional_pair_must_not_be_empty(tmp_path):
    rows, keys = [ROWS[0], "a", "b"], {"source": {"pair": "{other?}"}, "tokenizer": BERT}
    with pytest.raises(wdsprep.WdsprepError, match=r"2 of 3 rows .* their pair or .* is empty, which no \? allows"):
        write(tmp_path, rows, **keys)
    assert write(tmp_path, rows, allow=["blank"], **keys).sources["a"].dropped == {"blank": 2}


def test_a_source_without_a_pair_has_types_of_zero_and_a_blank_pair_is_counted(tmp_path):
    sources = {
        "pairs": {"files": jsonl(tmp_path / "p.jsonl", [ROWS[0], {"text": "a", "other": " "}]), "pair": "{other}"},
        "singles": {"files": jsonl(tmp_path / "s.jsonl", ["one two"])},
    }
    manifest = write(tmp_path, [], tokenizer=BERT, sources=sources)
    expected = [auto(BERT)(FIRSTS[0], SECONDS[0])["token_type_ids"], [0] * 4]
    assert column(tmp_path / "out", "token_type_ids") == expected
    assert manifest.sources["pairs"].dropped == {"blank": 1}


@pytest.mark.parametrize("group", [1, 7])
def test_a_kept_sequence_is_truncated_and_padded_to_its_own_length(tmp_path, group):
    keep = {"labels": {"tokens": "{other}", "length": 12}}
    manifest = write(tmp_path, ROWS, "pad", 20, tokenizer=T5, keep=keep, output={"group": group})
    expected = auto(T5)(text_target=SECONDS, max_length=12, truncation=True, padding="max_length")
    for member, key in {"labels": "input_ids", "labels_attention_mask": "attention_mask"}.items():
        stored = np.vstack([sample[member] for sample in samples_of(tmp_path / "out")])
        assert stored.tolist() == expected[key]
    assert manifest.summaries["labels"].truncated_rows == sum(len(ids) > 12 for ids in ids_of(SECONDS, T5)) > 0
    assert sum(manifest.sources["a"].lengths.values()) == len(ROWS)


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


@pytest.mark.parametrize(
    "parts", [{"text": "{other}"}, {"prompt": "{text}\n", "target": "{other}"}, {"messages": ["asked", "answer"]}]
)
def test_a_kept_sequence_has_the_ids_and_the_mask_that_it_would_have_as_the_main_one(tmp_path, parts):
    texts = [*SECONDS[:-1], "spelt <|im_end|> out"]
    rows = [{**row, "other": text, "whole": chat("Hi", "Hello")} for row, text in zip(ROWS, texts, strict=True)]
    for row in rows:
        row["asked"], row["answer"] = ([message] for message in chat(row["text"], row["other"]))
    common = {"mode": "pad", "length": 70, "tokenizer": SMOL, "sequence": {"eos": True}}
    write(tmp_path, rows, source=parts, **common)
    as_main = samples_of(tmp_path / "out")
    write(tmp_path, rows, source={"messages": "whole"}, keep={"kept": {"tokens": parts.get("text", parts)}}, **common)
    for main, sample in zip(as_main, samples_of(tmp_path / "out"), strict=True):
        kept = {name.removeprefix("kept_"): value.tolist() for name, value in sample.items() if name.startswith("kept")}
        kept["input_ids"] = kept.pop("kept")
        assert kept == {name: value.tolist() for name, value in main.items() if name != "__key__"}


def test_preference_pairs_stay_aligned_under_holdout_dedup_limit_and_overflow(tmp_path, small_units):
    def triple(number):
        """Some repeat whole, some differ only in the rejected answer, and some are too long on either side."""
        question = number % 300
        good, bad = "yes " * (20 if question % 11 == 0 else 1), "no " * (20 if question % 13 == 0 else 1)
        return f"Q{question}:", f" {good}{question}", f" {bad}{question}{'!' * (number // 450)}"

    triples = [triple(number) for number in range(600)]
    rows = [dict(zip(("q", "good", "bad"), each, strict=True)) for each in triples]
    keep = {"rejected": {"tokens": {"prompt": "{q}", "target": "{bad}"}}}
    settings = {"source": {"prompt": "{q}", "target": "{good}"}, "sequence": {"overflow": "drop", "eos": False}}
    keys = {"keep": keep, "dedup": True, "holdout": 0.2, "limit": {"train": 270}, "shuffle": True}
    manifest = write(tmp_path, rows, "ragged", 16, **settings, **keys)

    def as_triple(sample):
        def part(name, mask_name, is_learnt):
            return auto(GPT2).decode(sample[name][sample[mask_name] == is_learnt])

        assert part("input_ids", "loss_mask", 0) == part("rejected", "rejected_loss_mask", 0)
        return (
            part("input_ids", "loss_mask", 0),
            part("input_ids", "loss_mask", 1),
            part("rejected", "rejected_loss_mask", 1),
        )

    train, held_out = ([as_triple(s) for s in samples_of(tmp_path / "out", split)] for split in ("train", "validation"))
    fitting = [
        (q, good, bad) for q, good, bad in dict.fromkeys(triples) if max(map(len, ids_of([q + good, q + bad]))) <= 16
    ]
    held_out_questions = {question for question, _, _ in held_out}
    assert sorted(held_out) == sorted(each for each in fitting if each[0] in held_out_questions)
    assert sorted(train) == sorted([each for each in fitting if each[0] not in held_out_questions][:270])
    assert {"overflow", "duplicate", "limit"} == manifest.sources["a"].dropped.keys()
    assert {example.reason for example in manifest.dropped_examples} == {"overflow"}


def test_dedup_compares_both_texts_of_a_pair_and_where_they_are_divided(tmp_path):
    pairs = [("a b", "c"), ("a", "b c"), ("a b", "d"), ("a b", "c"), ("a bc", "x"), ("a b", "cx")]
    rows = [{"text": first, "other": second} for first, second in pairs]
    manifest = write(tmp_path, rows, source={"pair": "{other}"}, tokenizer=BERT, dedup=True)
    assert column(tmp_path / "out") == [auto(BERT)(*pair)["input_ids"] for pair in dict.fromkeys(pairs)]
    assert manifest.sources["a"].dropped == {"duplicate": 1}


def test_a_kept_length_without_room_for_text_is_refused(tmp_path):
    with pytest.raises(wdsprep.RecipeError, match=r"keep\.x\.length is 2"):
        write(tmp_path, ROWS, tokenizer=BERT, keep={"x": {"tokens": "{other}", "length": 2}})
