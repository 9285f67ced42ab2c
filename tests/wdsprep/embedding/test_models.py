import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from tests.support.encoders import TINY, clip_tokenizer, edit_json, reference_vectors, save_clip, save_siglip
from tests.wdsprep.embedding.conftest import MINILM, TEXTS, described, embed, minilm_vectors, tokenizer_in
from wdsprep.embedding.models import describe
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.recipe.schema import Embed


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_the_clip_stand_in_has_the_real_vocabulary():
    assert clip_tokenizer()("a photo of a cat")["input_ids"] == [49406, 320, 1125, 539, 320, 2368, 49407]


def test_clip_vectors_equal_those_of_the_whole_model(clip):
    assert_close(embed(clip), reference_vectors(clip, TEXTS))


def test_a_legacy_clip_pools_at_eos_even_when_an_added_token_has_a_higher_id(tmp_path):
    modern = save_clip(tmp_path / "modern", vocab_size=49409)
    tokenizer = transformers.AutoTokenizer.from_pretrained(modern)
    tokenizer.add_tokens(["<my-style>"])
    tokenizer.save_pretrained(modern)
    legacy = shutil.copytree(modern, tmp_path / "legacy")
    config = json.loads((legacy / "config.json").read_text())
    edit_json(legacy / "config.json", text_config=config["text_config"] | {"eos_token_id": 2})
    texts = ["a <my-style> photo", *TEXTS]
    assert_close(embed(legacy, texts), reference_vectors(modern, texts))


def test_a_clip_text_tower_saved_alone_gives_the_same_vectors(clip, tmp_path):
    transformers.CLIPTextModelWithProjection.from_pretrained(clip, projection_dim=24).save_pretrained(tmp_path)
    clip_tokenizer().save_pretrained(tmp_path)
    assert_close(embed(tmp_path), embed(clip))


def test_the_clip_of_sentence_transformers_is_a_plain_clip_in_a_subfolder(clip, tmp_path):
    shutil.copytree(clip, tmp_path / "0_CLIPModel")
    module = {"idx": 0, "name": "0", "path": "0_CLIPModel", "type": "sentence_transformers.models.CLIPModel"}
    (tmp_path / "modules.json").write_text(json.dumps([module]))
    assert_close(embed(tmp_path), reference_vectors(clip, TEXTS))
    assert described(tmp_path).record["kind"] == "clip"


def test_no_converted_copy_of_a_checkpoint_is_fetched(clip, monkeypatch):
    model_class, switches = transformers.CLIPTextModelWithProjection, []
    load = model_class.from_pretrained

    def watched(*arguments, **options):
        switches.append(os.environ.get("DISABLE_SAFETENSORS_CONVERSION"))
        return load(*arguments, **options)

    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(model_class, "from_pretrained", watched)
    embed(clip)
    assert switches == ["1"]


def test_siglip_is_padded_in_full_and_masked_only_where_its_tokenizer_masks(siglip, tmp_path):
    masked = save_siglip(tmp_path, inputs=["input_ids", "attention_mask"])
    assert_close(embed(siglip), reference_vectors(siglip, TEXTS))
    assert_close(embed(masked), reference_vectors(masked, TEXTS))
    assert np.abs(embed(siglip) - embed(masked)).max() > 0.01


def test_minilm_vectors_equal_the_recipe_on_its_card():
    assert_close(embed(MINILM), minilm_vectors(TEXTS))


def test_a_hub_model_is_pinned_to_a_commit_and_its_description_pickles():
    from huggingface_hub import hf_hub_download

    encoder = pickle.loads(pickle.dumps(described(MINILM)))
    assert encoder.record["revision"] == Path(hf_hub_download(MINILM, "config.json")).parent.name
    assert (encoder.width, encoder.max_tokens, encoder.record["pooling"]) == (384, 256, "mean")
    assert encoder.record["normalize"]


def sentence_model(folder, pooling, *more, model=None):
    torch.manual_seed(0)
    model = model or transformers.BertModel(transformers.BertConfig(**TINY), add_pooling_layer=False)
    model.eval().save_pretrained(folder)
    tokenizer_in(MINILM).save_pretrained(folder)
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, settings) in enumerate([("Pooling", pooling), *more], 1):
        modules.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        (folder / f"{index}_{kind}").mkdir()
        (folder / f"{index}_{kind}/config.json").write_text(json.dumps(settings))
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 20, "do_lower_case": true}')
    options = {"truncation": True, "max_length": 20, "split_special_tokens": True, "return_tensors": "pt"}
    with torch.no_grad():
        return [model(tokenizer_in(MINILM)(text, **options)["input_ids"])[0][0].numpy() for text in TEXTS]


def test_every_pooling_mode_ignores_padding(tmp_path):
    flags = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]
    states = sentence_model(tmp_path, {f"pooling_mode_{flag}": True for flag in flags})
    expected = [
        [s[0], s.max(0), s.mean(0), s.sum(0) / len(s) ** 0.5, np.average(s, 0, np.arange(1, len(s) + 1)), s[-1]]
        for s in states
    ]
    assert_close(embed(tmp_path), np.reshape(expected, (len(TEXTS), -1)))
    assert described(tmp_path).lower_case


def test_dense_and_normalize_modules_follow_a_t5_encoder(tmp_path):
    t5 = transformers.T5EncoderModel(transformers.T5Config(d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=2))
    dense = {"out_features": 5, "bias": True, "activation_function": "torch.nn.modules.activation.Tanh"}
    states = sentence_model(tmp_path, {"pooling_mode": "mean"}, ("Dense", dense), ("Normalize", {}), model=t5)
    weight, bias = torch.randn(5, 32) / 5, torch.randn(5)
    safetensors.torch.save_file({"linear.weight": weight, "linear.bias": bias}, tmp_path / "2_Dense/model.safetensors")
    expected = np.tanh(np.stack([s.mean(0) for s in states]) @ weight.numpy().T + bias.numpy())
    assert_close(embed(tmp_path), expected / np.linalg.norm(expected, axis=1, keepdims=True))


def test_a_module_that_we_do_not_run_is_refused(tmp_path):
    sentence_model(tmp_path, {"pooling_mode": "mean"}, ("LayerNorm", {}))
    with pytest.raises(RecipeError, match="Transformer, Pooling, LayerNorm"):
        described(tmp_path)


def test_a_default_prompt_is_not_silently_left_out(tmp_path):
    sentence_model(tmp_path, {"pooling_mode": "mean"})
    (tmp_path / "config_sentence_transformers.json").write_text(
        '{"prompts": {"q": "ask: "}, "default_prompt_name": "q"}'
    )
    with pytest.raises(RecipeError, match="'ask: ' before every text"):
        described(tmp_path)


def test_an_unknown_kind_is_refused(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(RecipeError, match=r"'bert'.*CLIP, SigLIP or sentence-transformers"):
        described(tmp_path)


@pytest.mark.parametrize("name", ["/no/such/model", "not a/valid/name"])
def test_a_missing_model_is_named(name):
    with pytest.raises(WdsprepError, match=f"{name} is no folder"):
        described(name)


def test_a_folder_without_a_tokenizer_is_refused(clip, tmp_path):
    folder = shutil.copytree(clip, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*", "vocab*", "merges*"))
    with pytest.raises(WdsprepError, match="tokenizer"):
        described(folder)


def test_a_checkpoint_without_its_projection_is_refused_and_not_filled_at_random(clip, tmp_path):
    transformers.CLIPTextModel.from_pretrained(clip).save_pretrained(tmp_path)
    clip_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(WdsprepError, match="would be random"):
        embed(tmp_path)


def test_cut_weights_are_a_clear_error(siglip, tmp_path):
    folder = shutil.copytree(siglip, tmp_path / "cut")
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(WdsprepError, match=r"weights of .* do not load"):
        embed(folder)


def test_the_fingerprint_follows_the_weights_and_not_the_name(siglip, tmp_path):
    copy = shutil.copytree(siglip, tmp_path / "copy")
    assert describe(Embed(model=str(copy))).fingerprint == described(siglip).fingerprint
    weights = bytearray((copy / "model.safetensors").read_bytes())
    weights[-1] ^= 1
    (copy / "model.safetensors").write_bytes(weights)
    assert describe(Embed(model=str(copy))).fingerprint != described(siglip).fingerprint


def test_descriptions_import_neither_torch_nor_transformers():
    code = "import sys, wdsprep.embedding.models; print({'torch', 'transformers'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
