"""Writes, timed as whole commands: against the peers, on fewer cores, and on ten times the input."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from benchmarks import corpus
from benchmarks.bench import PACKED, PADDED, WDSPREP, Bench, size_of
from benchmarks.measure import CORES, Run, measure
from benchmarks.results import Results, alternate, median_of

# Each peer's environment and driver.
USUAL = {"litdata, tokenizers 0.23": ("litdata", "litdata"), "datatrove, tokenizers 0.23": ("datatrove", "datatrove")}
FASTEST = {
    "litdata, gigatoken": ("litdata", "litdata-gigatoken"),
    "litdata, tokenizers 1.0": ("litdata-tokenizers-1", "litdata"),
}
OURS = "wdsprep"


def _compare(
    contenders: Mapping[str, Callable[[], Run]], repeats: int, work: Sequence[int] = ()
) -> dict[str, list[Run]]:
    """Run them in turn, and refuse times for unequal work. `work` is each one's multiple of the input, if not 1."""
    runs = alternate(contenders, repeats)
    tokens = {name: each[-1].said["tokens"] for name, each in runs.items()}
    shares = [count / times for count, times in zip(tokens.values(), work or [1] * len(tokens), strict=True)]
    if max(shares) > 1.01 * min(shares):  # Only a packed stream's tail may differ.
        raise RuntimeError(f"The contenders did not store the same number of tokens: {tokens}")
    return runs


def _against(bench: Bench, peers: dict[str, tuple[str, str]], text: Path) -> dict[str, Callable[[], Run]]:
    bench.warm_up()
    theirs = {name: functools.partial(bench.peer_write, *peer, text) for name, peer in peers.items()}
    return {OURS: lambda: bench.write(text, PACKED), **theirs}


def fastest_peers(bench: Bench, repeats: int, results: Results) -> None:
    """Packed, against litdata with the fast tokenizers; also our first run, and the tokenizer alone."""
    first, alone = "wdsprep, first run", "gigatoken's calls alone"
    contenders = _against(bench, FASTEST, bench.text)
    contenders[first] = lambda: bench.write(
        bench.text, PACKED, environment={"WDSPREP_CACHE": str(bench.emptied("cold"))}
    )
    contenders[alone] = lambda: bench.peer_write("litdata", "gigatoken-alone", bench.text)
    seconds = results.table(
        f"Write {size_of(bench.text)}, packed 2,048: fast tokenizers", _compare(contenders, repeats)
    )
    best = min(seconds[name] for name in FASTEST)
    results.at_least("against litdata with its fastest tokenizer", best / seconds[OURS], 2)
    results.note(f"a first run, with an empty tokenizer cache: {best / seconds[first]:.2f}x")
    results.note(f"gigatoken's calls alone take {seconds[alone] / seconds[OURS]:.0%} of the time of our whole command")


def usual_peers(bench: Bench, repeats: int, results: Results) -> None:
    """Packed, against litdata and datatrove with tokenizers 0.23; also ourselves with that tokenizer."""

    def hide_gigatoken(folder: Path) -> None:
        (folder / "gigatoken.py").write_text("raise ModuleNotFoundError('hidden by the benchmark', name='gigatoken')\n")

    slow, hidden = "wdsprep, tokenizers 0.23", corpus.built(bench.work / "no-gigatoken", hide_gigatoken)
    contenders = _against(bench, USUAL, bench.text)
    contenders[slow] = lambda: bench.write(bench.text, PACKED, environment={"PYTHONPATH": str(hidden)})
    seconds = results.table(
        f"Write {size_of(bench.text)}, packed 2,048: usual tokenizer", _compare(contenders, repeats)
    )
    best = min(seconds[name] for name in USUAL)
    results.at_least("against the faster of litdata and datatrove", best / seconds[OURS], 8)
    results.note(
        f"of that, {seconds[slow] / seconds[OURS]:.2f}x is the tokenizer's: "
        f"with the same tokenizer on both sides, the ratio is {best / seconds[slow]:.2f}x"
    )


def padded(bench: Bench, repeats: int, results: Results) -> None:
    """Padded to 128, against datasets.map and ShardWriter."""
    bench.warm_up()
    stock = "datasets.map and ShardWriter"
    contenders = {
        OURS: lambda: bench.write(bench.text, PADDED),
        stock: lambda: bench.peer_write(None, "shard-writer", bench.text),
    }
    seconds = results.table(f"Write {size_of(bench.text)}, padded 128", _compare(contenders, repeats))
    results.at_least(f"against {stock}", seconds[stock] / seconds[OURS], 20)


def large(bench: Bench, repeats: int, results: Results) -> None:
    """The corpus ten times over, in short and in 4 KB documents, against litdata with gigatoken."""
    peer = "litdata, gigatoken"
    for kind, text in {"short": bench.large_text, "4 KB": bench.large_web_text}.items():
        contenders = _against(bench, {peer: FASTEST[peer]}, text)
        runs = _compare(contenders, repeats)
        seconds = results.table(f"Write {size_of(text)} of {kind} documents, packed 2,048", runs)
        results.at_least(f"against {peer}", seconds[peer] / seconds[OURS], 1)
        flush = bench.seconds_to_flush(runs[OURS][-1].said["bytes"])
        results.note(f"writing and flushing as many bytes as our shards have takes this disk {flush:.1f} s")


def large_usual(bench: Bench, repeats: int, results: Results) -> None:
    """Ten times the corpus, against litdata and datatrove with tokenizers 0.23. It runs only when named."""
    runs = _compare(_against(bench, USUAL, bench.large_text), repeats)
    seconds = results.table(f"Write {size_of(bench.large_text)}, packed 2,048: usual tokenizer", runs)
    for name in USUAL:
        results.note(f"against {name}: {seconds[name] / seconds[OURS]:.2f}x")


def cores(bench: Bench, repeats: int, results: Results) -> None:
    """A write on 1, 2, 4 and so on up to all cores, and the serial share that this implies."""
    if CORES == 1:
        return results.note("The serial share needs at least two cores.")
    bench.warm_up()
    counts = sorted({*(1 << power for power in range(CORES.bit_length())), CORES})
    names = {count: f"wdsprep, {count} of {CORES} cores" for count in counts}
    for text in (bench.text, bench.large_text):
        writes = {names[count]: functools.partial(bench.write, text, PACKED, cores=count) for count in counts}
        runs = _compare(writes, repeats)
        seconds = results.table(f"Write {size_of(text)}, packed 2,048: cores", runs)
        for count in counts[1:]:
            speed_up = seconds[names[1]] / seconds[names[count]]
            serial = (count / speed_up - 1) / (count - 1)  # Amdahl's law, solved for the share.
            results.note(f"speed-up on {count} cores {speed_up:.2f}x, which implies a serial share of {serial:.1%}")
        main, total = (median_of(runs[names[CORES]], each) for each in ("main_cpu_seconds", "cpu_seconds"))
        results.note(f"the main process works {main:.2f} s: {main / total:.1%} of all CPU time")


def scale(bench: Bench, repeats: int, results: Results) -> None:
    """Time and memory on ten times the input, for real and for random text."""
    bench.warm_up()
    write = functools.partial(bench.write, sequence=PACKED)
    note_growth(write, "real", [bench.text, bench.large_text], repeats, results)
    note_growth(write, "random", random_texts(bench), repeats, results)


def note_growth(write: Callable[[Path], Run], kind: str, texts: list[Path], repeats: int, results: Results) -> None:
    """The second of `texts` is ten times the first."""
    writes = {f"wdsprep, {size_of(text)}": functools.partial(write, text) for text in texts}
    runs, (small, big) = _compare(writes, repeats, (1, corpus.TIMES_LARGER)), writes
    seconds = results.table(f"Write {kind} text, packed 2,048: ten times the input", runs)
    results.at_most("growth of the time", seconds[big] / seconds[small], 11)
    results.note(
        f"growth of peak memory: {median_of(runs[big], 'tree_bytes') / median_of(runs[small], 'tree_bytes'):.2f}x"
    )
    results.at_most("the largest process", max(run.process_bytes for run in runs[big]) / 1e9, 2, " GB")


def huge_files(bench: Bench, repeats: int, results: Results) -> None:
    """Ten times the corpus as one gzip file, one Parquet row group or one document, against many plain files."""
    bench.warm_up()
    inputs = {"many plain files": bench.large_text, **huge_inputs(bench)}
    writes = {f"wdsprep, {name}": functools.partial(bench.write, path, PACKED) for name, path in inputs.items()}
    runs = _compare(writes, repeats)
    seconds = results.table(f"Write {size_of(bench.large_text)} from one file, packed 2,048", runs)
    many, *single = runs
    for name in single:
        results.note(f"{name}, against many plain files: {seconds[many] / seconds[name]:.2f}x")
    for name, each in runs.items():
        results.at_most(f"the largest process of {name}", max(run.process_bytes for run in each) / 1e9, 2, " GB")


def start_up(bench: Bench, repeats: int, results: Results) -> None:
    """How soon `wdsprep --help` answers."""
    runs = [measure([*WDSPREP, "--help"]) for _ in range(5 * repeats)]
    results.at_most("wdsprep --help", median_of(runs, "seconds"), 0.3, " s")


def random_texts(bench: Bench) -> list[Path]:
    return [bench.input(f"random-{times}", corpus.random_text, bench.text, times) for times in (1, corpus.TIMES_LARGER)]


def huge_inputs(bench: Bench) -> dict[str, Path]:
    return {
        "one gzip file": bench.input("gzip", corpus.one_gzip, bench.large_text),
        "one Parquet row group": bench.input("parquet", corpus.one_row_group, bench.large_text),
        "one document": bench.input("document", corpus.one_document, bench.large_text) / "all.txt",
    }
