import pydoc_data.topics
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from tests.support.encoders import reference_vectors
from tests.support.gpu import DEVICES
from tests.support.images import cosines
from tests.support.real_models import SIGLIP, folder_or_skip
from tests.wdsprep.embedding.conftest import MINILM, TEXTS, described, embed, flat_ids
from tests.wdsprep.embedding.test_models import sentence_model
from wdsprep.embedding.embedder import Embedder
from wdsprep.embedding.files import ModelFiles
from wdsprep.embedding.towers import load_tower
from wdsprep.errors import WdsprepError


def lowest_cosine(ours, expected):
    return cosines(ours, expected).min()


def half_with_changed_weight(model, folder, name, change):
    """The encoder of a copy of the model. Describing that anew would load its tokenizer."""
    weights = safetensors.torch.load_file(f"{model}/model.safetensors")
    safetensors.torch.save_file(weights | {name: change(weights[name])}, folder / "model.safetensors")
    shutil.copy(f"{model}/config.json", folder)
    return replace(described(model, "half"), files=ModelFiles(str(folder), None, str(folder)))


@pytest.mark.slow
@pytest.mark.parametrize("name", [MINILM, SIGLIP])
def test_half_keeps_a_cosine_of_0_999_to_float32_on_real_models(name):
    model = folder_or_skip(name) if name == SIGLIP else name
    paragraphs = pydoc_data.topics.topics["specialnames"].split("\n\n")
    texts = TEXTS + paragraphs[:57]
    half, full = embed(model, texts, "half"), embed(model, texts)
    print(f"lowest cosine: {lowest_cosine(half.astype(float), full.astype(float)):.9f}")
    assert lowest_cosine(half, full) >= 0.999
    assert np.abs(half - full).max() > 2e-5
    if name == SIGLIP:
        np.testing.assert_allclose(full[:3], reference_vectors(model, texts[:3]), atol=2e-5)


def test_half_rounds_as_float16_does_and_stores_float32(clip):
    half = embed(clip, precision="half")
    assert half.dtype == np.float32
    np.testing.assert_array_equal(half, half.astype(np.float16))
    assert lowest_cosine(half, embed(clip)) >= 0.9999


@pytest.mark.parametrize("kind", ["clip", "siglip", "sentence-transformers"])
def test_the_tower_for_a_gpu_has_float16_weights_and_agrees_with_float32(kind, clip, siglip, tmp_path):
    model = {"clip": clip, "siglip": siglip}.get(kind, tmp_path)
    if model == tmp_path:
        sentence_model(tmp_path, {"pooling_mode": ["weightedmean", "max"]})
    embedder = Embedder(described(model, precision="half"), "cpu")
    embedder.tower = load_tower(embedder.encoder, embedder.arithmetic, "cuda")
    assert {weight.dtype for weight in embedder.tower.parameters()} == {torch.float16}
    assert lowest_cosine(embedder.embed(flat_ids(embedder.encoder, TEXTS)), embed(model)) >= 0.9999


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_that_overflows_float16_on_a_late_text_goes_on_in_bfloat16(clip, tmp_path, device):
    cat = torch.tensor([2368])
    name = "text_model.embeddings.token_embedding.weight"
    encoder = half_with_changed_weight(clip, tmp_path, name, lambda table: table.index_copy(0, cat, table[cat] * 1e7))
    embedder, exact = Embedder(encoder, device), Embedder(replace(encoder, arithmetic="float32"), "cpu")
    embedder.embed(flat_ids(embedder.encoder, ["Hi!"]))
    assert embedder.arithmetic == "float16"
    ids = flat_ids(encoder, TEXTS)
    assert lowest_cosine(embedder.embed(ids), exact.embed(ids)) >= 0.999
    assert embedder.arithmetic == "bfloat16"


def test_t5_starts_in_bfloat16(tmp_path):
    t5 = transformers.T5EncoderModel(transformers.T5Config(d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=2))
    means = np.stack([states.mean(0) for states in sentence_model(tmp_path, {"pooling_mode": "mean"}, model=t5)])
    assert described(tmp_path, precision="half").arithmetic == "bfloat16"
    assert lowest_cosine(embed(tmp_path, precision="half"), means) >= 0.999


def test_weights_that_are_not_numbers_are_refused_as_they_load(clip, tmp_path):
    encoder = half_with_changed_weight(clip, tmp_path, "text_projection.weight", lambda weight: weight * torch.nan)
    with pytest.raises(WdsprepError, match=r"not finite in bfloat16\. Check its weights"):
        Embedder(encoder, "cpu")
