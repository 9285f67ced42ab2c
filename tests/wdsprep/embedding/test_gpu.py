"""What only a real GPU shows: its arithmetic, its queue of copies, and its memory running out."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import wdsprep
from tests.support.encoders import reference_vectors, save_clip, sentence_vectors
from tests.support.gpu import needs_gpu
from tests.wdsprep.embedding.conftest import TEXTS, described, embed, flat_ids
from tests.wdsprep.embedding.test_images import CAPTIONS, PHOTOS, check_vectors, recipe_with
from tests.wdsprep.embedding.test_precision import lowest_cosine
from tests.wdsprep.support import samples_of
from wdsprep.embedding.embedders import TextEmbedder

pytestmark = needs_gpu
GPU = "cuda:0"
MANY_TEXTS = [f"{'word ' * (number % 60)}{number}" for number in range(3000)]


@pytest.mark.parametrize("kind", ["clip", "siglip", "bert"])
def test_both_precisions_give_the_models_own_vectors(request, kind):
    model = request.getfixturevalue(kind)
    expected = sentence_vectors(model, TEXTS) if kind == "bert" else reference_vectors(model, TEXTS)
    np.testing.assert_allclose(embed(model, device=GPU), expected, atol=2e-5)
    assert lowest_cosine(embed(model, precision="half", device=GPU), expected) >= 0.9999


def test_vectors_stay_right_while_threads_queue_work_far_ahead_of_the_gpu(clip):
    embedder, expected = TextEmbedder(described(clip), GPU), embed(clip, MANY_TEXTS)
    parts = [slice(start, start + 400) for start in range(0, len(MANY_TEXTS), 200)]
    requests = [flat_ids(embedder.model, MANY_TEXTS[part]) for part in parts]
    embedder.tower.register_forward_pre_hook(lambda *_: torch.cuda._sleep(10**8))
    with ThreadPoolExecutor(3) as threads:
        answers = list(threads.map(embedder.embed, requests))
    for part, vectors in zip(parts, answers, strict=True):
        np.testing.assert_allclose(vectors, expected[part], atol=2e-5)


def test_batches_shrink_to_the_memory_that_is_left(tmp_path):
    model = save_clip(tmp_path, intermediate_size=4096)  # A whole batch then needs over 500 MB.
    embedder = TextEmbedder(described(model), GPU)
    whole_budget, ids = embedder.budget, flat_ids(embedder.model, MANY_TEXTS)
    torch.cuda.empty_cache()
    allowed_bytes = torch.cuda.memory_reserved() + (200 << 20)
    torch.cuda.set_per_process_memory_fraction(allowed_bytes / torch.cuda.mem_get_info()[1])
    try:
        vectors = embedder.embed(ids)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert embedder.budget < whole_budget
    np.testing.assert_allclose(vectors, embed(model, MANY_TEXTS), atol=2e-5)


def test_a_write_embeds_texts_and_images_in_the_gpus_process_and_hints_at_half(tmp_path, clip, capfd):
    wdsprep.write(recipe_with(clip, tmp_path, PHOTOS, CAPTIONS, shuffle=False), tmp_path / "out", device=GPU)
    samples = samples_of(tmp_path / "out")
    assert [(each["caption"], each["photo"]) for each in samples] == list(zip(CAPTIONS, PHOTOS, strict=True))
    check_vectors(clip, samples, 2e-5)
    assert "set precision: half" in capfd.readouterr().err
