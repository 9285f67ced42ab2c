"""Inputs for the writer, and plain readers of its output that use none of our code."""

import functools
import io
import json
import random
import re
import tarfile

import fsspec
import numpy as np

import wdsprep
from tests.support.real_models import SIGLIP_2

GPT2 = "openai-community/gpt2"
BERT = "google-bert/bert-base-uncased"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
XLMR = "FacebookAI/xlm-roberta-base"
PYTHIA = "EleutherAI/pythia-70m"
GEMMA = SIGLIP_2  # It has Gemma's tokenizer.
EOS = 50256
WORDS = ["naïve", "東京", "under,", "and.", "thousand\n", "it's", "12", "Seven", "the", "a", "river", "stone", "over"]


def shrink(set_attribute):
    """Make a few hundred rows take many units, spills, merge levels and buckets, and tiny files go by reference."""
    from wdsprep.blobs import blob
    from wdsprep.execution import exchange
    from wdsprep.sources import limits
    from wdsprep.stages import units
    from wdsprep.storage import spill

    set_attribute(blob, "HELD_BYTES", 64)
    set_attribute(spill, "GRID_BITS", 2)
    set_attribute(limits, "READ_BYTES", 4000)
    set_attribute(units, "MIN_UNIT_BYTES", 4000)
    set_attribute(exchange, "SPILL_BYTES", 8000)
    set_attribute(exchange, "BUCKET_BYTES", 6000)
    set_attribute(exchange, "MAX_BUCKET_BYTES", 6000)


@functools.cache
def auto(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def ids_of(text, name=GPT2, **options):
    return auto(name)(text, **{"split_special_tokens": True, "verbose": False, **options})["input_ids"]


def sentences(count, seed=0, longest=30):
    """Distinct texts."""
    rng = random.Random(seed)
    return [f"{seed}:{n} " + " ".join(rng.choices(WORDS, k=rng.randint(1, longest))) for n in range(count)]


def pages(count, seed=0, words=120):
    """Texts of which no two have much in common."""
    rng = random.Random(seed)
    return [" ".join(rng.choices(vocabulary_words(), k=words)) for _ in range(count)]


@functools.cache
def vocabulary_words():
    """Each is one token of GPT-2's."""
    return sorted(token[1:] for token in auto(GPT2).get_vocab() if re.fullmatch("Ġ[a-z]{4,8}", token))


def sources_of(folder, **sources):
    """From each source's rows and its other keys."""
    return {name: {"files": jsonl(folder / f"{name}.jsonl", rows), **keys} for name, (rows, keys) in sources.items()}


def jsonl(path, rows):
    path.write_text("".join(json.dumps({"text": row} if isinstance(row, str) else row) + "\n" for row in rows))
    return str(path)


def recipe_for(folder, rows, mode="ragged", length=128, source=None, sequence=None, **more):
    """An unshuffled GPT-2 recipe over `rows`."""
    return {
        "tokenizer": GPT2,
        "sources": {"a": {"files": jsonl(folder / "a.jsonl", rows), **(source or {})}},
        "sequence": {"mode": mode, "length": length, **(sequence or {})},
        "shuffle": False,
        **more,
    }


def write(folder, *arguments, **keys):
    """Write `recipe_for(...)` to folder/out, and return the manifest."""
    return wdsprep.write(recipe_for(folder, *arguments, **keys), folder / "out", workers=1, overwrite=True)


def files_of(url):
    fs, root = fsspec.core.url_to_fs(str(url), use_listings_cache=False)
    return {path.removeprefix(root + "/"): fs.cat_file(path) for path in fs.find(root)}


def contents_of(tar_bytes):
    with tarfile.open(fileobj=io.BytesIO(tar_bytes)) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


DECODERS = {
    "npy": lambda content: np.load(io.BytesIO(content)),
    "txt": bytes.decode,
    "json": json.loads,
    "cls": int,
    "tar": lambda content: list(contents_of(content).values()),
}


def samples_of(url, split="train"):
    """Each field is under its member's name without any extension."""
    samples = {}
    for name, data in sorted(files_of(url).items()):
        if re.fullmatch(rf"{split}-\d{{6}}\.tar", name):
            for member, content in contents_of(data).items():
                key, field, *_ = member.split(".")
                decode = DECODERS.get(member.rpartition(".")[2], bytes)
                samples.setdefault(key, {"__key__": key})[field] = decode(content)
    return list(samples.values())


def column(url, field="input_ids", split="train"):
    return [np.asarray(sample[field]).tolist() for sample in samples_of(url, split)]


def flat(rows):
    return [value for row in rows for value in row]


def documents_in(url, split="train"):
    """The stretches of packed rows, each as a tuple, with a new one at each start mark."""
    documents = []
    for sample in samples_of(url, split):
        ids = sample["input_ids"]
        starts = np.unpackbits(sample["document_starts"])[: len(ids)]
        for id_, start, real in zip(ids.tolist(), starts, sample.get("attention_mask", ids * 0 + 1), strict=True):
            if start:
                documents.append([])
            if real:
                documents[-1].append(id_)
    return [tuple(document) for document in documents]
