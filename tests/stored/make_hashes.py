"""Store a tiny dataset that keeps its hashes for dedup.against: python -m tests.stored.make_hashes

It stores the one with labels, under the version of the hashes that the code at hand writes.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import wdsprep
from tests.stored.make import WORDS, save_tokenizer

FOLDER = Path(__file__).parent.absolute() / "v1/with-hashes"


def spelled(number):
    return " ".join(WORDS[1 + int(digit)] for digit in str(number))


TEXTS = [spelled(base**150) for base in (3, 7, 11)]


def write(texts, output, **dedup):
    """In the working folder."""
    save_tokenizer()
    Path("texts.txt").write_text("".join(f"{text}\n" for text in texts))
    recipe = {"tokenizer": "tokenizer", "sources": {"a": {"files": "texts.txt"}}, "dedup": {"near": 0.8, **dedup}}
    return wdsprep.write(recipe | {"sequence": {"mode": "pad", "length": 4, "overflow": "truncate"}}, output)


def labelled_folder(hashes_version):
    return FOLDER.parents[1] / f"v2/labelled-hashes-{hashes_version}"


def write_labelled(rows, output, **dedup):
    """Each row is a text and its class."""
    save_tokenizer()
    Path("rows.jsonl").write_text("".join(json.dumps({"text": text, "class": name}) + "\n" for text, name in rows))
    recipe = {
        "tokenizer": "tokenizer",
        "sources": {"a": {"files": "rows.jsonl", "text": "one two {text}"}},
        "keep": {"labels": {"number": "{class}", "classes": ["even", "odd"]}},
        "dedup": dedup,
        "sequence": {"mode": "pad", "length": 4, "overflow": "truncate"},
    }
    return wdsprep.write(recipe, output)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        hashes = write_labelled([(text, "odd") for text in TEXTS], "out", near=0.8).hashes
        shutil.copytree("out", labelled_folder(getattr(hashes, "version", 1)))
