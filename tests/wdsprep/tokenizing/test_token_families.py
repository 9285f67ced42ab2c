"""Each family on the allow-list, with a tiny vocabulary. compare_tokenizers.py does the same at full size."""

import functools
import itertools
import json
import random

import numpy as np
import pytest

from tests.compare_tokenizers import awkward_texts, differences, unicode_texts
from tests.support.families import FAMILIES, byte_level_steps, save_trained
from tests.support.real_models import folder_or_skip
from tests.wdsprep.support import GEMMA, GPT2, auto, column, flat, ids_of, sentences, write
from tests.wdsprep.tokenizing.test_tokens import HARD
from train_io.ragged import Ragged
from wdsprep.tokenizing import allow_list, checks
from wdsprep.tokenizing.backend import BackendError, Reference
from wdsprep.tokenizing.gigatoken import Gigatoken
from wdsprep.tokenizing.guard import GuardedGigatoken
from wdsprep.tokenizing.pipeline_json import load_tokenizer
from wdsprep.tokenizing.resolve import resolve_tokenizer

LLAMA_2 = [name for name in FAMILIES if name.startswith("Llama 2")]
LONG = "\n".join([*sentences(200), "1234567" * 700, "東京で寿司を食べた。" * 500, "CamelCase/path's <think>  " * 200])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def folder_of(name):
        texts = HARD * 5 + sentences(200) + awkward_texts(300)
        return str(save_trained(tmp_path_factory.mktemp("family"), FAMILIES[name], texts, vocab_size=1500))

    return folder_of


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_agrees_with_auto_tokenizer_on_hard_text(trained, name):
    texts = ["", *HARD, *sentences(100, seed=1), *awkward_texts(1000)]
    assert differences(trained(name), texts) == differences(trained(name), texts, parse_specials=True) == []


@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_long_documents_are_cut_without_changing_an_id(trained, monkeypatch, name):
    monkeypatch.setattr("wdsprep.tokenizing.seams.PIECE_CHARS", 3000)
    assert differences(trained(name), ["before", LONG, f" {LONG}", "after"]) == []


@pytest.mark.parametrize("name", FAMILIES)
def test_the_reference_is_loaded_exactly_as_auto_tokenizer_built_it(trained, name):
    built = resolve_tokenizer(trained(name)).json
    assert load_tokenizer(built).to_str() == built


@pytest.mark.parametrize("name", FAMILIES)
def test_text_with_control_tokens_stays_on_the_fast_path(trained, monkeypatch, name):
    texts = [f"<|x|>user\n{text}<|endoftext|><|x|>answer<think> {text}!" for text in sentences(50, longest=3)]
    texts = [text.replace("\n<", "<") for text in texts] + ["no control token", " a space first"]
    backend, compared = GuardedGigatoken(resolve_tokenizer(trained(name)), True), []
    monkeypatch.setattr(checks.SpotCheck, "wrong_row", lambda *arguments: None)
    monkeypatch.setattr(Reference, "encode_text", lambda self, text: compared.append(text) or [])
    expected = ids_of(texts, trained(name), add_special_tokens=False, split_special_tokens=False)
    assert backend.encode(Ragged.from_texts(texts)).values.tolist() == flat(expected)
    assert compared == []


@pytest.mark.parametrize("name", LLAMA_2)
@pytest.mark.parametrize("wrong", [["▁river"], [], ["▁stone", "▁"], ["▁stone", "<0x41>"]], ids=str)
def test_the_checksum_of_a_vocabulary_of_characters_catches_one_wrong_token(trained, monkeypatch, name, wrong):
    honest, id_of = Gigatoken.encode, auto(trained(name)).get_vocab()

    def lying(self, texts):
        ids = honest(self, texts).values.tolist()
        at = ids.index(id_of["▁stone"])
        return Ragged.from_lists([[*ids[:at], *(id_of[token] for token in wrong), *ids[at + 1 :]]], np.uint32)

    monkeypatch.setattr(Gigatoken, "encode", lying)
    monkeypatch.setattr(checks.SpotCheck, "wrong_row", lambda *arguments: None)
    with pytest.raises(BackendError, match="ids differ"):
        GuardedGigatoken(resolve_tokenizer(trained(name)), False).encode(Ragged.from_texts(["under the stone over"]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss", "Tekken", "DeepSeek V3"])
def test_characters_that_unicode_17_changed_get_the_references_ids(tmp_path, name):
    """Every pair of bytes is a token here, so a split in another place changes the ids."""
    from tokenizers import models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = list(itertools.product(alphabet, repeat=2))
    random.Random(0).shuffle(merges)
    vocabulary = {token: id_ for id_, token in enumerate([*alphabet, *map("".join, merges)])}
    steps = byte_level_steps(FAMILIES[name], models.BPE(vocabulary, merges))
    PreTrainedTokenizerFast(tokenizer_object=steps).save_pretrained(tmp_path)
    assert differences(str(tmp_path), unicode_texts([*range(0x280, 0x2C0), 0x20C1, *range(0x1FA50, 0x1FAFF)])) == []


@pytest.mark.parametrize("name", ["gpt-oss", "Llama 2", pytest.param(GEMMA, marks=pytest.mark.slow)])
def test_a_write_takes_the_fast_path(trained, tmp_path, name):
    folder = folder_or_skip(name, with_weights=False) if name == GEMMA else trained(name)
    assert write(tmp_path, [*HARD, LONG], length=10**5, tokenizer=folder).tokenizer["backend"] == "gigatoken"
    assert column(tmp_path / "out") == ids_of([*HARD, LONG], folder)


def test_a_shape_that_was_never_compared_is_refused(trained):
    deepseek, llama = (json.loads(resolve_tokenizer(trained(name)).json) for name in ("DeepSeek V3", "Llama 2"))
    del deepseek["pre_tokenizer"]["pretokenizers"][0]
    llama["normalizer"] = {"type": "Lowercase"}
    assert "pre-tokenizer is not on the allow-list" in allow_list.objection(deepseek)
    assert "normalizer and pre-tokenizer are not on the allow-list" in allow_list.objection(llama)


def test_an_option_of_bpe_that_keeps_it_off_the_fast_path_is_named():
    pipeline = json.loads(resolve_tokenizer(GPT2).json)
    pipeline["model"]["end_of_word_suffix"] = "</w>"
    assert allow_list.objection(pipeline) == "its BPE has the option end_of_word_suffix"
