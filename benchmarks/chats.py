"""Chats with their masks, timed as whole commands against `datasets.map` of `apply_chat_template`."""

import json
import sys
from pathlib import Path

from benchmarks import corpus
from benchmarks.bench import Bench, size_of
from benchmarks.measure import CORES, Run
from benchmarks.results import Results
from benchmarks.writing import OURS, _compare

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
FITTED = {"mode": "fit", "length": 4096}
ROLES = ["user", "assistant", "user", "assistant"]
SHARE_OF_CORPUS = 0.52  # 50 MB of the usual one.
MAX_MESSAGE_CHARS = 2000  # So that hardly a chat is truncated, which the peer does not do.
EXPORTED = f"{OURS}, and its export to Parquet"
PEER = "datasets.map of apply_chat_template"


def write_chats(bench: Bench, repeats: int, results: Results) -> None:
    """Four-turn chats in fit, with masks, also exported, against datasets.map of apply_chat_template."""
    chats, tokenizer = bench.input("chats", four_turn_chats, bench.text), corpus.built(bench.work / "smollm2", _fetch)

    def ours(files: Path = chats, then_export: bool = False) -> Run:
        return bench.write(files, FITTED, source={"messages": "messages"}, tokenizer=tokenizer, then_export=then_export)

    def theirs() -> Run:
        command = [sys.executable, "-m", "benchmarks.peers.chats", chats, bench.emptied("output"), tokenizer, CORES]
        return bench.measure_write(command)

    bench.warm_up()
    ours(bench.input("chats-sample", corpus.sliced, chats, 0.1))
    runs = _compare({OURS: ours, EXPORTED: lambda: ours(then_export=True), PEER: theirs}, repeats)
    seconds = results.table(f"Write {size_of(chats)}, four-turn chats, fit 4,096", runs)
    results.at_least(f"against {PEER}", seconds[PEER] / seconds[OURS], 4)
    results.at_least("the same with the export", seconds[PEER] / seconds[EXPORTED], 3)


def four_turn_chats(folder: Path, text: Path) -> None:
    """Each message is the start of a document, with whatever spaces and marks that has."""
    for path in corpus.files_in(text):
        documents = [json.loads(line)["text"][:MAX_MESSAGE_CHARS] for line in path.read_bytes().splitlines()]
        room = path.stat().st_size * SHARE_OF_CORPUS
        with (folder / path.name).open("w") as file:
            for first in range(0, len(documents) - len(ROLES) + 1, len(ROLES)):
                turns = zip(ROLES, documents[first : first + len(ROLES)], strict=True)
                messages = [{"role": role, "content": content} for role, content in turns]
                room -= file.write(f"{json.dumps({'messages': messages})}\n")
                if room <= 0:
                    break


def _fetch(folder: Path) -> None:
    from huggingface_hub import snapshot_download

    names = ["config.json", "tokenizer*.json", "special_tokens_map.json", "vocab.json", "merges.txt"]
    snapshot_download(TOKENIZER, allow_patterns=names, local_dir=folder)
