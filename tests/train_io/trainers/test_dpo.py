"""DPOTrainer with LoaderMixin, against the stock DPOTrainer on the raw pairs."""

import ast
import json
import math

import datasets
import pytest
import torch
import trl
from transformers import AutoTokenizer

import wdsprep
from tests.support.images import photo
from tests.support.shards import write_counting
from tests.train_io.chats import chat, write_chats
from tests.train_io.helpers import torchrun
from tests.train_io.jobs.dpo import RESUMED_STEPS, Trainer, new_trainer, weights_of
from tests.wdsprep.support import GPT2, SMOL
from train_io import Loader


def said(*contents, first="user"):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": each} for role, each in zip(roles[first != "user" :], contents, strict=False)]


CHATS = [
    {"prompt": said(*prompt), "chosen": said(chosen, first="assistant"), "rejected": said(rejected, first="assistant")}
    for *prompt, chosen, rejected in [
        ("Hello", "Good day to you.", "Go."),
        ("Name a bird", "An owl.", "An otter, or perhaps a badger."),
        ("Count", "One.", "Go on", "Two.", "No."),
    ]
]
WHOLE_CHATS = [{side: pair["prompt"] + pair[side] for side in ("chosen", "rejected")} for pair in CHATS]
TEXTS = [
    {"prompt": "The sky is", "chosen": " blue.", "rejected": " a very large fish."},
    {"prompt": "A token spans the jo", "chosen": "in on one side", "rejected": " only"},
]
WHOLE_TEXTS = [{side: pair["prompt"] + pair[side] for side in ("chosen", "rejected")} for pair in TEXTS]
LAYOUTS = {
    "chats": (SMOL, CHATS, lambda side: {"messages": ["prompt", side]}),
    "whole chats": (SMOL, WHOLE_CHATS, lambda side: {"messages": side}),
    "texts": (GPT2, TEXTS, lambda side: {"prompt": "{prompt}", "target": f"{{{side}}}"}),
    "whole texts": (GPT2, WHOLE_TEXTS, lambda side: {"text": f"{{{side}}}"}),
}


def write_pairs(url, tokenizer, pairs, keys_of, mode="ragged", held_out=None, **kept):
    sources = {"train": {"rows": pairs, **keys_of("chosen")}}
    sources |= {"test": {"rows": held_out, "into": "test", **keys_of("chosen")}} if held_out else {}
    keep = {"rejected": {"tokens": keys_of("rejected").get("text", keys_of("rejected"))}, **kept}
    sequence = {"mode": mode, "length": 80} | ({"eos": True} if tokenizer.chat_template is None else {})
    wdsprep.write(
        {"tokenizer": tokenizer, "sources": sources, "keep": keep, "sequence": sequence, "shuffle": False}, url
    )
    return url


@pytest.mark.parametrize(
    ("layout", "mode", "side", "loss_type"),
    [
        ("chats", "ragged", "right", "sigmoid"),
        ("whole chats", "pad", "left", "ipo"),
        ("texts", "pad", "right", "ipo"),
        ("texts", "ragged", "left", "sigmoid"),
        ("whole texts", "ragged", "right", "ipo"),
    ],
)
def test_the_first_loss_and_gradient_equal_those_from_the_raw_pairs(tmp_path, layout, mode, side, loss_type):
    name, pairs, keys_of = LAYOUTS[layout]
    tokenizer, raw = AutoTokenizer.from_pretrained(name, padding_side=side), datasets.Dataset.from_list(pairs)
    loader = Loader(write_pairs(tmp_path / "data", tokenizer, pairs, keys_of, mode), len(pairs))
    settings = {
        "max_steps": 1,
        "per_device_train_batch_size": len(pairs),
        "loss_type": loss_type,
        "save_strategy": "no",
    }
    stock = new_trainer(trl.DPOTrainer, tmp_path, tokenizer, raw, **settings)
    ours = new_trainer(Trainer, tmp_path, tokenizer, loader, **settings)
    before, expected_loss = weights_of(stock), stock.train().training_loss
    assert ours.train().training_loss == pytest.approx(expected_loss, rel=1e-5) != math.log(2)
    gradient, expected_gradient = ((before - weights_of(trainer)) / 0.1 for trainer in (ours, stock))
    assert (gradient - expected_gradient).norm() < 1e-4 * expected_gradient.norm()
    assert ours.evaluate(loader)["eval_loss"] == pytest.approx(stock.evaluate(raw)["eval_loss"], rel=1e-4)


def test_rows_that_are_no_pairs_and_precomputing_are_refused(tmp_path):
    loader, tokenizer = Loader(write_counting(tmp_path / "data", [4]), 2), AutoTokenizer.from_pretrained(GPT2)
    with pytest.raises(ValueError, match=r"DPOTrainer needs the field .*keep the other as `rejected`"):
        new_trainer(Trainer, tmp_path, tokenizer, loader).train()
    with pytest.raises(ValueError, match="precompute_ref_log_probs=True cannot act on a Loader"):
        new_trainer(Trainer, tmp_path, tokenizer, loader, precompute_ref_log_probs=True)


def test_a_side_without_the_prompt_and_an_input_that_would_be_lost_are_refused(tmp_path):
    tokenizer, keys_of = AutoTokenizer.from_pretrained(GPT2), LAYOUTS["texts"][2]
    url = write_pairs(tmp_path / "a", tokenizer, TEXTS, keys_of, rejected={"tokens": "{rejected}"})
    with pytest.raises(ValueError, match="rejected side has no prompt"):
        new_trainer(Trainer, tmp_path, tokenizer, Loader(url, 2)).train()
    pairs = [pair | {"score": 1, "photo": photo(0)} for pair in TEXTS]
    kept = {"note": "{prompt}", "score": {"number": "{score}"}, "photos": {"images": "{photo}"}}
    url = write_pairs(tmp_path / "b", tokenizer, pairs, keys_of, **kept)
    with pytest.raises(ValueError, match=r"also gives photos\. To train without it, give the Loader fields=") as error:
        new_trainer(Trainer, tmp_path, tokenizer, Loader(url, 2)).train()
    fields = ast.literal_eval(str(error.value).partition("fields=")[2].rstrip("."))
    loader = Loader(url, 2, fields=[*fields, "note", "score"])
    assert new_trainer(Trainer, tmp_path, tokenizer, loader, max_steps=1, save_strategy="no").train().global_step == 1


def numbered_pairs(numbers):
    return [{"prompt": chat(n)[:1], "chosen": chat(n, True)[1:], "rejected": chat(n + 50, True)[1:]} for n in numbers]


# On two ranks, the last steps are uneven in batches of 2, and have filler in batches of 1.
TRAINED, HELD_OUT = numbered_pairs(range(13)), numbered_pairs(range(20, 25))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dpo")
    tokenizer = AutoTokenizer.from_pretrained(write_chats(folder, 2).parent / "tokenizer")
    url = write_pairs(folder / "data", tokenizer, TRAINED, LAYOUTS["chats"][2], held_out=HELD_OUT)
    torchrun(2, "-m", "tests.train_io.jobs.dpo", url, folder)
    return url, tokenizer, [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 2])
def test_two_ranks_train_and_evaluate_as_one_process_does_on_each_steps_raw_pairs(job, tmp_path, batch_size):
    url, tokenizer, ranks = job
    steps, losses, model = Loader(url, 4 * batch_size, fields=["__index__"]), [], None
    for batch in [*steps, *steps]:
        raw = datasets.Dataset.from_list([TRAINED[number] for number in batch["__index__"]])
        stock = new_trainer(trl.DPOTrainer, tmp_path, tokenizer, raw, max_steps=1, save_strategy="no")
        stock.model.load_state_dict((model or stock.model).state_dict())
        losses.append(stock.train().training_loss)
        model = stock.model
    expected = stock.evaluate(datasets.Dataset.from_list(HELD_OUT))
    for runs in ranks:
        run = runs[f"{batch_size} 0"]
        assert [entry["loss"] for entry in run["logged"]] == pytest.approx(losses, rel=1e-3)
        assert all(math.isfinite(value) for entry in run["logged"] for value in entry.values())
        torch.testing.assert_close(torch.tensor(run["weights"]), weights_of(stock), rtol=0, atol=1e-5)
        assert run["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("step", RESUMED_STEPS)
def test_a_resumed_run_ends_with_the_same_weights(job, step):
    for runs in job[2]:
        assert runs[f"2 {step}"]["weights"] == pytest.approx(runs["2 0"]["weights"], abs=1e-6)
