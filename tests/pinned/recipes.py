"""Recipes whose shards change only on purpose, and what is recorded of each. To record them anew:

python -m tests.pinned.recipes > tests/pinned/checksums.json
"""

import contextlib
import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

import wdsprep
from tests.wdsprep.support import BERT, GPT2, SMOL, XLMR, jsonl, shrink

WORDS = ["naïve", "東京", "under,", "and.", "thousand\n", "it's", "12", "Seven", "the", "a", "river", "stone", "over"]
MAP = "def no_sevens(row):\n    return 'seven' if row['text'].endswith('Seven') else row\n"


def text(number, longest=30):
    """Drawn by a hash, which no version of Python changes."""
    draws = hashlib.shake_128(str(number).encode()).digest(longest + 1)
    return f"{number} " + " ".join(WORDS[draw % len(WORDS)] for draw in draws[1 : 2 + draws[0] % longest])


def chat(number):
    roles = ["user", "assistant"] * (1 + number % 2)
    return {"messages": [{"role": role, "content": text(4 * number + at, 12)} for at, role in enumerate(roles)]}


def save_inputs(folder):
    texts = [text(number % 520) for number in range(600)]
    jsonl(folder / "texts.jsonl", [*texts[:300], " ", *texts[300:], "zebra"])
    jsonl(folder / "others.jsonl", [text(number, 90) for number in range(480, 620)] + texts[:20])
    jsonl(folder / "pairs.jsonl", [{"q": text(n, 25), "a": text(-n, 12), "text": text(n)} for n in range(300)])
    jsonl(folder / "chats.jsonl", map(chat, range(120)))
    (folder / "broken.jsonl").write_text((folder / "texts.jsonl").read_text().replace('{"text": "17', "{oops"))
    (folder / "map.py").write_text(MAP)
    (folder / "books").mkdir()
    for name, first in {"a": 0, "b": 400, "copy": 0}.items():
        (folder / f"books/{name}.txt").write_text("\n".join(text(first + line) for line in range(400)))
    (folder / "books/short.txt").write_text(text(1))
    values = [{"line": text(n % 90), "grid": [[n % 90, 0.5]] * (n % 3), "kind": WORDS[n % 5]} for n in range(99)]
    jsonl(folder / "values.jsonl", values)
    np.save(folder / "ids.npy", np.arange(60_000, 70_007))


def save_large_input(folder):
    texts = [text(number, 200) for number in range(5000)]
    jsonl(folder / "large.jsonl", (f"{number} {texts[number % 5000]}" for number in range(70_000)))


def recipe(mode, length, sources, sequence=None, output=None, **more):
    return {
        "tokenizer": GPT2,
        "sources": sources,
        "sequence": {"mode": mode, "length": length, **(sequence or {})},
        "output": {"shard_size": 200_000, **(output or {})},
        "allow": ["nothing_to_learn", "truncation", "vocabulary"],  # Short rows meet every reason for a drop.
        **more,
    }


TEXTS, OTHERS = {"texts": {"files": "texts.jsonl"}}, {"others": {"files": "others.jsonl"}}
HELD = {"held": {"files": "others.jsonl", "into": "test"}}
PAIRS = {"pairs": {"files": "pairs.jsonl", "prompt": "Q: {q}\nA:", "target": " {a}"}}
CHATS = {"chats": {"files": "chats.jsonl", "messages": "messages"}}
BOOKS = {"books": {"files": "books", "document": "file"}}
DIRTY = {"dirty": {"files": "broken.jsonl", "on_error": "skip", "map": "map.py:no_sevens"}}
DROP = {"overflow": "drop"}
KINDS = {"txt": "{line}", "grid": {"array": "{grid}"}, "cls": {"number": "{kind}", "classes": "auto"}}

RECIPES = {
    "pad": recipe("pad", 32, TEXTS | OTHERS),
    "pad-unshuffled-bert": recipe("pad", 24, TEXTS, tokenizer=BERT, shuffle=False, sequence={"eos": True}),
    "pad-grouped-kept": recipe("pad", 32, PAIRS, keep={"question": "{q}"}, output={"group": 7}, seed=3),
    "pad-slots": recipe("pad", 48, PAIRS, sequence={"prompt_length": 30, "eos": True}, tokenizer=XLMR),
    "pad-slots-drop": recipe("pad", 48, PAIRS, sequence={"prompt_length": 30, **DROP}, filter={"vocab_size": 40_000}),
    "pad-filters": recipe("pad", 40, DIRTY, sequence=DROP, filter={"min_chars": 20, "vocab_size": 38_000}),
    "pad-long": recipe("pad", 64, BOOKS, dedup=True),
    "ragged": recipe("ragged", 20, TEXTS | PAIRS, keep={"line": "{text}"}, holdout=0.2, shuffle=["train"]),
    "ragged-chats": recipe("ragged", 60, CHATS, tokenizer=SMOL, dedup=True),
    "ragged-dedup-limit": recipe("ragged", 64, TEXTS | HELD, dedup=True, limit={"train": 450}),
    "pack": recipe("pack", 32, TEXTS | OTHERS | PAIRS, seed=1),
    "pack-targets-grouped": recipe("pack", 16, TEXTS, sequence={"targets": True}, output={"group": 5}),
    "pack-dedup-holdout": recipe("pack", 32, TEXTS | HELD | BOOKS, dedup=True, holdout=0.1),
    "pack-limit": recipe("pack", 32, TEXTS | BOOKS, dedup=True, limit={"train": 700}),
    "pack-token-file": recipe("pack", 10, {"ids": {"tokens": "ids.npy"}}, tokenizer=None),
    "fit": recipe("fit", 64, TEXTS | OTHERS | PAIRS | BOOKS, dedup=True),
    "fit-unshuffled-drop": recipe("fit", 64, OTHERS | BOOKS | TEXTS, sequence=DROP, shuffle=False),
    "fit-limit": recipe("fit", 64, OTHERS | TEXTS, limit={"train": 150}),
    "fit-chats": recipe("fit", 96, CHATS | TEXTS, tokenizer=SMOL),
    "no-tokens": {"sources": {"values": {"files": "values.jsonl"}}, "keep": KINDS, "dedup": True, "holdout": 0.2},
}
# These run with the real sizes of units and buckets. The others run with tiny ones, to reach a merge level.
FULL_SIZE = {"large-fit": recipe("fit", 512, {"large": {"files": "large.jsonl"}}, output={"shard_size": "16MB"})}


def record(name, folder):
    """Each shard's SHA-256, and what became of the rows."""
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        if name in FULL_SIZE:
            save_large_input(folder)
        else:
            shrink(patch.setattr)
        manifest = wdsprep.write((RECIPES | FULL_SIZE)[name], name, workers=2)
    return {
        "shards": {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in (folder / name).glob("*.tar")},
        "dropped": {source: counts.dropped for source, counts in manifest.sources.items()},
        "dropped_tokens": manifest.dropped_tokens,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        save_inputs(Path(temporary))
        records = {name: record(name, Path(temporary)) for name in RECIPES | FULL_SIZE}
    print(json.dumps(records, indent=1, sort_keys=True))
