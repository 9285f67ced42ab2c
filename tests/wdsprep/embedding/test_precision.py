import pydoc_data.topics

import numpy as np
import pytest
import torch

from tests.support.encoders import reference_vectors
from tests.support.gpu import DEVICES
from tests.support.images import cosines
from tests.support.real_models import SIGLIP, folder_or_skip
from tests.wdsprep.embedding.conftest import MINILM, TEXTS, copy_with_changed_weight, described, embed, flat_ids
from wdsprep.embedding.embedders import TextEmbedder
from wdsprep.errors import WdsprepError


def lowest_cosine(ours, expected):
    return cosines(ours, expected).min()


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


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_half_has_float16_weights_and_agrees_with_float32(request, kind):
    model = request.getfixturevalue(kind)
    embedder = TextEmbedder(described(model, "half"), "cpu")
    assert {weight.dtype for weight in embedder.tower.parameters()} == {torch.float16}
    assert lowest_cosine(embedder.embed(flat_ids(embedder.model, TEXTS)), embed(model)) >= 0.9999


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_that_overflows_float16_on_a_late_text_goes_on_in_bfloat16(clip, tmp_path, device):
    cat = torch.tensor([2368])
    name = "text_model.embeddings.token_embedding.weight"
    model = copy_with_changed_weight(clip, tmp_path, name, lambda table: table.index_copy(0, cat, table[cat] * 1e7))
    embedder = TextEmbedder(described(model, "half"), device)
    embedder.embed(flat_ids(embedder.model, ["Hi!"]))
    assert embedder.compute_dtype == "float16"
    assert lowest_cosine(embedder.embed(flat_ids(embedder.model, TEXTS)), reference_vectors(model, TEXTS)) >= 0.999
    assert embedder.compute_dtype == "bfloat16"


@pytest.mark.parametrize(
    ("scale", "options", "message"),
    [
        (1e7, {"dtype": "float16"}, r"not finite in float16\. Use dtype: float32"),
        (torch.nan, {}, r"not finite in float32\. Check its weights"),
        (torch.nan, {"precision": "half"}, r"not finite in bfloat16\. Check its weights"),
    ],
)
def test_a_vector_that_is_not_finite_is_never_stored(clip, tmp_path, scale, options, message):
    model = copy_with_changed_weight(clip, tmp_path, "text_projection.weight", lambda weight: weight * scale)
    with pytest.raises(WdsprepError, match=message):
        embed(model, **options)


def test_weights_that_are_not_numbers_are_refused_as_they_load(clip, tmp_path):
    model = copy_with_changed_weight(clip, tmp_path, "text_projection.weight", lambda weight: weight * torch.nan)
    with pytest.raises(WdsprepError, match="Check its weights"):
        TextEmbedder(described(model), "cpu")
