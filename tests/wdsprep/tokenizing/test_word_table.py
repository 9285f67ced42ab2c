"""The back end for tokenizers that work word by word. compare_tokenizers.py compares it at full size."""

import io
import itertools
import json
import random
import sys

import numpy as np
import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import AddedToken, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import wdsprep
from tests.compare_tokenizers import awkward_texts, differences, unicode_texts
from tests.support.encoders import clip_tokenizer, reference_vectors, save_clip
from tests.support.real_models import ALBERT, folder_or_skip
from tests.wdsprep.layers.support import stored, write_layer
from tests.wdsprep.support import BERT, T5, XLMR, auto, column, flat, ids_of, jsonl, sentences, write
from tests.wdsprep.tokenizing.test_tokens import HARD
from train_io.ragged import Ragged
from wdsprep.tokenizing import checks, independent_words, word_table
from wdsprep.tokenizing.backend import BackendError, Reference, _build_once
from wdsprep.tokenizing.resolve import resolve_tokenizer
from wdsprep.tokenizing.word_table import WordTable

# A form feed that BERT deletes; accents that form a grapheme with the space before them; a sign that takes the next.
JOINERS = ["", " ", "\n", "end \r\n", "one\x0cword one\x0bword", "a \u0341\u0301b\n\u0341\u0301", "\u0600 a", ""]


@pytest.fixture(autouse=True)
def empty_tables():
    _build_once.cache_clear()
    yield
    _build_once.cache_clear()


def saved(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    return str(folder)


def edited(name, folder, **steps):
    """With other steps, which AutoTokenizer then leaves as they are."""
    rust = AutoTokenizer.from_pretrained(name).backend_tokenizer
    for key, step in steps.items():
        setattr(rust, key, step)
    return saved(PreTrainedTokenizerFast(tokenizer_object=rust, eos_token="</s>"), folder)


@pytest.mark.parametrize("name", [BERT, T5, XLMR, ALBERT, "CLIP"])
def test_each_pipeline_agrees_with_auto_tokenizer_on_hard_text(tmp_path, monkeypatch, name):
    monkeypatch.setattr("wdsprep.tokenizing.seams.PIECE_CHARS", 3000)
    folder = saved(clip_tokenizer(), tmp_path) if name == "CLIP" else folder_or_skip(name, with_weights=False)
    long = "\n".join(sentences(300))
    texts = [*JOINERS, *HARD, long, *awkward_texts(3000), *unicode_texts(range(0x380)), *JOINERS]
    assert WordTable.objection(resolve_tokenizer(folder)) is None
    assert differences(folder, texts) == differences(folder, texts, parse_specials=True) == []


def test_every_option_of_berts_normalizer_leaves_words_independent():
    backend = WordTable(resolve_tokenizer(BERT), False)
    texts, rust = [*JOINERS, *HARD, *awkward_texts(500)], backend._reference.rust
    for options in itertools.product((False, True), repeat=4):
        rust.normalizer = normalizers.BertNormalizer(*options)
        backend._table.clear()
        expected = [row.ids for row in rust.encode_batch(texts, add_special_tokens=False)]
        assert backend.encode(Ragged.from_texts(texts)).values.tolist() == flat(expected)


@pytest.mark.parametrize("texts", [[], [""], ["", ""], [" "], ["\x00"]], ids=repr)
def test_a_batch_without_ids_keeps_its_rows(texts):
    ids = WordTable(resolve_tokenizer(BERT), False).encode(Ragged.from_texts(texts))
    assert ids.lengths.tolist() == [0] * len(texts)
    assert ids.values.dtype == np.uint32


def test_added_tokens_that_take_white_space_or_need_word_borders_get_auto_tokenizers_ids(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(T5)
    tokenizer.add_tokens([AddedToken("<think>", lstrip=True, rstrip=True), AddedToken("123", single_word=True)])
    texts = ["<think> \u0341\u0301b", *awkward_texts(3000)]
    assert differences(saved(tokenizer, tmp_path), texts) == []


@pytest.mark.parametrize("token", ["New York", "New\nYork", "New\u00a0York", "New\u00b4York"], ids=ascii)
def test_an_added_token_that_could_span_words_goes_to_the_reference(tmp_path, capsys, token):
    tokenizer, texts = AutoTokenizer.from_pretrained(T5), ["in New York", "New\nYork", "New \u0301York"]
    tokenizer.add_tokens([token])
    folder = saved(tokenizer, tmp_path / "tokenizer")
    assert write(tmp_path, texts, tokenizer=folder, allow=["unknown_tokens"]).tokenizer["backend"] == "tokenizers"
    assert f"its added token {token!r} could span two words" in capsys.readouterr().err
    assert column(tmp_path / "out") == ids_of(texts, folder)


@pytest.mark.parametrize(
    "steps",
    [
        {"normalizer": normalizers.Replace("the stone", "river")},
        {"pre_tokenizer": pre_tokenizers.Metaspace()},
        {
            "pre_tokenizer": pre_tokenizers.Sequence(
                [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme="first")]
            )
        },
    ],
    ids=["a rule for two words", "white space is kept", "the first word is special"],
)
def test_steps_that_do_not_show_independence_go_to_the_reference(tmp_path, capsys, steps):
    folder, texts = edited(T5, tmp_path / "tokenizer", **steps), ["over the stone ", "under  the\nriver"]
    assert write(tmp_path, texts, tokenizer=folder).tokenizer["backend"] == "tokenizers"
    assert "its steps do not show that words are independent" in capsys.readouterr().err
    assert column(tmp_path / "out") == ids_of(texts, folder)


def test_an_added_token_beyond_ascii_that_holds_no_space_keeps_the_table(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(BERT)
    tokenizer.add_tokens(["café", "🙂"])
    assert differences(saved(tokenizer, tmp_path), ["Café, cafe\u0301 caf é", *awkward_texts(1000)]) == []


def test_sentencepiece_rules_of_ones_own_go_to_the_reference(tmp_path, capsys):
    (tmp_path / "rules.tsv").write_text("D\t\n")  # It deletes a carriage return.
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(50)), model_writer=model, vocab_size=40, hard_vocab_limit=False,
        normalization_rule_tsv=str(tmp_path / "rules.tsv"), minloglevel=2,
    )  # fmt: skip
    rules = ModelProto.FromString(model.getvalue()).normalizer_spec.precompiled_charsmap
    folder = edited(T5, tmp_path / "tokenizer", normalizer=normalizers.Precompiled(rules))
    write(tmp_path, ["over\rall"], tokenizer=folder)
    assert "its SentencePiece rules are not those of T5" in capsys.readouterr().err
    assert column(tmp_path / "out") == ids_of(["overall"], folder)


def test_bpe_with_dropout_is_refused():
    pipeline = json.loads(clip_tokenizer().backend_tokenizer.to_str())
    assert independent_words.objection(pipeline) is None
    pipeline["model"]["dropout"] = 0.1
    assert independent_words.objection(pipeline) == "its BPE has the option dropout"


def test_the_reference_sees_each_distinct_word_once_and_a_small_sample(monkeypatch):
    seen, honest = [], Reference.encode_text
    monkeypatch.setattr(Reference, "encode_text", lambda self, text: seen.append(text) or honest(self, text))
    backend = WordTable(resolve_tokenizer(BERT), False)
    for _ in range(3):
        seen.clear()
        backend.encode(Ragged.from_texts(["under the stone"] * 10_000))
    backend.encode(Ragged.from_texts(["under the river"] * 10_000))
    assert seen == ["under the stone", " river", "under the river"]


def test_the_table_stays_within_its_bound_on_random_text(monkeypatch):
    monkeypatch.setattr(word_table, "MAX_TABLE_BYTES", 200_000)
    backend, rng = WordTable(resolve_tokenizer(BERT), False), random.Random(0)
    for size in (30, 300, 3000):
        texts = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=size)) for _ in range(300_000 // size)]
        assert backend.encode(Ragged.from_texts(texts)).values.tolist() == flat(
            ids_of(texts, BERT, add_special_tokens=False)
        )
        entries = sum(sys.getsizeof(word) + sys.getsizeof(ids) for word, ids in backend._table.items())
        assert 0 < sys.getsizeof(backend._table) + entries < 210_000


@pytest.fixture
def lie(monkeypatch):
    """Make the table take a river for a stone."""
    honest = word_table._Table.__missing__
    monkeypatch.setattr(
        word_table._Table, "__missing__", lambda self, word: honest(self, word.replace(b"river", b"stone"))
    )


@pytest.mark.parametrize("rows", [3, 3000], ids=["long rows", "short rows"])
def test_every_call_is_sampled_even_after_the_first_ones(lie, monkeypatch, rows):
    monkeypatch.setattr(checks, "EARLY_WINDOWS", 0)
    backend = WordTable(resolve_tokenizer(BERT), False)
    for _ in range(8):
        with pytest.raises(BackendError, match="word-table's ids differ"):
            backend.encode(Ragged.from_texts(["a river, " * (15_000 // rows)] * rows))


def test_a_wrong_table_is_noticed_and_leaves_no_wrong_id(tmp_path, lie, capsys):
    texts = sentences(400)
    assert write(tmp_path, texts, length=200, tokenizer=BERT).tokenizer["backend"] == "tokenizers"
    assert "Starting again without word-table" in capsys.readouterr().err
    assert column(tmp_path / "out") == ids_of(texts, BERT)


def test_pairs_and_kept_sequences_go_through_the_table(tmp_path, monkeypatch):
    monkeypatch.setattr(Reference, "encode", None)
    first, second, titles = (sentences(50, seed) for seed in range(3))
    rows = [dict(zip(("a", "b", "title"), row, strict=True)) for row in zip(first, second, titles, strict=True)]
    source = {"files": jsonl(tmp_path / "pairs.jsonl", rows), "text": "{a}", "pair": "{b}"}
    recipe = {"tokenizer": BERT, "sources": {"a": source}, "sequence": {"mode": "ragged", "length": 500}}
    wdsprep.write(recipe | {"keep": {"title": {"tokens": "{title}"}}, "shuffle": False}, tmp_path / "out")
    assert column(tmp_path / "out") == auto(BERT)(first, second)["input_ids"]
    assert column(tmp_path / "out", "title") == ids_of(titles, BERT)


def embedded(tmp_path, clip, texts, on_a_base):
    recipe = {"sources": {"a": {"files": jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])}}}
    recipe |= {"keep": {"txt": "{text}"}, "shuffle": False}
    embed = {"vector": {"model": clip, "text": "{txt}" if on_a_base else "{text}"}}
    if on_a_base:
        wdsprep.write(recipe, tmp_path / "base")
        write_layer(tmp_path / "base", tmp_path / "out", embed=embed)
    else:
        wdsprep.write(recipe | {"embed": embed}, tmp_path / "out")
    return stored(tmp_path / "out", "vector")


@pytest.mark.usefixtures("devices_in_threads")
@pytest.mark.parametrize("on_a_base", [False, True])
@pytest.mark.parametrize("is_wrong", [False, True])
def test_an_embeddings_texts_go_through_the_table_unless_it_is_wrong(tmp_path, request, capsys, on_a_base, is_wrong):
    clip, texts = save_clip(tmp_path / "clip"), sentences(40, longest=8)
    if is_wrong:
        request.getfixturevalue("lie")
    else:
        request.getfixturevalue("monkeypatch").setattr(Reference, "encode", None)
    np.testing.assert_allclose(embedded(tmp_path, clip, texts, on_a_base), reference_vectors(clip, texts), atol=2e-5)
    said = capsys.readouterr().err
    assert "Tokenizing embed.vector with word-table" in said
    assert ("Tokenizing embed.vector with tokenizers" in said) == is_wrong
