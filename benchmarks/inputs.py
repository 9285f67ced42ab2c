"""Writes from inputs that are hard to share among cores: one compressed file, one table, and many small files."""

import csv
import functools
import gzip
import itertools
import json
import shutil
from pathlib import Path

from benchmarks import corpus
from benchmarks.bench import PACKED, Bench, size_of
from benchmarks.results import Results
from benchmarks.writing import _compare

SMALL_FILES = 20_000


def one_gzip_file(bench: Bench, repeats: int, results: Results) -> None:
    """Ten times the corpus as one gzip file, against the same as forty."""
    bench.warm_up()
    many_files = bench.input("gzips", _gzip_each, bench.large_text)
    one_file = bench.input("gzips-joined", _concatenated, many_files)
    one, many = "wdsprep, one gzip file", f"wdsprep, {len(list(many_files.iterdir()))} gzip files"
    writes = {one: lambda: bench.write(one_file, PACKED), many: lambda: bench.write(many_files, PACKED)}
    seconds = results.table(f"Write {size_of(bench.large_text)} from gzip, packed 2,048", _compare(writes, repeats))
    results.at_least("one file against many", seconds[many] / seconds[one], 0.7)


def small_files(bench: Bench, repeats: int, results: Results) -> None:
    """20,000 small files, as documents, as lines and as JSONL, against the same documents in one file."""
    bench.warm_up()
    one_file = bench.input("small-files-joined", _first_documents, bench.text)
    one = "wdsprep, one JSONL file"
    writes = {one: functools.partial(bench.write, one_file, PACKED)}
    for kind, suffix, source in (
        ("text files, a document each", ".txt", {"document": "file"}),
        ("text files, a document a line", ".txt", {}),
        ("JSONL files", ".jsonl", {}),
    ):
        folder = bench.input(f"small-files{suffix.replace('.', '-')}", _a_file_a_document, bench.text, suffix)
        writes[f"wdsprep, {kind}"] = functools.partial(bench.write, folder, PACKED, source=source)
    seconds = results.table(f"Write {SMALL_FILES:,} documents, packed 2,048", _compare(writes, repeats))
    for name in list(writes)[1:]:
        results.note(f"{name}: each file adds {(seconds[name] - seconds[one]) / SMALL_FILES * 1e6:.0f} µs")


def one_table(bench: Bench, repeats: int, results: Results) -> None:
    """The corpus as one CSV file, against the same as JSONL."""
    bench.warm_up()
    table, lines = "wdsprep, one CSV file", "wdsprep, JSONL"
    folder = bench.input("table", _as_table, bench.text)
    writes = {table: lambda: bench.write(folder, PACKED), lines: lambda: bench.write(bench.text, PACKED)}
    seconds = results.table(f"Write {size_of(bench.text)} as CSV, packed 2,048", _compare(writes, repeats))
    results.note(f"CSV against JSONL: {seconds[lines] / seconds[table]:.2f}x")


def _as_table(folder: Path, text: Path) -> None:
    with (folder / "all.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["text"])
        for path in corpus.files_in(text):
            writer.writerows([json.loads(line)["text"]] for line in path.read_bytes().splitlines())


def _first_documents(folder: Path, text: Path) -> None:
    with corpus.files_in(text)[0].open("rb") as lines:
        (folder / "all.jsonl").write_bytes(b"".join(itertools.islice(lines, SMALL_FILES)))


def _gzip_each(folder: Path, text: Path) -> None:
    for path in corpus.files_in(text):
        (folder / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), compresslevel=1))


def _concatenated(folder: Path, gzips: Path) -> None:
    """So that both sides inflate the very same streams."""
    with (folder / "all.jsonl.gz").open("wb") as joined:
        for path in sorted(gzips.iterdir()):
            with path.open("rb") as file:
                shutil.copyfileobj(file, joined)


def _a_file_a_document(folder: Path, text: Path, suffix: str) -> None:
    with corpus.files_in(text)[0].open("rb") as lines:
        for number, line in enumerate(itertools.islice(lines, SMALL_FILES)):
            content = line if suffix == ".jsonl" else json.loads(line)["text"].encode()
            (folder / f"{number:05}{suffix}").write_bytes(content)
