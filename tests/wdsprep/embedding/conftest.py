import shutil

import numpy as np
import pytest
import safetensors.torch

from tests.support.encoders import TINY, save_clip, save_sentence_transformer, save_siglip
from tests.support.images import with_image_processor
from tests.workflows.support import GPT2, save_rows, tokenizer_of
from train_io.ragged import Ragged
from wdsprep.embedding.text_models import describe_text_model
from wdsprep.fields.embedding import TextEmbeddingField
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
    return with_image_processor(save_clip(tmp_path_factory.mktemp("clip")))


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    return with_image_processor(save_siglip(tmp_path_factory.mktemp("siglip")))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling

    pooling = Pooling(TINY["hidden_size"], Pooling.POOLING_MODES)
    return str(save_sentence_transformer(tmp_path_factory.mktemp("bert"), pooling, Normalize()))


def recipe(folder, rows, **keys):
    source = {"files": save_rows(folder / "rows.jsonl", rows)}
    sequence = {"mode": "pad", "length": 16, "overflow": "truncate"}
    return {"tokenizer": GPT2, "sources": {"rows": source}, "sequence": sequence, **keys}


def described(model, precision="float32"):
    return describe_text_model(Embed(model=str(model), precision=precision))


def flat_ids(model, texts):
    """The input of an embedder, for a described model."""
    tokenizer = tokenizer_of(model.files.transformer_folder)
    rows = tokenizer(texts, truncation=True, max_length=model.max_tokens, split_special_tokens=True)["input_ids"]
    return Ragged.from_lists(rows, np.uint32)


def embed(model, texts=TEXTS, precision="float32", device="cpu", **options):
    """The steps of a write from texts to vectors, without the rest."""
    field = TextEmbeddingField("vector", Embed(model=str(model), precision=precision))
    inputs = field.model_inputs({field.key: Ragged.from_texts(texts)})
    return field.load(device).embed(inputs.values, **options)


def copy_with_changed_weight(model, folder, name, change):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    weights = safetensors.torch.load_file(f"{model}/model.safetensors")
    safetensors.torch.save_file(weights | {name: change(weights[name])}, folder / "model.safetensors")
    return folder
