import runpy
import sys

import pytest
import yaml

from tests.workflows.support import CONFIGS, Written, gpt2, padded, parquet, save_rows
from wdsprep import WdsprepError

split = runpy.run_path(CONFIGS / "stories.py")["split"]


def story(name):
    return [
        f"Mr. {name} paid $3.50 for tea.",
        "It was cold!",
        "Was that fair?",
        "Dr. Lee thought not.",
        f"{name} left.",
    ]


def numbered(prefix, sentences):
    return {f"{prefix}{number}": sentence for number, sentence in enumerate(sentences, 1)}


def quiz(sentences, answer):
    endings = [sentences[4], "The moon fell."][:: 1 if int(answer) == 1 else -1]
    asked = numbered("InputSentence", sentences[:4]) | numbered("RandomFifthSentenceQuiz", endings)
    return asked | {"AnswerRightEnding": answer}


def halves(sentences):
    return {"prompt": " ".join(sentences[:2]), "target": " ".join(sentences[2:5])}


def in_slots(sentences):
    prompt = padded(gpt2(), halves(sentences)["prompt"], 40)
    target = padded(gpt2(), halves(sentences)["target"], 56, add_special_tokens=False)
    return prompt[0] + target[0], prompt[1] + target[1], sum(prompt[1]), sum(target[1])


def slots_of(written, split):
    return written.values("input_ids", "attention_mask", "prompt_token_len", "target_token_len", split=split)


STORY = story("Kay")


@pytest.mark.parametrize(
    "row",
    [
        numbered("Sentence", STORY) | {"story": " ".join(story("Other"))},
        quiz(STORY, 1),
        quiz(STORY, "2"),
        quiz(STORY, 2.0),
        quiz(STORY, 1) | {"AnswerRightEnding": None},
        {"Prompt": STORY[0], "Continuation": " ".join(STORY[1:]), "text": " ".join(story("Other"))},
        {"Full_Text": "\n".join([*STORY, "A sixth is left out."])},
        numbered("sentence", [*STORY[:4], " "]) | {"story": "Too short.", "text": " ".join(STORY)},
    ],
)
def test_the_preferred_layout_with_enough_sentences_gives_the_story_with_its_right_ending(row):
    assert split(row, prompt=2, target=3) == halves(STORY)


@pytest.mark.parametrize("empty", ["", "  ", None, float("nan")])
def test_an_empty_cell_is_no_sentence(empty):
    assert split(numbered("sentence", [*STORY[:4], empty]), prompt=2, target=3) == "short_story"


def test_mr_does_not_end_a_sentence():
    assert split({"text": " ".join(STORY[:4])}, prompt=2, target=3) == "short_story"
    assert split({"text": " ".join(STORY)}, prompt=1, target=1) == {"prompt": STORY[0], "target": STORY[1]}


def test_a_symbol_that_the_segmenter_uses_itself_loses_no_text():
    text = "The sign read ♨ in red. Tom went in. He bathed."
    assert " ".join(split({"text": text}, prompt=1, target=1).values()) in (text, text.removesuffix(" He bathed."))


def test_without_pysbd_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pysbd", None)
    with pytest.raises(ModuleNotFoundError, match="pip install pysbd"):
        runpy.run_path(CONFIGS / "stories.py")


def test_a_row_in_no_known_layout_has_its_own_reason():
    assert split({"title": "Tea"}, prompt=2, target=3) == "no_story"


@pytest.fixture(scope="module")
def stories(tmp_path_factory):
    """Stories in every layout and format; the CSV starts with a byte-order mark."""
    folder, told = tmp_path_factory.mktemp("stories"), [story(f"Kay{number}") for number in range(100)]
    told[0][0], told[1][4] = "On " + "and on " * 40 + "it went.", "On " + "and on " * 40 + "it ended."
    short = numbered("sentence", [*STORY[:4], ""])
    save_rows(folder / "a.csv", [short, *(numbered("sentence", each) for each in told[:30])], "utf-8-sig")
    save_rows(folder / "b.tsv", [quiz(each, 1 + number % 2) for number, each in enumerate(told[30:60])])
    save_rows(folder / "c.jsonl", [{"prompt": each[0], "continuation": " ".join(each[1:])} for each in told[60:80]])
    (folder / "d.txt").write_text("".join(" ".join(each) + "\n" for each in told[80:]))
    return {"sources.stories.files": str(folder)}, told


@pytest.fixture(scope="module")
def whole(tmp_path_factory, stories):
    return Written("rocstories.yaml", tmp_path_factory.mktemp("out"), stories[0])


def test_every_story_fills_its_slots_in_exactly_one_split(whole, stories):
    expected = list(map(in_slots, stories[1]))
    train, validation = slots_of(whole, "train"), slots_of(whole, "validation")
    assert sorted(train + validation) == sorted(expected)
    assert 3 <= len(validation) <= 20
    assert whole.dropped == {"short_story": 1}
    assert validation == [row for row in expected if row in validation]
    assert train != [row for row in expected if row in train]


def test_capping_the_training_size_leaves_validation_as_it_was(whole, stories, tmp_path):
    capped = Written("rocstories.yaml", tmp_path, stories[0] | {"limit.train": 7})
    assert slots_of(capped, "validation") == slots_of(whole, "validation")
    training = [row for row in map(in_slots, stories[1]) if row in slots_of(whole, "train")]
    assert sorted(slots_of(capped, "train")) == sorted(training[:7])


def test_validation_never_falls_back_to_training_rows(tmp_path):
    file = save_rows(tmp_path / "one.jsonl", [numbered("sentence", STORY)])
    changes = {"sources.stories.files": file, "holdout": 1e-9}
    with pytest.raises(WdsprepError, match=r"the split validation has no rows.*allow: \[empty_split\]"):
        Written("rocstories.yaml", tmp_path / "out", changes)
    written = Written("rocstories.yaml", tmp_path / "out", changes | {"allow": ["empty_split"]})
    assert (slots_of(written, "train"), written.rows("validation")) == ([in_slots(STORY)], [])


def test_in_the_adjacent_layout_only_the_target_has_loss(tmp_path):
    from train_io import Loader

    changes = {"sequence.prompt_length": None, "sources.stories.target": " {target}", "holdout": 0}
    changes["sources.stories.files"] = save_rows(tmp_path / "one.jsonl", [numbered("sentence", STORY)])
    written = Written("rocstories.yaml", tmp_path / "out", changes)
    assert written.tokens() == [padded(gpt2(), " ".join(STORY), 96)]
    (batch,) = Loader(str(written.folder), batch_size=1, fields=["labels"])
    assert gpt2().decode(batch["labels"][batch["labels"] != -100]) == " " + " ".join(STORY[2:])


@pytest.fixture(scope="module")
def local_gpt2(tmp_path_factory):
    """The stand-in for the Hub has no models."""
    gpt2().save_pretrained(folder := tmp_path_factory.mktemp("gpt2"))
    return str(folder)


def test_wikitext_is_filtered_then_capped_keeps_its_own_validation_and_works_offline(
    tmp_path, local_gpt2, hub, monkeypatch
):
    def lines(name):
        return [text for n in range(20) for text in ("", f"  {n:010} \n", f" {n:011} ", f" {name} {n} " * 9 * n + "\n")]

    def slowly(name):
        return [padded(gpt2(), text, 128) for text in lines(name) if len(text.strip()) > 10]

    config, splits = "wikitext-103-raw-v1", ("train", "validation", "test")
    files = {f"{config}/{name}-0.parquet": parquet([{"text": text} for text in lines(name)]) for name in splits}
    card = {"config_name": config, "data_files": [{"split": name, "path": f"{config}/{name}-*"} for name in splits]}
    hub.publish("Salesforce/wikitext", files | {"README.md": f"---\n{yaml.safe_dump({'configs': [card]})}---\n"})

    for folder in ("online", "offline"):
        hub.requests.clear()
        written = Written("wikitext.yaml", tmp_path / folder, {"tokenizer": local_gpt2, "limit.train": 15})
        assert sorted(written.tokens()) == sorted(slowly("train")[:15])
        assert written.tokens("validation") == slowly("validation")
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert not hub.requests
