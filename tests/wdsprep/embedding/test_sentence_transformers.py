"""Folders of sentence-transformers, against `SentenceTransformer.encode` of each text alone."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize, Pooling, Transformer
from torch.nn import GELU
from transformers import AutoTokenizer, Qwen3Config, Qwen3Model

from tests.support.encoders import TINY, edit_json, save_sentence_transformer, sentence_vectors
from tests.support.images import cosines
from tests.wdsprep.embedding.conftest import MINILM, TEXTS, described, embed, recipe
from tests.workflows.support import GPT2, Written
from wdsprep import RecipeError, WdsprepError

pytestmark = pytest.mark.usefixtures("devices_in_threads")

OVERALL, SETTINGS = "config_sentence_transformers.json", "sentence_bert_config.json"
CASED_TEXTS = [*TEXTS, "ΟΔΟΣ AND Οδός", "  spaces around  "]
WIDTH = TINY["hidden_size"]


def in_the_first_layout(folder):
    """As the library's early releases saved a model, and as most models on the Hub are."""
    model = save_sentence_transformer(folder / "0_Transformer", Pooling(WIDTH))
    (model / SETTINGS).write_text('{"max_seq_length": 20, "do_lower_case": true}')
    flags = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False, "pooling_mode_max_tokens": True}
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": WIDTH, **flags}))
    modules = [
        {"idx": index, "name": str(index), "path": f"{index}_{name}", "type": f"sentence_transformers.models.{name}"}
        for index, name in enumerate(["Transformer", "Pooling", "Normalize"])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    return folder


def like_qwen3(folder):
    """A decoder that pools its last token and has no settings file. Its tokenizer pads left and has a chat template."""
    tokenizer = AutoTokenizer.from_pretrained(GPT2, padding_side="left", pad_token="<|endoftext|>", add_eos_token=True)
    tokenizer.chat_template = "{% for message in messages %}user: {{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "num_key_value_heads": 1, "head_dim": 8, "max_position_embeddings": 64}
    Qwen3Model(Qwen3Config(**TINY, **sizes)).save_pretrained(folder)
    modules = [Transformer(str(folder)), Pooling(WIDTH, "lasttoken"), Normalize()]
    SentenceTransformer(modules=modules, device="cpu").save(str(folder), create_model_card=False)
    (folder / SETTINGS).unlink()
    return folder


def edited(file, **changes):
    def save(folder):
        edit_json(save_sentence_transformer(folder, Pooling(WIDTH)) / file, **changes)
        return folder

    return save


ASKING = {"prompts": {"query": "ask: "}, "default_prompt_name": "query"}


def saver(*modules, **options):
    return lambda folder: save_sentence_transformer(folder, *modules, **options)


torch.manual_seed(0)
FOLDERS = {
    "every_pooling": saver(Pooling(WIDTH, Pooling.POOLING_MODES)),
    "dense_after_t5": saver(Pooling(WIDTH), Dense(WIDTH, 5), Normalize(), t5=True),
    "two_dense": saver(Pooling(WIDTH), Dense(WIDTH, 9, False, GELU()), Normalize(), Dense(9, 7, use_residual=True)),
    "unused_prompt": saver(Pooling(WIDTH), prompts=ASKING["prompts"]),
    "default_prompt": saver(Pooling(WIDTH), **ASKING),
    "unpooled_prompt": saver(Pooling(WIDTH, include_prompt=False), **ASKING),
    "truncated": saver(Pooling(WIDTH), Normalize(), truncate_dim=6),
    "first_layout": in_the_first_layout,
    "like_qwen3": like_qwen3,
    "misstated_width": edited("1_Pooling/config.json", embedding_dimension=WIDTH // 2),
    "with_arguments": edited(
        SETTINGS,
        max_seq_length=30,
        model_args={"add_pooling_layer": False, "attn_implementation": "eager", "trust_remote_code": True},
        tokenizer_args={"model_max_length": 12, "padding_side": "left"},
        config_args={},
    ),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: str(save(tmp_path_factory.mktemp(name))) for name, save in FOLDERS.items()} | {"minilm": MINILM}


@pytest.fixture(scope="module")
def written(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("written")
    rows = [{"text": text} for text in CASED_TEXTS]
    return Written(recipe(folder, rows, embed=models, keep={"text": "{text}"}), folder / "out", {})


@pytest.fixture
def copy(models, tmp_path):
    """Of a model with a Dense module, to be edited."""
    return shutil.copytree(models["two_dense"], tmp_path / "copy")


@pytest.mark.parametrize("name", [*FOLDERS, "minilm"])
def test_vectors_equal_those_of_encode(written, models, name):
    rows = written.rows()
    assert len(rows) == len(CASED_TEXTS)
    expected = sentence_vectors(models[name], [row["text"] for row in rows])
    np.testing.assert_allclose([row[name] for row in rows], expected, atol=2e-5)


def test_the_manifest_has_each_models_pooling_limit_and_whether_it_normalizes(written):
    recorded = {
        name: (model["pooling"], model["max_tokens"], model["normalize"])
        for name, model in written.manifest.models.items()
    }
    assert recorded["minilm"] == ("mean", 256, True)
    assert recorded["first_layout"] == ("cls+max", 20, True)
    assert recorded["truncated"] == recorded["two_dense"] == ("mean", 40, False)


def test_a_hub_model_is_pinned_to_a_commit(written):
    from huggingface_hub import hf_hub_download

    assert f"/snapshots/{written.manifest.models['minilm']['revision']}/" in hf_hub_download(MINILM, "config.json")


@pytest.mark.parametrize("name", ["every_pooling", "two_dense"])
def test_half_agrees_with_float32(models, name):
    half, full = embed(models[name], precision="half"), embed(models[name])
    assert cosines(half, full).min() >= 0.9999
    assert np.abs(half - full).max() > 2e-5


def test_t5_starts_in_bfloat16_and_still_gives_unit_vectors(models):
    model = models["dense_after_t5"]
    half = embed(model, precision="half")
    assert described(model, "half").compute_dtype == "bfloat16"
    assert cosines(half, sentence_vectors(model, TEXTS)).min() >= 0.999
    np.testing.assert_allclose(np.linalg.norm(half, axis=1), 1, atol=1e-6)


def test_the_recipe_decides_the_precision_and_the_device_the_attention(models, copy):
    edit_json(copy / SETTINGS, model_args={"torch_dtype": "bfloat16", "attn_implementation": "flash_attention_2"})
    np.testing.assert_allclose(embed(copy), sentence_vectors(models["two_dense"], TEXTS), atol=2e-5)


def test_vectors_of_another_width_than_the_settings_give_are_not_cut_to_fit(tmp_path):
    on_tokens = Dense(WIDTH, 5, module_input_name="token_embeddings")
    with pytest.raises(RecipeError, match=f"its vectors have {WIDTH} values, and its settings say 5"):
        embed(save_sentence_transformer(tmp_path, Pooling(WIDTH), on_tokens))


def test_a_missing_weight_is_refused_and_not_filled_at_random_unless_it_is_berts_pooler(copy):
    def remove(prefix):
        weights = safetensors.torch.load((copy / "model.safetensors").read_bytes())
        kept = {name: value for name, value in weights.items() if not name.startswith(prefix)}
        (copy / "model.safetensors").unlink()
        safetensors.torch.save_file(kept, copy / "model.safetensors")

    expected = sentence_vectors(str(copy), TEXTS)
    remove("pooler.")
    np.testing.assert_allclose(embed(copy), expected, atol=2e-5)
    remove("encoder.layer.1.output.dense.weight")
    with pytest.raises(WdsprepError, match=r"such as encoder.layer.1.output.dense.weight; they would be random"):
        embed(copy)


def test_a_dense_module_without_its_weights_is_a_clear_error(copy):
    (copy / "2_Dense/model.safetensors").unlink()
    with pytest.raises(WdsprepError, match=r"weights of .* do not load"):
        embed(copy)


def test_a_module_of_another_kind_is_refused(tmp_path):
    with pytest.raises(RecipeError, match="Transformer, Pooling, LayerNorm"):
        described(save_sentence_transformer(tmp_path, Pooling(WIDTH), LayerNorm(WIDTH)))


@pytest.mark.parametrize(
    ("file", "changes", "reason"),
    [
        ("2_Dense/config.json", {"activation_function": "own.Swish"}, "custom activation own.Swish"),
        (SETTINGS, {"model_args": {"weights_only": False}}, "sets model_args.weights_only"),
        (SETTINGS, {"tokenizer_args": {"add_prefix_space": True}}, "sets tokenizer_args.add_prefix_space"),
        (SETTINGS, {"processing_kwargs": {"text": {"max_length": 8}}}, "sets processing_kwargs"),
        (SETTINGS, {"modality_config": {"message": {"method": "forward"}}}, "chat template"),
        (SETTINGS, {"transformer_task": "fill-mask"}, "fill-mask"),
        (OVERALL, {"model_type": "CrossEncoder"}, "it is a CrossEncoder"),
    ],
)
def test_settings_that_would_give_other_vectors_than_encode_or_run_code_are_refused(copy, file, changes, reason):
    edit_json(copy / file, **changes)
    with pytest.raises(RecipeError, match=reason):
        described(copy)


def test_no_code_in_a_models_folder_is_run(copy):
    (copy / "own.py").write_text(f"open({str(copy / 'ran')!r}, 'w')")
    edit_json(copy / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})
    embed(copy)
    modules = json.loads((copy / "modules.json").read_text())
    modules[1]["type"] = "own.Pooling"
    (copy / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(RecipeError, match=r"own\.Pooling is custom code"):
        embed(copy)
    assert not (copy / "ran").exists()


def test_planning_needs_no_weights(copy):
    for weights in list(copy.rglob("*.safetensors")):
        weights.unlink()
    assert described(copy).width == 7
