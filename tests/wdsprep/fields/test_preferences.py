"""A preference pair keeps one prompt and two answers, and only those answers are learnt."""

import pytest

import wdsprep
from tests.wdsprep.support import GPT2, SMOL, auto, samples_of, write
from tests.wdsprep.tokenizing.chats.support import assistant, user
from wdsprep.commands.info import summary

HISTORY = [user("Hi."), assistant("Shared."), user("Tide?")]
LAYOUTS = {
    "whole chats": ({"good": [*HISTORY, assistant("Low.")], "bad": [*HISTORY, assistant("Blue.")]}, []),
    "answers as lists": ({"turns": HISTORY, "good": [assistant("Low.")], "bad": [assistant("Blue.")]}, ["turns"]),
    "single messages": (
        {"turns": HISTORY, "good": {"from": "gpt", "value": "Low."}, "bad": assistant("Blue.")},
        ["turns"],
    ),
}


def learnt(sample, name, tokenizer):
    mask = sample["loss_mask" if name == "input_ids" else f"{name}_loss_mask"]
    return auto(tokenizer).decode(sample[name][mask == 1])


@pytest.mark.parametrize(("row", "prompt"), LAYOUTS.values(), ids=LAYOUTS)
def test_only_the_judged_answers_are_learnt(tmp_path, row, prompt):
    keep = {"rejected": {"tokens": {"messages": [*prompt, "bad"]}}}
    write(tmp_path, [row], source={"messages": [*prompt, "good"]}, tokenizer=SMOL, keep=keep)
    (sample,) = samples_of(tmp_path / "out")
    assert [learnt(sample, name, SMOL) for name in ("input_ids", "rejected")] == ["Low.<|im_end|>", "Blue.<|im_end|>"]
    expected = auto(SMOL).apply_chat_template([*HISTORY, assistant("Blue.")])["input_ids"]
    assert sample["rejected"].tolist() == expected


@pytest.mark.parametrize(
    ("side", "left"), [("right", ["fits", "differs early", "as long"]), ("left", ["fits", "as long"])]
)
def test_a_pair_that_truncation_would_spoil_is_dropped_and_counted(tmp_path, side, left):
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(GPT2, truncation_side=side).save_pretrained(tmp_path / "tok")
    answers = {
        "fits": ("yes", "no"),
        "differs early": ("yes", "no a b c d e f"),
        "differs late": ("a b c d e yes", "a b c d e no no"),
        "as long": ("yes a b c d e", "no a b c d e"),
    }
    rows = [{"id": name, "good": good, "bad": bad} for name, (good, bad) in answers.items()]
    keep = {"rejected": {"tokens": {"prompt": "Is it so?", "target": " {bad}"}}, "id": "{id}"}
    source, keys = (
        {"prompt": "Is it so?", "target": " {good}"},
        {"tokenizer": str(tmp_path / "tok"), "allow": "cut_pair"},
    )
    manifest = write(tmp_path, rows, length=9, source=source, keep=keep, **keys)
    samples = samples_of(tmp_path / "out")
    assert [sample["id"] for sample in samples] == left
    assert manifest.sources["a"].dropped == {"cut_pair": 4 - len(left)}
    assert all(learnt(sample, "input_ids", GPT2) != learnt(sample, "rejected", GPT2) for sample in samples)


def test_two_plain_texts_that_are_cut_to_the_same_ids_are_dropped(tmp_path):
    rows = [{"text": f"{start} yes", "bad": f"{start} no"} for start in ("a b", "a b c d e")]
    manifest = write(tmp_path, rows, length=4, keep={"rejected": {"tokens": "{bad}"}})
    assert (manifest.sources["a"].documents, manifest.sources["a"].dropped) == (1, {"cut_pair": 1})


def test_info_counts_the_cut_rows_of_a_kept_sequence(tmp_path):
    write(
        tmp_path,
        [{"text": "a", "b": " b" * count} for count in (2, 9, 9)],
        keep={"labels": {"tokens": "{b}", "length": 8}},
    )
    facts = wdsprep.info(tmp_path / "out")
    assert facts["truncated"] == {"documents": 0, "tokens": 0, "sequences": {"labels": 2}}
    assert "truncated  2 rows of labels\n" in summary(facts)
