"""One peer turns JSONL files into tokens: `write.py DRIVER FOLDER OUTPUT TOKENIZER CORES`.

Only the drivers with tokenizers 0.23 take another tokenizer than GPT-2's.
Every driver returns how many tokens it stored, which shows that all did the same work.
"""

import functools
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

EOS = 50256
DOCUMENTS_A_CALL = 4096


@dataclass(frozen=True)
class Job:
    folder: Path
    output: Path
    tokenizer: Path
    cores: int

    @property
    def files(self) -> list[str]:
        return sorted(map(str, self.folder.glob("*.jsonl")))


def _batches(path: str) -> Iterator[list[str]]:
    import orjson

    with open(path, "rb") as file:
        while lines := list(itertools.islice(file, DOCUMENTS_A_CALL)):
            yield [orjson.loads(line)["text"] for line in lines]


@functools.cache
def _tokenizers(folder: Path) -> Callable[[list[str]], np.ndarray]:
    import tokenizers

    loaded: Any = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if tokenizers.__version__.startswith("0."):
        encode, eos = loaded.encode_batch_fast, loaded.token_to_id("<|endoftext|>")
    else:
        encode, eos = loaded.compile().encode_batch, EOS
    dtype = np.uint16 if eos < 1 << 16 else np.uint32  # It comes after the ordinary tokens.

    def stream(texts: list[str]) -> np.ndarray:
        ids: list[int] = []
        for document in encode(texts):
            ids += document.ids
            ids.append(eos)
        return np.array(ids, dtype)

    return stream


@functools.cache
def _gigatoken(folder: Path) -> Callable[[list[str]], np.ndarray]:
    import awkward
    import gigatoken

    tokenizer = gigatoken.Tokenizer(str(folder / "tokenizer.json"))

    def stream(texts: list[str]) -> np.ndarray:
        documents = tokenizer.encode_batch(texts)
        ends = np.cumsum(awkward.num(documents).to_numpy())
        return np.insert(awkward.flatten(documents).to_numpy().astype(np.uint16), ends, EOS)

    return stream


def _tokens_of_file(path: str, *, encoder: Any, tokenizer: Path) -> Iterator[np.ndarray]:
    yield from map(encoder(tokenizer), _batches(path))


def litdata(job: Job, encoder: Any = _tokenizers) -> dict[str, Any]:
    from litdata import TokensLoader, optimize

    optimize(
        functools.partial(_tokens_of_file, encoder=encoder, tokenizer=job.tokenizer),
        inputs=job.files,
        output_dir=str(job.output),
        chunk_size=2048 * 8192,
        item_loader=TokensLoader(),
        num_workers=job.cores,
        start_method="fork",  # Its default, spawn, imports torch again in every worker.
    )
    return {"tokens": sum(chunk["dim"] for chunk in json.loads((job.output / "index.json").read_text())["chunks"])}


def datatrove(job: Job) -> dict[str, Any]:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    steps = [
        JsonlReader(str(job.folder), glob_pattern="*.jsonl"),
        DocumentTokenizer(str(job.output), str(job.tokenizer / "tokenizer.json"), eos_token="<|endoftext|>"),
    ]
    logs = str(job.output / "logs")
    LocalPipelineExecutor(steps, tasks=job.cores, workers=job.cores, logging_dir=logs, start_method="fork").run()
    return {"tokens": sum(path.stat().st_size for path in job.output.glob("*.ds")) // 2}


def shard_writer(job: Job) -> dict[str, Any]:
    """`datasets.map`, then webdataset's ShardWriter. It does not shuffle, which spares it some work."""
    from datasets import load_dataset
    from transformers import AutoTokenizer
    from webdataset import ShardWriter

    tokenizer = AutoTokenizer.from_pretrained(job.tokenizer, pad_token="<|endoftext|>")
    encode = functools.partial(tokenizer, max_length=128, padding="max_length", truncation=True)
    texts = load_dataset("json", data_files=job.files, cache_dir=str(job.output / "cache"))["train"]
    rows = texts.map(encode, input_columns="text", remove_columns="text", batched=True, num_proc=job.cores)
    keys, tokens = itertools.count(), 0
    with ShardWriter(str(job.output / "train-%06d.tar"), maxcount=100_000, verbose=0) as writer:
        for batch in rows.with_format("numpy").iter(DOCUMENTS_A_CALL):
            ids, masks = batch["input_ids"].astype(np.uint16), batch["attention_mask"].astype(np.uint8)
            tokens += int(masks.sum())
            for row, mask in zip(ids, masks, strict=True):
                writer.write({"__key__": str(next(keys)), "input_ids.npy": row, "attention_mask.npy": mask})
    return {"tokens": tokens}


def gigatoken_alone(job: Job) -> dict[str, Any]:
    """Only the calls of the tokenizer: no start-up, reading, shuffling or writing."""
    batches = [batch for path in job.files for batch in _batches(path)]
    encode, start = _gigatoken(job.tokenizer), time.perf_counter()
    tokens = sum(len(encode(batch)) for batch in batches)
    return {"tokens": tokens, "seconds": time.perf_counter() - start}


def tokenizers_alone(job: Job) -> dict[str, Any]:
    """Likewise. It uses all cores, and is not even asked for the ids."""
    import tokenizers

    encode = tokenizers.Tokenizer.from_file(str(job.tokenizer / "tokenizer.json")).encode_batch_fast
    tokens, seconds = 0, 0.0
    for batch in itertools.chain.from_iterable(map(_batches, job.files)):
        start = time.perf_counter()
        tokens += sum(map(len, encode(batch)))
        seconds += time.perf_counter() - start
    return {"tokens": tokens, "seconds": seconds}


DRIVERS: dict[str, Callable[[Job], dict[str, Any]]] = {
    "litdata": litdata,
    "litdata-gigatoken": functools.partial(litdata, encoder=_gigatoken),
    "datatrove": datatrove,
    "shard-writer": shard_writer,
    "gigatoken-alone": gigatoken_alone,
    "tokenizers-alone": tokenizers_alone,
}

if __name__ == "__main__":
    driver, folder, output, tokenizer, cores = sys.argv[1:]
    print("RESULT", json.dumps(DRIVERS[driver](Job(Path(folder), Path(output), Path(tokenizer), int(cores)))))
