"""The command line of the benchmarks."""

import functools
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import click

from benchmarks import (
    chats,
    corpus,
    embed,
    embed_gpu,
    embed_images,
    inputs,
    layers,
    loader_derived,
    loader_images,
    near,
    reading,
    tokenizing,
    write_images,
    writing,
)
from benchmarks.bench import PACKED, PADDED, Bench
from benchmarks.environments import REQUIREMENTS, python_of
from benchmarks.measure import ROOT
from benchmarks.results import Results, plot


def prepare(bench: Bench, repeats: int, results: Results) -> None:
    """Install the peers and build every input, timing nothing."""
    for name in REQUIREMENTS:
        python_of(name, bench.work)
    writing.random_texts(bench)
    writing.huge_inputs(bench)
    embed.model_folder(bench)
    embed_images.model_folder(bench)
    write_images.inputs(bench)
    tokenizing.trained_families(bench)
    tokenizing.word_tokenizers(bench)
    for sequence in (PACKED, PADDED):
        reading.converted(bench, reading.shards(bench, sequence), sequence)


def _script(name: str, results: Results) -> None:
    finished = subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], cwd=ROOT, stdout=subprocess.PIPE, text=True)
    results.say(finished.stdout)
    if finished.returncode:
        raise RuntimeError(f"benchmarks/{name}.py ended with status {finished.returncode}")


def loader_scale(bench: Bench, repeats: int, results: Results) -> None:
    """The loader on a very large dataset and many ranks."""
    _script("loader_scale", results)


def loader_s3(bench: Bench, repeats: int, results: Results) -> None:
    """The loader on a local MinIO, also with added latency."""
    _script("loader_s3", results)


PARTS: dict[str, Callable[[Bench, int, Results], None]] = {
    "prepare": prepare,
    "help": writing.start_up,
    "write-fast": writing.fastest_peers,
    "write-usual": writing.usual_peers,
    "write-families": tokenizing.families,
    "write-captions": tokenizing.captions,
    "write-words": tokenizing.words,
    "write-words-large": tokenizing.words_large,
    "guard": tokenizing.guard_share,
    "write-padded": writing.padded,
    "write-chats": chats.write_chats,
    "read-packed": reading.packed,
    "read-padded": reading.padded,
    "read-derived": loader_derived.on_host,
    "read-gpu": loader_derived.on_gpus,
    "loader-s3": loader_s3,
    "loader-scale": loader_scale,
    "loader-images": loader_images.images,
    "embed": embed.embed,
    "embed-gpu": embed_gpu.on_gpu,
    "embed-host": embed_gpu.on_host,
    "embed-images": embed_images.embed_images,
    "layer-fn": layers.function_rate,
    "layer-read": layers.read_layers,
    "layer-scale": layers.huge_subset,
    "write-images": write_images.write_images,
    "write-bytes": write_images.write_bytes,
    "write-gzip": inputs.one_gzip_file,
    "write-csv": inputs.one_table,
    "write-small-files": inputs.small_files,
    "write-large": writing.large,
    "near": near.against_datatrove,
    "near-scale": near.scale,
    "cores": writing.cores,
    "scale": writing.scale,
    "words-scale": tokenizing.words_scale,
    "huge-files": writing.huge_files,
    "write-large-usual": writing.large_usual,
}
DEFAULT_PARTS = [name for name in PARTS if name != "write-large-usual"]
FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)


@click.command(epilog="\b\n" + "\n".join(f"{name:18} {part.__doc__}" for name, part in PARTS.items()))
@click.argument("parts", nargs=-1, metavar="[PART[=REPEATS]]...")
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True, help="For parts that give no count.")
@click.option("--megabytes", type=click.FloatRange(1), help="Use only so much of the corpus, for a trial.")
@click.option("--corpus", "own_corpus", type=FOLDER, help='Your own JSONL files, with a "text" column.')
@click.option("--work", type=FOLDER, default=ROOT / ".tools" / "bench", help="The work folder; it takes about 20 GB.")
def main(parts: tuple[str, ...], repeats: int, megabytes: float | None, own_corpus: Path | None, work: Path) -> None:
    """Time wdsprep and its peers in turn, on the same cores. Run it on an idle machine."""
    chosen = [_parse(part, repeats) for part in parts or DEFAULT_PARTS]
    if own_corpus and not corpus.files_in(own_corpus):
        raise click.BadParameter(f"{own_corpus} holds no .jsonl files.", param_hint="--corpus")
    text = own_corpus or corpus.built(work / "corpus", corpus.real_text)
    # Derived inputs and results belong to one corpus, which its size tells from another.
    data = work / f"data-{sum(path.stat().st_size for path in corpus.files_in(text))}"
    if megabytes:
        data = data.with_name(f"{data.name}-first-{megabytes:g}MB")
        text = corpus.built(data / "text", functools.partial(corpus.sliced, corpus=text, megabytes=megabytes))
    data.mkdir(parents=True, exist_ok=True)

    bench, failed = Bench(work, data, text), []
    for name, count in chosen:
        print(f"\n== {name}", flush=True)
        results, start = Results(), time.monotonic()
        try:
            PARTS[name](bench, count, results)
        except RuntimeError as error:  # The other parts may still work.
            print(error, file=sys.stderr)
            failed.append(name)
        results.save(data / "results" / name)
        print(f"({time.monotonic() - start:.0f} s)", flush=True)

    saved = [path for name in PARTS if (path := data / "results" / f"{name}.json").exists()]
    plot([table for path in saved for table in json.loads(path.read_text())], data / "results" / "plot.png")
    print(f"\nThe latest tables of each part, and their plot, are in {data / 'results'}")
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


def _parse(part: str, repeats: int) -> tuple[str, int]:
    name, _, count = part.partition("=")
    if name not in PARTS or (count and not (count.isdecimal() and int(count) > 0)):
        raise click.BadParameter(f"{part} is not a part, with a count if wanted, as in write-fast=5. See --help.")
    return name, int(count or repeats)


if __name__ == "__main__":
    main()
