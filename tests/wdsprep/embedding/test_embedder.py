from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.support.encoders import reference_vectors
from tests.wdsprep.embedding.conftest import TEXTS, described, embed, flat_ids
from train_io.ragged import Ragged
from wdsprep.embedding.devices import Device, devices
from wdsprep.embedding.embedders import BATCHING, TextEmbedder
from wdsprep.errors import RecipeError, WdsprepError


@pytest.fixture
def machine(monkeypatch):
    def install(gpus, mps):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)

    return install


@pytest.mark.parametrize(
    ("gpus", "mps", "choice", "expected"),
    [
        (2, False, None, ["cuda:0", "cuda:1"]),
        (0, True, "auto", ["mps"]),
        (0, False, None, ["cpu"]),
        (2, False, "cpu", ["cpu"]),
        (2, False, "cuda", ["cuda:0", "cuda:1"]),
        (3, False, "cuda:2, cuda:0", ["cuda:2", "cuda:0"]),
    ],
)
def test_the_best_devices_are_the_default_and_a_choice_is_obeyed(machine, gpus, mps, choice, expected):
    machine(gpus, mps)
    assert devices(choice) == expected


@pytest.mark.parametrize(("gpus", "choice"), [(0, "cuda"), (1, "cuda:1"), (1, "mps"), (1, "gpu")])
def test_an_absent_device_is_an_error_that_lists_the_present_ones(machine, gpus, choice):
    machine(gpus, False)
    with pytest.raises(RecipeError, match=f"'{choice}', but this machine has .*cpu"):
        devices(choice)


def watched(model, watch, **options):
    embedder = TextEmbedder(described(model, **options), "cpu")
    embedder.tower.register_forward_pre_hook(lambda _, inputs: watch(*inputs))
    return embedder


def test_each_distinct_text_runs_once_with_little_padding_within_the_budget(clip):
    texts = [f"{'word ' * (number % 60)}{number}" for number in range(150)] * 3
    batches = []
    embedder = watched(clip, lambda ids, mask: batches.append(ids))
    ids = flat_ids(embedder.model, texts)
    vectors = embedder.embed(ids)
    assert sum(map(len, batches)) == 150
    assert max(batch.numel() for batch in batches) <= embedder.budget
    assert ids.lengths[:150].sum() > 0.85 * sum(batch.numel() for batch in batches)
    np.testing.assert_allclose(vectors, np.tile(reference_vectors(clip, texts[:150]), (3, 1)), atol=2e-5)


def test_a_text_runs_once_although_several_threads_ask_for_it(clip):
    texts, sizes = [f"photo number {number}" for number in range(60)], []
    embedder = watched(clip, lambda ids, mask: sizes.append(len(ids)))
    requests = [flat_ids(embedder.model, texts[start : start + 40]) for start in (0, 10, 20)]
    with ThreadPoolExecutor(3) as threads:
        answers = list(threads.map(embedder.embed, requests))
    assert sum(sizes) == 60
    expected = embed(clip, texts)
    np.testing.assert_allclose(answers, [expected[:40], expected[10:50], expected[20:]], atol=2e-5)


def test_vectors_stay_right_when_the_memory_of_texts_fills_up_or_is_too_small(clip, monkeypatch):
    texts = [f"photo number {number % 23}" for number in range(60)]
    expected = embed(clip, texts)
    monkeypatch.setattr("wdsprep.embedding.embedders._REMEMBERED_TEXTS", 10)
    embedder = TextEmbedder(described(clip), "cpu")
    for rows in (slice(0, 6), slice(3, 7), slice(5, 13), slice(10, 60), slice(0, 30)):
        vectors = embedder.embed(flat_ids(embedder.model, texts[rows]))
        np.testing.assert_allclose(vectors, expected[rows], atol=2e-5)


def test_the_batches_for_a_gpu_are_few_and_give_the_same_vectors(clip):
    texts, batches = [f"{'word ' * (number % 60)}{number}" for number in range(300)], []
    expected = embed(clip, texts)
    embedder = watched(clip, lambda ids, mask: batches.append(ids))
    embedder.budget, embedder.free_padding = BATCHING["cuda"]
    np.testing.assert_allclose(embedder.embed(flat_ids(embedder.model, texts)), expected, atol=2e-5)
    assert len(batches) == 2


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA"), RuntimeError("MPS backend out of memory")])
def test_a_batch_that_runs_out_of_memory_is_halved_and_loses_no_row(clip, error):
    texts, sizes = [f"photo number {number}" for number in range(10, 50)], []

    def room_for_six(ids, mask):
        sizes.append(len(ids))
        if len(ids) > 6:
            raise error

    embedder = watched(clip, room_for_six)
    np.testing.assert_allclose(embedder.embed(flat_ids(embedder.model, texts)), embed(clip, texts), atol=2e-5)
    assert sizes == [40, 20, 10] + [5] * 8


def test_no_room_for_one_text_is_a_clear_error_and_leaves_no_false_memory(clip):
    errors = [torch.OutOfMemoryError]

    def full_once(ids, mask):
        if errors:
            raise errors.pop()

    embedder = watched(clip, full_once)
    with pytest.raises(WdsprepError, match="no memory left for one text"):
        embedder.embed(flat_ids(embedder.model, TEXTS))
    np.testing.assert_allclose(embedder.embed(flat_ids(embedder.model, TEXTS)), embed(clip), atol=2e-5)


def test_a_gpu_too_full_to_start_on_is_a_clear_error(clip, monkeypatch):
    def full(device):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(torch.cuda, "set_device", full)
    with pytest.raises(WdsprepError, match="cuda:1 has no memory left"):
        TextEmbedder(described(clip), "cuda:1")


def test_a_gpu_is_not_allowed_to_round_float32_to_tf32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "Stream", object)
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cuda.matmul.allow_tf32 = True  # As TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1 does.
    Device("cuda:0")
    assert not torch.backends.cudnn.allow_tf32
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize(("kind", "reads"), [("clip", 0), ("siglip", 0), ("bert", 1)])
def test_the_host_reads_no_value_of_a_batch_but_whether_it_has_padding(request, kind, reads):
    """Each read makes the host wait for a GPU. transformers makes one for a model that gets a mask."""
    embedder = TextEmbedder(described(request.getfixturevalue(kind)), "cpu")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        embedder.embed(flat_ids(embedder.model, ["one batch"]))
    names = [event.name for event in profile.events()]
    assert names.count("aten::_local_scalar_dense") + names.count("aten::nonzero") == reads


def test_normalize_and_dtype_apply_to_the_projected_vector(clip):
    plain, small = embed(clip), embed(clip, normalize=True, dtype="float16")
    assert (plain.dtype, small.dtype) == (np.float32, np.float16)
    np.testing.assert_allclose(small, plain / np.linalg.norm(plain, axis=1, keepdims=True), atol=1e-3)


def test_only_the_text_tower_is_loaded_and_no_rows_give_no_vectors(clip):
    embedder = TextEmbedder(described(clip), "cpu")
    assert not [name for name in embedder.tower.state_dict() if "vis" in name]
    assert embedder.embed(Ragged.from_lists([], np.uint16)).shape == (0, 24)


def test_an_id_beyond_the_models_table_is_a_clear_error(siglip):
    with pytest.raises(WdsprepError, match="id 300, but the model has only 300"):
        TextEmbedder(described(siglip), "cpu").embed(Ragged.single(np.array([300, 1])))
