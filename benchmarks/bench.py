"""What the parts share: the work folder, the inputs, and one timed write by us or by a peer."""

import compileall
import functools
import json
import os
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import corpus
from benchmarks.environments import python_of
from benchmarks.measure import CORES, ROOT, Run, measure

TOKENIZER = "openai-community/gpt2"
PACKED = {"mode": "pack", "length": 2048}
PADDED = {"mode": "pad", "length": 128, "overflow": "truncate"}
WDSPREP = [sys.executable, "-m", "wdsprep"]


@dataclass(frozen=True)
class Bench:
    work: Path  # Holds what does not depend on the corpus.
    data: Path  # Holds what does.
    text: Path

    @property
    def large_text(self) -> Path:
        return self.input("tenfold", corpus.repeated, self.text)

    @property
    def web_text(self) -> Path:
        """The corpus in documents of about 4 KB, as in a crawl."""
        return self.input("web", corpus.joined, self.text)

    @property
    def large_web_text(self) -> Path:
        return self.input("web-tenfold", corpus.repeated, self.web_text)

    @functools.cached_property
    def tokenizer(self) -> Path:
        """A local folder for everybody, so that nobody's time includes the Hub's answers."""
        from huggingface_hub import snapshot_download

        def fetch(folder: Path) -> None:
            names = ["config.json", "tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"]
            snapshot_download(TOKENIZER, allow_patterns=names, local_dir=folder)

        return corpus.built(self.work / "gpt2", fetch)

    def input(self, name: str, build: Any, *arguments: Any) -> Path:
        return corpus.built(self.data / name, lambda folder: build(folder, *arguments))

    def emptied(self, name: str) -> Path:
        shutil.rmtree(self.work / name, ignore_errors=True)
        return self.work / name

    def write(
        self,
        files: Path,
        sequence: dict[str, Any],
        *,
        output: dict[str, Any] | None = None,
        source: dict[str, Any] | None = None,
        keys: dict[str, Any] | None = None,
        tokenizer: Path | None = None,
        environment: dict[str, str] | None = None,
        cores: int = CORES,
        program: list[str] = WDSPREP,
        then_export: bool = False,
    ) -> Run:
        """`wdsprep write`, with its defaults: shuffled, with checksums and the tokenizer guard."""
        output = output or {"url": str(self.emptied("output"))}
        source = {"files": str(files)} | ({"document": "file"} if files.suffix == ".txt" else {}) | (source or {})
        recipe = {"tokenizer": str(tokenizer or self.tokenizer), "sources": {"corpus": source}} | (keys or {})
        (path := self.work / "recipe.yaml").write_text(json.dumps(recipe | {"sequence": sequence, "output": output}))
        environment = {"WDSPREP_CACHE": str(self.work / "cache")} | (environment or {})
        run = measure([*program, "write", path, "--workers", cores], environment=environment, cores=cores)
        manifest = json.loads(Path(output["url"], "manifest.json").read_text())
        run.said["tokens"] = manifest["splits"]["train"]["tokens"]
        run.said["bytes"] = sum(shard["filesize"] for shard in manifest["shardlist"])
        if then_export:
            run.add(measure([*program, "export", output["url"], "-o", self.emptied("export")], cores=cores))
            self.emptied("export")
        if keys:
            run.said["dropped"] = sum(manifest["sources"]["corpus"]["dropped"].values())
        self.emptied("output")  # Or the kernel would write it to disk during the next run.
        return run

    def warm_up(self) -> None:
        """Fill our tokenizer cache, and compile our modules, as installing did for the peers'."""
        for package in ("wdsprep", "train_io"):
            compileall.compile_dir(ROOT / package, quiet=1)
        self.write(self.input("sample", corpus.sliced, self.text, 0.1), PACKED)

    def peer_write(self, environment: str | None, driver: str, files: Path, tokenizer: Path | None = None) -> Run:
        output = self.emptied("output")
        command = [python_of(environment, self.work), "-m", "benchmarks.peers.write"]
        return self.measure_write([*command, driver, files, output, tokenizer or self.tokenizer, CORES])

    def measure_write(self, command: list[Any], environment: dict[str, str] | None = None) -> Run:
        """Its output is then removed, or the kernel would write it to disk during the next run."""
        run = measure(command, environment=environment)
        self.emptied("output")
        return run

    def seconds_to_flush(self, size: int) -> float:
        """To write so many bytes durably. Peers leave that to the kernel, after their end."""
        block, start = os.urandom(4 << 20), time.perf_counter()
        with tempfile.TemporaryFile(dir=self.work) as file:
            file.writelines([block] * (size // len(block)))
            os.fsync(file.fileno())
            return time.perf_counter() - start


def megabytes_of(folder: Path) -> float:
    return sum(path.stat().st_size for path in corpus.files_in(folder)) / 1e6


def size_of(folder: Path) -> str:
    return f"{megabytes_of(folder):,.0f} MB of JSONL"
