"""Our embedder against a loop that pads every text to 77, on a random CLIP of ViT-B/32's shape."""

import functools
import pydoc_data.topics
import random
import re
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import corpus
from benchmarks.bench import Bench
from benchmarks.measure import CORES
from benchmarks.results import Results
from train_io.ragged import Ragged

SENTENCES = 512
LOOP_SENTENCES = 128  # The loop's cost a row does not depend on the text, so it gets fewer.
LOOP_BATCH = 32


def sentences() -> list[str]:
    """Distinct sentences from the prose of Python's language reference."""
    import pysbd

    segmenter = pysbd.Segmenter(language="en")
    paragraphs = {" ".join(block.split()) for page in pydoc_data.topics.topics.values() for block in page.split("\n\n")}
    prose = sorted(text for text in paragraphs if re.fullmatch(r"[A-Z][^|>=]+\.", text))
    found = sorted({sentence.strip() for text in prose for sentence in segmenter.segment(text)})
    return random.Random(0).sample(found, SENTENCES)


def model_folder(bench: Bench) -> Path:
    from tests.support.encoders import ALL_MERGES, save_clip

    def build(folder: Path) -> None:
        save_clip(folder, width=512, text={}, merges=ALL_MERGES)

    return corpus.built(bench.work / "clip", build)


def embed(bench: Bench, repeats: int, results: Results) -> None:
    """CLIP text embeddings on the CPU, against a loop that pads to 77."""
    import torch
    from transformers import AutoTokenizer, CLIPModel

    from wdsprep.embedding.embedders import TextEmbedder
    from wdsprep.embedding.text_models import describe_text_model
    from wdsprep.recipe.schema import Embed

    folder, texts = str(model_folder(bench)), sentences()
    tokenizer, model = AutoTokenizer.from_pretrained(folder), CLIPModel.from_pretrained(folder).eval()
    described = describe_text_model(Embed(model=folder))

    def ours(embedder: TextEmbedder, texts: list[str]) -> np.ndarray:
        rows = tokenizer(texts, truncation=True)["input_ids"]
        return embedder.embed(Ragged.from_lists(rows, np.uint32))

    def fresh() -> Callable[[list[str]], np.ndarray]:
        """An embedder remembers texts, so each run gets its own."""
        return functools.partial(ours, TextEmbedder(described, "cpu"))

    @torch.inference_mode()
    def loop(texts: list[str]) -> np.ndarray:
        batches = (texts[start : start + LOOP_BATCH] for start in range(0, len(texts), LOOP_BATCH))
        inputs = (tokenizer(batch, truncation=True, padding="max_length", return_tensors="pt") for batch in batches)
        return np.concatenate([model.get_text_features(**batch).pooler_output.numpy() for batch in inputs])

    def rate(run: Callable[[list[str]], np.ndarray], count: int) -> float:
        start = time.perf_counter()
        run(texts[:count])
        return count / (time.perf_counter() - start)

    difference = np.abs(fresh()(texts[:LOOP_BATCH]) - loop(texts[:LOOP_BATCH])).max()  # It warms both up, too.
    rates = np.array([(rate(fresh(), SENTENCES), rate(loop, LOOP_SENTENCES)) for _ in range(repeats)])
    tokens = np.mean([len(row) for row in tokenizer(texts, truncation=True)["input_ids"]])
    results.say(f"\nEmbed sentences of {tokens:.0f} tokens on average ({CORES} cores; median of {repeats})\n")
    for name, each in zip(("wdsprep", "a loop that pads to 77"), rates.T, strict=True):
        results.note(f"{name}: {np.median(each):.1f} rows a second ({each.min():.1f} to {each.max():.1f})")
    results.at_least("against the loop", np.median(rates[:, 0]) / np.median(rates[:, 1]), 2.5)
    results.note(f"the vectors differ by at most {difference:.1e}")
