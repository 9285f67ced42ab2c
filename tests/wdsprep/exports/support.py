"""Datasets of every layout, and their rows as the Loader gives them."""

import datasets
import torch

import wdsprep
from tests.wdsprep.support import BERT, GPT2, sentences
from train_io import Loader

TEXTS = sentences(60, longest=20)
ROWS = [{"text": text, "other": other, "n": n} for n, (text, other) in enumerate(zip(TEXTS, TEXTS[::-1], strict=True))]
PROMPTED = {"prompt": "{text}", "target": " {other}"}


def recipe(mode, length=128, source=None, sequence=None, rows=ROWS, **keys):
    sources = {"a": {"rows": rows, **(source or {})}}
    sequence = {"mode": mode, "length": length, **(sequence or {})}
    return {"tokenizer": GPT2, "sources": sources, "sequence": sequence, "shuffle": False, **keys}


def write(url, *arguments, **keys):
    wdsprep.write(recipe(*arguments, **keys), url, workers=1)
    return url


LAYOUTS = {
    "pad": recipe("pad", holdout=0.2),
    "pad in groups": recipe("pad", source=PROMPTED, output={"group": 7}, keep={"word": "{other}"}),
    "slots": recipe("pad", source=PROMPTED, sequence={"prompt_length": 64}),
    "ragged": recipe("ragged", source=PROMPTED, keep={"rejected": {"tokens": {**PROMPTED, "target": " no {n}"}}}),
    "kept labels": recipe("pad", keep={"labels": {"tokens": "{other}"}}),
    "pair": recipe("ragged", source={"pair": "{other}"}, tokenizer=BERT, keep={"labels": {"number": "{n}"}}),
    "pack": recipe("pack", 21, sequence={"targets": True}),
    "packed prompts": recipe("pack", 24, source=PROMPTED, sequence={"targets": True}),
    "fit": recipe("fit", 40, sources={"a": {"rows": ROWS[:30]}, "b": {"rows": ROWS[30:]}}),
    "fitted prompts": recipe("fit", 150, source=PROMPTED),
}


def loaded_rows(url, split="train", **settings):
    """Each as a dict of plain values."""
    batches = Loader(url, 1, split=split, shuffle=False, **settings)
    return [{name: _plain(each[0]) for name, each in batch.items() if name != "use_cache"} for batch in batches]


def _plain(value):
    return value.tolist() if torch.is_tensor(value) else value


def exported(url, output, **options):
    wdsprep.export(url, output, **options)
    return datasets.load_dataset(str(output))
