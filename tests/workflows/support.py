import csv
import functools
import json
from collections import Counter
from pathlib import Path

import wdsprep

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs"
GPT2 = "openai-community/gpt2"


class Written:
    """A finished dataset, as stock webdataset reads it."""

    def __init__(self, recipe, folder, overrides, **options):
        recipe = CONFIGS / recipe if isinstance(recipe, str) else recipe
        self.folder = folder
        self.manifest = wdsprep.write(recipe, output=str(folder), overrides=overrides, **{"workers": 1} | options)
        self.dropped = sum((Counter(source.dropped) for source in self.manifest.sources.values()), Counter())

    def rows(self, split="train"):
        import webdataset

        shards = sorted(map(str, self.folder.glob(f"{split}-*.tar")))
        samples = webdataset.WebDataset(shards, shardshuffle=False).decode() if shards else []
        return [{name.partition(".")[0]: value for name, value in sample.items()} for sample in samples]

    def values(self, *fields, split="train"):
        return [tuple(row[field].tolist() for field in fields) for row in self.rows(split)]

    def tokens(self, split="train"):
        return self.values("input_ids", "attention_mask", split=split)


@functools.cache
def tokenizer_of(name, **options):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, **options)


def gpt2():
    return tokenizer_of(GPT2, pad_token="<|endoftext|>")


def padded(tokenizer, text, length, **options):
    row = tokenizer(text, truncation=True, padding="max_length", max_length=length, **options)
    return row["input_ids"], row["attention_mask"]


def save_repository(folder, **splits):
    """A stand-in for a Hub repository; each split is a list of rows."""
    from datasets import Dataset, DatasetDict

    DatasetDict({name: Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk(folder)
    return str(folder)


def parquet(rows):
    import pyarrow
    import pyarrow.parquet

    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


def stand_in(source, folder):
    return {f"sources.{source}.hf": folder, f"sources.{source}.config": None, f"sources.{source}.revision": None}


def save_rows(path, rows, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding=encoding, newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, rows[0], delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writeheader()
            writer.writerows(rows)
    return str(path)
