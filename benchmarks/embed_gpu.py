"""Embedding many captions: on a GPU against the model alone, and with a nearly free model, which shows all the rest."""

import functools
import json
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from benchmarks import corpus
from benchmarks.bench import WDSPREP, Bench
from benchmarks.embed import model_folder
from benchmarks.measure import CORES, Run
from benchmarks.results import Results

CAPTIONS = 1_000_000
START_UP_CAPTIONS = 16
LOOP_BATCH, LOOP_BATCHES = 4096, 50  # The model alone has no start-up to make up for, so it gets fewer rows.
NEARLY_FREE = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 0, "num_attention_heads": 1}


def recipe(bench: Bench, model: Path, count: int, precision: str) -> dict:
    return {
        "tokenizer": str(bench.tokenizer),
        "sources": {"captions": {"files": str(corpus.saved_captions(bench.work, count))}},
        "sequence": {"mode": "pad", "length": 32},
        "embed": {"clip": {"model": str(model), "precision": precision}},
    }


def write(bench: Bench, settings: dict, device: str, environment: dict[str, str]) -> Run:
    (path := bench.work / "recipe.yaml").write_text(json.dumps(settings))
    command = [*WDSPREP, "write", path, "-o", bench.emptied("output"), "--device", device]
    return bench.measure_write(command, {"WDSPREP_CACHE": str(bench.work / "cache")} | environment)


def rate_beyond_start_up(
    bench: Bench, model: Path, count: int, precision: str, device: str, **environment: str
) -> Callable[[], float]:
    """A function that times the whole command, less the same command for a few captions."""
    few, many = (recipe(bench, model, size, precision) for size in (START_UP_CAPTIONS, count))
    write(bench, few, device, environment)  # It fills the caches.

    def rate() -> float:
        long, short = write(bench, many, device, environment), write(bench, few, device, environment)
        work = long.cpu_seconds - short.cpu_seconds
        print(f"  {long.seconds:.1f} s: a start-up of {short.seconds:.1f} s, then {work:.1f} core-seconds", flush=True)
        return (count - START_UP_CAPTIONS) / (long.seconds - short.seconds)

    return rate


def note_rates(results: Results, name: str, rates: list[float]) -> None:
    results.note(f"{name}: {statistics.median(rates):,.0f} rows a second ({min(rates):,.0f} to {max(rates):,.0f})")


def on_gpu(bench: Bench, repeats: int, results: Results) -> None:
    """A million CLIP text embeddings in half precision on one GPU, against the model alone."""
    import torch

    if torch.cuda.is_available():
        against_model(bench, repeats, results, "cuda:0", CAPTIONS, (LOOP_BATCHES, LOOP_BATCH))
    else:
        results.say("skipped: this part needs a CUDA GPU, and torch finds none.")


def against_model(
    bench: Bench, repeats: int, results: Results, device: str, count: int, loop_shape: tuple[int, int]
) -> None:
    """`loop_shape` is a loop's batches and the rows of each. Its ids wait on the device, and it stores nothing."""
    import torch
    from transformers import AutoTokenizer, CLIPModel

    folder, (batch_count, rows) = model_folder(bench), loop_shape
    model = CLIPModel.from_pretrained(folder, dtype=torch.float16).to(device).eval()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = sorted(tokenizer(corpus.captions(batch_count * rows), truncation=True)["input_ids"], key=len)

    @torch.inference_mode()
    def loop_rate(batches: list[torch.Tensor]) -> float:
        start = time.perf_counter()
        vectors = [model.get_text_features(input_ids=batch).pooler_output for batch in batches]
        vectors[-1].cpu()  # It waits for the device.
        return len(ids) / (time.perf_counter() - start)

    def loop(padding: str) -> Callable[[], float]:
        groups = ({"input_ids": ids[start : start + rows]} for start in range(0, len(ids), rows))
        batches = [tokenizer.pad(each, padding, return_tensors="pt")["input_ids"].to(device) for each in groups]
        loop_rate(batches)  # Each new shape has a cost, once.
        return functools.partial(loop_rate, batches)

    contenders = [rate_beyond_start_up(bench, folder, count, "half", device), loop("longest"), loop("max_length")]
    ours, trimmed, padded = map(list, zip(*[[rate() for rate in contenders] for _ in range(repeats)], strict=True))
    results.say(f"\nEmbed {count:,} captions on {device}, with half ({CORES} cores; median of {repeats})\n")
    note_rates(results, "wdsprep write, beyond its start-up", ours)
    note_rates(results, f"the model alone, on sorted and trimmed batches of {rows:,}", trimmed)
    note_rates(results, "the model alone, on batches that are padded to 77", padded)
    results.at_least("against the model, sorted and trimmed", statistics.median(ours) / statistics.median(trimmed), 0.8)


def on_host(bench: Bench, repeats: int, results: Results) -> None:
    """All of embedding but the model, which bounds what any GPU can reach."""
    from tests.support.encoders import ALL_MERGES, save_clip

    def build(folder: Path) -> None:
        save_clip(folder, width=512, text=NEARLY_FREE, merges=ALL_MERGES)

    model = corpus.built(bench.work / "clip-without-layers", build)
    # With more threads, torch would spin between its tiny steps, on the cores that the workers need.
    whole_rate = rate_beyond_start_up(bench, model, CAPTIONS, "float32", "cpu", OMP_NUM_THREADS="1")
    task_rate = _device_task_rate(bench, model)
    results.say(f"\nEmbed captions as 512 floats with a nearly free model ({CORES} cores; median of {repeats})\n")
    note_rates(results, "a device process, with a table for a model", [task_rate() for _ in range(repeats)])
    note_rates(results, "wdsprep write, beyond its start-up", [whole_rate() for _ in range(repeats)])


def _device_task_rate(bench: Bench, model: Path) -> Callable[[], float]:
    """A function that times embed tasks in a GPU's batches, from and to files, on more texts than are remembered."""
    import torch

    from train_io.ragged import Ragged
    from wdsprep.embedding.embedders import BATCHING
    from wdsprep.execution.engine import TASKS_A_DEVICE
    from wdsprep.execution.resources import keep_freed_memory
    from wdsprep.fields.embedding import TextEmbeddingField
    from wdsprep.recipe.schema import Embed
    from wdsprep.stages.arrange import EMBEDDED_ROWS_A_SEGMENT
    from wdsprep.stages.embed import EmbedTask, PrepareResult, embed
    from wdsprep.stages.segments import Segment
    from wdsprep.storage.folder import Folder
    from wdsprep.storage.spill import write_columns

    class Table(torch.nn.Embedding):
        def forward(self, ids: torch.Tensor, mask: None) -> torch.Tensor:
            return super().forward(ids[:, 1] % self.num_embeddings)

    keep_freed_memory()
    field, rows = TextEmbeddingField("clip", Embed(model=str(model))), EMBEDDED_ROWS_A_SEGMENT
    scratch = Folder(bench.emptied("embed-scratch"))
    job = SimpleNamespace(spec=SimpleNamespace(embeddings=[field]), scratch=scratch)
    ids = field.model_inputs({field.key: Ragged.from_texts(corpus.captions(17 * rows))}).values
    tasks = []
    for start in range(0, len(ids), rows):
        stored = write_columns(scratch, f"inputs-{start}", {field.key: ids[start : start + rows]})
        tasks.append(EmbedTask(Segment(stored, rows, []), PrepareResult(stored, {})))
    as_table = mock.patch("wdsprep.embedding.embedders.load_tower", return_value=Table(256, field.model.width))
    with as_table, mock.patch.dict(BATCHING, cpu=BATCHING["cuda"]):
        embed(job, tasks[-1], "cpu")  # It loads the model.

    def rate() -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(TASKS_A_DEVICE) as threads:
            written = [result.stored.name for result in threads.map(lambda task: embed(job, task, "cpu"), tasks)]
        seconds = time.perf_counter() - start
        scratch.remove(written)
        return len(ids) / seconds

    return rate
