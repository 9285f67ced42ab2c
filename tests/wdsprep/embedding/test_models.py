import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import transformers

from tests.support.encoders import ALL_MERGES, clip_tokenizer, edit_json, reference_vectors, save_clip, save_siglip
from tests.wdsprep.embedding.conftest import TEXTS, described, embed
from wdsprep.errors import RecipeError, WdsprepError


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_with_all_merges_the_clip_stand_in_has_the_real_vocabulary():
    assert clip_tokenizer(ALL_MERGES)("a photo of a cat")["input_ids"] == [49406, 320, 1125, 539, 320, 2368, 49407]


def test_clip_vectors_equal_those_of_the_whole_model(clip):
    assert_close(embed(clip), reference_vectors(clip, TEXTS))


def test_a_legacy_clip_pools_at_eos_even_when_an_added_token_has_a_higher_id(tmp_path):
    modern = save_clip(tmp_path / "modern", vocab_size=len(clip_tokenizer()) + 1)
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


def test_transformers_is_told_to_fetch_no_converted_copy_of_a_checkpoint(clip):
    os.environ.pop("DISABLE_SAFETENSORS_CONVERSION", None)
    embed(clip)
    assert os.environ["DISABLE_SAFETENSORS_CONVERSION"] == "1"


def test_siglip_is_padded_in_full_and_masked_only_where_its_tokenizer_masks(siglip, tmp_path):
    masked = save_siglip(tmp_path, inputs=["input_ids", "attention_mask"])
    assert_close(embed(siglip), reference_vectors(siglip, TEXTS))
    assert_close(embed(masked), reference_vectors(masked, TEXTS))
    assert np.abs(embed(siglip) - embed(masked)).max() > 0.01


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
    assert described(copy).fingerprint == described(siglip).fingerprint
    weights = bytearray((copy / "model.safetensors").read_bytes())
    weights[-1] ^= 1
    (copy / "model.safetensors").write_bytes(weights)
    assert described(copy).fingerprint != described(siglip).fingerprint


def test_a_write_without_embed_imports_no_models_library():
    libraries = "{'torch', 'transformers', 'sentence_transformers', 'scipy', 'sklearn'}"
    code = f"import sys, wdsprep.commands.write; print({libraries} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
