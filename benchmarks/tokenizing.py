"""Writes with other tokenizers than GPT-2's, and what the guard costs."""

import functools
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import corpus
from benchmarks.bench import PACKED, Bench, megabytes_of, size_of
from benchmarks.embed_gpu import CAPTIONS
from benchmarks.measure import Run
from benchmarks.results import Results
from benchmarks.writing import OURS, _compare, note_growth, random_texts
from tests.support.encoders import ALL_MERGES, clip_tokenizer
from tests.support.families import FAMILIES, installed_texts, save_trained
from tests.wdsprep.support import BERT, T5, auto

TIMED_WDSPREP = [sys.executable, "-m", "benchmarks.timed_guard"]
BYTE_LEVEL_FAMILIES = ["Qwen 3.5", "gpt-oss", "Tekken", "DeepSeek V3", "Phi-4", "OLMo 2"]
WORD_TOKENIZERS = {"BERT": BERT, "T5": T5}
PEER, ALONE = "litdata, tokenizers 0.23", "tokenizers' calls alone"


def trained_families(bench: Bench) -> dict[str, Path]:
    """Vocabularies of the real sizes, from 10 MB in many languages and 4 MB of the corpus."""

    def train(name: str, folder: Path) -> None:
        with corpus.files_in(bench.text)[0].open() as file:
            own = [json.loads(line)["text"] for line in file.readlines(4_000_000)]
        save_trained(folder, FAMILIES[name], installed_texts(10, seed=1) + own)

    folders = {name: bench.work / "families" / name.replace(" ", "-").replace(".", "_") for name in BYTE_LEVEL_FAMILIES}
    return {name: corpus.built(folder, functools.partial(train, name)) for name, folder in folders.items()}


def families(bench: Bench, repeats: int, results: Results) -> None:
    """Packed, with the byte-level tokenizers of today's models, against litdata with tokenizers 0.23."""
    for name, folder in trained_families(bench).items():
        contenders = {
            OURS: functools.partial(_warm_write(bench, folder), bench.text),
            PEER: functools.partial(bench.peer_write, "litdata", "litdata", bench.text, folder),
        }
        seconds = results.table(f"Write {size_of(bench.text)}, packed 2,048: {name}", _compare(contenders, repeats))
        results.at_least(f"{name}, against {PEER}", seconds[PEER] / seconds[OURS], 8)


def word_tokenizers(bench: Bench) -> dict[str, Path]:
    """As AutoTokenizer builds them, so that `tokenizers` alone runs the same pipeline."""

    def save(name: str, folder: Path) -> None:
        (clip_tokenizer(ALL_MERGES) if name == "CLIP" else auto(WORD_TOKENIZERS[name])).save_pretrained(folder)

    folders = {name: bench.work / "words" / name for name in ("CLIP", *WORD_TOKENIZERS)}
    return {name: corpus.built(folder, functools.partial(save, name)) for name, folder in folders.items()}


def _warm_write(bench: Bench, tokenizer: Path) -> Callable[[Path], Run]:
    """A packed write, whose tokenizer is in our cache."""
    bench.warm_up()
    write = functools.partial(bench.write, sequence=PACKED, tokenizer=tokenizer)
    write(bench.input("sample", corpus.sliced, bench.text, 0.1))
    return write


def _against_tokenizers(bench: Bench, repeats: int, results: Results, text: Path, target: float | None) -> None:
    for name, folder in word_tokenizers(bench).items():
        contenders = {
            OURS: functools.partial(_warm_write(bench, folder), text),
            ALONE: functools.partial(bench.peer_write, "litdata", "tokenizers-alone", text, folder),
        }
        seconds = results.table(f"Write {size_of(text)}, packed 2,048: {name}", _compare(contenders, repeats))
        if target:
            results.at_least(f"{name}, against {ALONE}", seconds[ALONE] / seconds[OURS], target)
        else:
            results.note(f"{name}, against {ALONE}: {seconds[ALONE] / seconds[OURS]:.2f}x")


def captions(bench: Bench, repeats: int, results: Results) -> None:
    """A million captions with CLIP's, BERT's and T5's tokenizers, against `tokenizers` alone on all cores."""
    _against_tokenizers(bench, repeats, results, corpus.saved_captions(bench.work, CAPTIONS), 5)


def words(bench: Bench, repeats: int, results: Results) -> None:
    """The same for the corpus, in which one word in ten is new."""
    _against_tokenizers(bench, repeats, results, bench.text, None)


def words_large(bench: Bench, repeats: int, results: Results) -> None:
    """The same for the corpus ten times over."""
    _against_tokenizers(bench, repeats, results, bench.large_text, 5)


def words_scale(bench: Bench, repeats: int, results: Results) -> None:
    """Time and memory on ten times the input with BERT's tokenizer. Random text is slow there, so it has a quarter."""
    write = _warm_write(bench, word_tokenizers(bench)["BERT"])
    note_growth(write, "real", [bench.text, bench.large_text], repeats, results)
    quarters = [
        bench.input(f"{text.name}-quarter", corpus.sliced, text, megabytes_of(text) / 4) for text in random_texts(bench)
    ]
    note_growth(write, "random", quarters, repeats, results)


def guard_share(bench: Bench, repeats: int, results: Results) -> None:
    """The guard's share of a write's CPU time, on short and 4 KB documents and on one long one."""

    def percent(runs: list[Run], part: str) -> float:
        return 100 * statistics.median(run.said[part] / run.cpu_seconds for run in runs)

    bench.warm_up()
    inputs = {
        "short documents": bench.large_text,
        "4 KB documents": bench.large_web_text,
        "one document": bench.input("document", corpus.one_document, bench.large_text) / "all.txt",
    }
    for name, files in inputs.items():
        runs = [bench.write(files, PACKED, program=TIMED_WDSPREP) for _ in range(repeats)]
        for run in runs:
            run.said["guard"] = run.said["guarded"] - run.said["unguarded"]
        guard, checksum, sample = (percent(runs, part) for part in ("guard", "checksum", "sample"))
        results.at_most(f"the guard's share of writing {size_of(bench.large_text)} as {name}", guard, 5, "%")
        results.note(
            f"checksums {checksum:.1f}%, the reference's sample {sample:.1f}%, recent characters and the rest "
            f"{guard - checksum - sample:.1f}%; gigatoken itself takes {percent(runs, 'unguarded'):.0f}%"
        )
