import functools

import numpy as np
import pytest

from tests.support.encoders import save_clip, save_siglip
from train_io.ragged import Ragged
from wdsprep.embedding.models import describe
from wdsprep.recipe.schema import Embed

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "a photo of a cat",
    "Hi!",
    "Café ☕ 東京 &amp; NAÏVE  spacing",
    "It says <|endoftext|> and </s> and [SEP] and then goes on",
    "a photo of a cat",
    "far too many words, " * 90,
    "Two dogs run across the wet sand towards a red ball.",
]


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    return save_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    return save_siglip(tmp_path_factory.mktemp("siglip"))


def described(model, precision="float32"):
    return _described(str(model), precision)


@functools.cache
def _described(model, precision):
    return describe(Embed(model=model, precision=precision))


@functools.cache
def tokenizer_in(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def flat_ids(encoder, texts):
    tokenizer = tokenizer_in(encoder.tokenizer)
    rows = tokenizer(texts, truncation=True, max_length=encoder.max_tokens, split_special_tokens=True)["input_ids"]
    return Ragged.from_lists(rows, np.uint32)


def embed(model, texts=TEXTS, precision="float32", **options):
    from wdsprep.embedding.embedder import Embedder

    encoder = described(model, precision=precision)
    return Embedder(encoder, "cpu").embed(flat_ids(encoder, texts), **options)


def minilm_vectors(texts):
    """The recipe on the model's card: the mean over the tokens, at unit length."""
    import torch
    from transformers import AutoModel

    model, tokenizer = AutoModel.from_pretrained(MINILM), tokenizer_in(MINILM)
    options = {"truncation": True, "max_length": 256, "split_special_tokens": True, "return_tensors": "pt"}
    with torch.no_grad():
        means = torch.stack([model(**tokenizer(text, **options)).last_hidden_state[0].mean(0) for text in texts])
    return (means / means.norm(dim=1, keepdim=True)).numpy()
