"""The benchmark's inputs. Each is built once, in the work folder."""

import gzip
import json
import pydoc_data.topics
import random
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

DICTIONARIES = {"dict-gcide": "gcide", "dict-wn": "wn"}
MANUALS = ["linux-doc-6.1", "python3.11-doc"]
FILES = 4
PARAGRAPHS_A_DOCUMENT = 12
DOCUMENTS_A_PAGE = 12
TIMES_LARGER = 10


def built(folder: Path, build: Callable[[Path], None]) -> Path:
    """`folder`, filled by `build` unless it exists. An interrupted build never passes for a finished one."""
    if not folder.exists():
        print(f"Building {folder.name} ...", flush=True)
        partial = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        build(partial)
        partial.rename(folder)
    return folder


def files_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.jsonl"))


def real_text(folder: Path) -> None:
    """97 MB of dictionaries and manuals. None of it repeats, which would flatter a tokenizer that caches words."""
    packages = [*DICTIONARIES, *MANUALS]
    with tempfile.TemporaryDirectory() as temporary:
        if (
            not shutil.which("apt-get")
            or subprocess.run(["apt-get", "download", "-qq", *packages], cwd=temporary).returncode
        ):
            raise SystemExit(
                f"The corpus comes from Debian 12's packages {', '.join(packages)}. Run `apt-get update` first, "
                'or give --corpus a folder of JSONL files with a "text" column.'
            )
        for package in Path(temporary).glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, temporary], check=True)
        share = Path(temporary, "usr", "share")
        texts = [*_entries(share / "dictd"), *_sections(share / "doc")]
    texts = list(filter(str.strip, texts))
    random.Random(0).shuffle(texts)
    for number in range(FILES):
        with (folder / f"{number}.jsonl").open("w") as file:
            file.writelines(f"{json.dumps({'text': text})}\n" for text in texts[number::FILES])


def _entries(folder: Path) -> Iterator[str]:
    for name in DICTIONARIES.values():
        dictionary = gzip.decompress((folder / f"{name}.dict.dz").read_bytes()).decode(errors="replace")
        for entry in re.split(r"\n(?=\S)", dictionary):  # Only an entry's first line is not indented.
            if len(entry) > 20:
                yield " ".join(entry.split())


def _sections(folder: Path) -> Iterator[str]:
    for page in sorted(folder.glob("**/_sources/**/*.txt")):
        paragraphs = page.read_text("utf-8", "replace").split("\n\n")
        for first in range(0, len(paragraphs), PARAGRAPHS_A_DOCUMENT):
            yield "\n\n".join(paragraphs[first : first + PARAGRAPHS_A_DOCUMENT])


def sliced(folder: Path, corpus: Path, megabytes: float) -> None:
    files = files_in(corpus)
    for path in files:
        with path.open("rb") as file:
            (folder / path.name).write_bytes(b"".join(file.readlines(int(megabytes * 1e6 / len(files)))))


def joined(folder: Path, corpus: Path) -> None:
    for path in files_in(corpus):
        texts = [json.loads(line)["text"] for line in path.read_bytes().splitlines()]
        with (folder / path.name).open("w") as file:
            for first in range(0, len(texts), DOCUMENTS_A_PAGE):
                page = "\n\n".join(texts[first : first + DOCUMENTS_A_PAGE])
                file.write(f"{json.dumps({'text': page})}\n")


def repeated(folder: Path, corpus: Path) -> None:
    for copy in range(TIMES_LARGER):
        for path in files_in(corpus):
            shutil.copy(path, folder / f"{copy}-{path.name}")


def random_text(folder: Path, corpus: Path, times: int) -> None:
    """Words that hardly ever recur: the worst case for a word cache."""
    letters = np.frombuffer(b"abcdefghijklmnopqrstuvwxyz    ", np.uint8)
    generator, start, end = np.random.default_rng(0), b'{"text": "', b'"}\n'
    for number, path in enumerate(files_in(corpus) * times):
        lines = letters[generator.integers(len(letters), size=(path.stat().st_size // 1000 + 1, 1000), dtype=np.uint8)]
        lines[:, : len(start)], lines[:, -len(end) :] = list(start), list(end)
        lines.tofile(folder / f"{number:03}.jsonl")


def captions(count: int) -> list[str]:
    """Random words, so that hardly two are alike. They have 15 CLIP tokens on average, and a tail of long ones."""
    words = np.array(re.findall(r"\b[a-z]+\b", " ".join(pydoc_data.topics.topics.values())), object)
    generator = np.random.default_rng(0)
    lengths = generator.lognormal(2.43, 0.45, count).astype(int).clip(3, 60)
    return [" ".join(drawn) for drawn in np.split(generator.choice(words, lengths.sum()), np.cumsum(lengths)[:-1])]


def saved_captions(work: Path, count: int) -> Path:
    def save(folder: Path) -> None:
        (folder / "captions.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in captions(count)))

    return built(work / f"captions-{count}", save)


def one_gzip(folder: Path, corpus: Path) -> None:
    with gzip.open(folder / "all.jsonl.gz", "wb", compresslevel=1) as file:
        for path in files_in(corpus):
            file.write(path.read_bytes())


def one_document(folder: Path, corpus: Path) -> None:
    with (folder / "all.txt").open("w", encoding="utf-8") as file:
        for path in files_in(corpus):
            file.writelines(f"{json.loads(line)['text']}\n" for line in path.read_bytes().splitlines())


def one_row_group(folder: Path, corpus: Path) -> None:
    import pyarrow as pa
    import pyarrow.json
    import pyarrow.parquet

    table = pa.concat_tables(pyarrow.json.read_json(path) for path in files_in(corpus))
    pyarrow.parquet.write_table(table, folder / "all.parquet", row_group_size=len(table), use_dictionary=False)
