import json
import subprocess
import sys
import unicodedata

import numpy as np
import pytest

import wdsprep
from tests.wdsprep.support import (
    BERT,
    GPT2,
    PYTHIA,
    SMOL,
    T5,
    XLMR,
    auto,
    column,
    flat,
    ids_of,
    recipe_for,
    samples_of,
    sentences,
    write,
)  # fmt: skip
from train_io.ragged import Ragged
from wdsprep.arrays import to_texts
from wdsprep.tokenizing import checks, guard
from wdsprep.tokenizing.backend import BackendError, Reference, _build_once
from wdsprep.tokenizing.gigatoken import Gigatoken
from wdsprep.tokenizing.recent_unicode import _NEW_SIGNS
from wdsprep.tokenizing.resolve import resolve_tokenizer

TRUNCATE = {"overflow": "truncate"}
HARD = [
    "Crème brûlée, nai\u0308ve fac\u0327ade and Ångström",
    "東京で寿司を食べた。한국어 текст العربية हिन्दी",
    "emoji 🙂👩‍👩‍👧 🇫🇷 and a new one \U0001fae8",
    "  odd\u00a0spaces\u2003here\t\ttabs\r\nlines\n\n\n        indented   ",
    "spelled <|endoftext|> out <s> </s> [SEP] [CLS] <mask> <|im_start|> <pad> <|padding|>",
    "I'LL it's 1234567 3.14 \x00 \x04 \x7f \ufffd \ufeff",
    "letters from new Unicode: a\u088f's \U000323b0's, and marks a\u1abf\u0323 e\u0301\u08ca",
    "the fast path's separator \ufdd0 inside",
    "long " * 100,
    "x",
]


@pytest.mark.parametrize(
    ("name", "backend", "dtype"),
    [
        (GPT2, "gigatoken", "uint16"),
        (PYTHIA, "gigatoken", "uint16"),
        (SMOL, "gigatoken", "uint16"),
        (XLMR, "word-table", "uint32"),
        (BERT, "word-table", "uint16"),
        (T5, "word-table", "uint16"),
    ],
)
def test_ids_and_masks_equal_auto_tokenizers(tmp_path, name, backend, dtype):
    allow = ["unknown_tokens"] if name == T5 else []
    manifest = write(tmp_path, HARD, "pad", 48, tokenizer=name, allow=allow)
    tokenizer = auto(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    expected = tokenizer(HARD, truncation=True, padding="max_length", max_length=48, split_special_tokens=True)
    assert column(tmp_path / "out") == expected["input_ids"]
    assert column(tmp_path / "out", "attention_mask") == expected["attention_mask"]
    assert samples_of(tmp_path / "out")[0]["input_ids"].dtype == dtype
    assert manifest.tokenizer["backend"] == backend


@pytest.mark.parametrize("name", [GPT2, "FacebookAI/roberta-base"])
def test_control_tokens_are_parsed_on_request(tmp_path, name):
    manifest = write(tmp_path, HARD, length=200, tokenizer={"name": name, "special_tokens": "parse"})
    assert column(tmp_path / "out") == ids_of(HARD, name, split_special_tokens=False) != ids_of(HARD, name)
    assert manifest.tokenizer["backend"] == "gigatoken"


def test_a_local_tokenizers_sides_are_followed_and_an_edit_to_it_is_seen(tmp_path):
    from transformers import AutoTokenizer

    auto(BERT).save_pretrained(tmp_path / "tokenizer")
    for side in ("right", "left"):
        config = tmp_path / "tokenizer/tokenizer_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"padding_side": side, "truncation_side": side}))
        write(tmp_path, HARD, "pad", 12, sequence=TRUNCATE, tokenizer=str(tmp_path / "tokenizer"))
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
        expected = tokenizer(HARD, truncation=True, padding="max_length", max_length=12, split_special_tokens=True)
        assert tokenizer.padding_side == side
        assert column(tmp_path / "out") == expected["input_ids"]
        assert column(tmp_path / "out", "attention_mask") == expected["attention_mask"]


def test_a_tokenizer_written_in_python_is_run_by_transformers(tmp_path):
    from transformers import ByT5Tokenizer

    ByT5Tokenizer().save_pretrained(tmp_path / "bytes")
    manifest = write(tmp_path, HARD, length=40, sequence=TRUNCATE, tokenizer=str(tmp_path / "bytes"))
    assert column(tmp_path / "out") == ids_of(HARD, str(tmp_path / "bytes"), truncation=True, max_length=40)
    assert manifest.tokenizer["backend"] == "transformers"


def test_the_pad_token_is_used_and_must_exist(tmp_path):
    write(tmp_path, ["!"], "pad", 3, tokenizer={"name": GPT2, "pad_token": "!"})
    assert column(tmp_path / "out") == [[0, 0, 0]]
    assert column(tmp_path / "out", "attention_mask") == [[1, 0, 0]]
    with pytest.raises(wdsprep.RecipeError, match="'<pad>', which is not a token"):
        write(tmp_path, ["!"], "pad", 3, tokenizer={"name": GPT2, "pad_token": "<pad>"})


@pytest.fixture
def lie(monkeypatch):
    """Make gigatoken give the tokens `wrong` in the place of the token `right`."""

    def install(right, *wrong):
        honest, (right_id,), wrong_ids = Gigatoken.encode, ids_of(right), flat(map(ids_of, wrong))

        def lying(self, texts):
            ids = honest(self, texts)
            rows = [flat(wrong_ids if id_ == right_id else [id_] for id_ in ids.row(n)) for n in range(len(ids))]
            return Ragged.from_lists(rows, np.uint32)

        monkeypatch.setattr(Gigatoken, "encode", lying)
        _build_once.cache_clear()  # As in a new process, whose first batches are sampled closely.

    return install


@pytest.mark.parametrize(
    ("untruth", "rows"),
    [((" river", " r", "iver"), 400), ((" horse", " house"), 6000)],
    ids=["the right text in other tokens", "one other token, in the last unit"],
)
def test_a_lying_fast_tokenizer_is_noticed_and_leaves_no_wrong_id(tmp_path, lie, capsys, monkeypatch, untruth, rows):
    monkeypatch.setattr("wdsprep.stages.units.MIN_UNIT_BYTES", 200_000)
    texts = sentences(rows, longest=12)
    texts[-200] += " horse and more"
    lie(*untruth)
    manifest = write(tmp_path, texts)
    assert "gigatoken's ids differ" in capsys.readouterr().err
    assert manifest.tokenizer["backend"] == "tokenizers"
    assert column(tmp_path / "out") == ids_of(texts)


def test_a_lie_in_a_long_document_is_noticed(tmp_path, lie):
    text = " ".join(sentences(100))
    lie(" river", " r", "iver")
    assert write(tmp_path, [text], length=9000).tokenizer["backend"] == "tokenizers"
    assert column(tmp_path / "out") == [ids_of(text)]


@pytest.mark.parametrize("rows", [3, 3000], ids=["long rows", "short rows"])
def test_every_call_is_sampled_even_after_the_first_ones(lie, monkeypatch, rows):
    monkeypatch.setattr(checks, "EARLY_WINDOWS", 0)
    backend = guard.GuardedGigatoken(resolve_tokenizer(GPT2), False)
    lie(" river", " r", "iver")
    for _ in range(8):
        with pytest.raises(BackendError, match="ids differ"):
            backend.encode(Ragged.from_texts(["a river, " * (15_000 // rows)] * rows))


@pytest.mark.parametrize("wrong", [[" house"], [], [" horse", " horse"]], ids=["changed", "lost", "doubled"])
def test_one_wrong_token_deep_in_a_row_is_noticed_without_the_sample(lie, monkeypatch, wrong):
    monkeypatch.setattr(checks.SpotCheck, "wrong_row", lambda *arguments: None)
    lie(" horse", *wrong)
    text = " ".join(sentences(2000))
    with pytest.raises(BackendError, match="ids differ"):
        guard.GuardedGigatoken(resolve_tokenizer(GPT2), False).encode(Ragged.from_texts([f"{text} 阿 horse {text}"]))


def test_the_sample_costs_little_and_never_calls_a_right_row_wrong(monkeypatch):
    lengths, honest = [], Reference.encode_text
    monkeypatch.setattr(Reference, "encode_text", lambda self, text: lengths.append(len(text)) or honest(self, text))
    backend = guard.GuardedGigatoken(resolve_tokenizer(GPT2), False)
    for text in ["1234567" * 300, "=" * 5000 + "a", "東京で寿司" * 200, " " * 900 + "x", "ab" * 999]:
        for _ in range(12):  # In such texts, a cut changes tokens far away.
            assert backend.encode(Ragged.from_texts([text])).values.tolist() == ids_of(text)
    lengths.clear()
    texts = Ragged.from_texts([" ".join(sentences(50))] * 500)
    backend.encode(texts)
    assert 0 < sum(lengths) < len(texts.values) / 1000


@pytest.mark.parametrize("name", [GPT2, PYTHIA])
def test_exactly_the_rows_with_recent_characters_go_to_the_reference(monkeypatch, name):
    def is_recent(character):
        category = unicodedata.category(character)
        is_new = unicodedata.ucd_3_2_0.category(character) == "Cn"
        return ord(character) in {0x295, *_NEW_SIGNS} or (is_new and (category[0] in "LMN" or category == "Cn"))

    points = [0x295, *range(0x7C0, 0xD800), *range(0xE000, 0x10000), *range(0x10000, 0x110000, 53)]
    sent, backend = [], guard.GuardedGigatoken(resolve_tokenizer(name), False)
    monkeypatch.setattr(Reference, "encode", lambda self, texts: sent.extend(to_texts(texts)) or texts)
    backend.encode(Ragged.from_texts([f"a {chr(point)}" for point in points]))
    assert sent == [f"a {chr(point)}" for point in points if is_recent(chr(point))]


def test_the_word_cache_is_kept_for_real_text_and_replaced_for_random_text(monkeypatch):
    monkeypatch.setattr(Gigatoken, "MAX_GROWTH", 8 << 20)
    monkeypatch.setattr(Gigatoken, "BYTES_BETWEEN_LOOKS", 1 << 19)
    backend, loads, load = guard.GuardedGigatoken(resolve_tokenizer(GPT2), False), [], Gigatoken._load
    monkeypatch.setattr(Gigatoken, "_load", lambda self: loads.append(load(self)))
    for _ in range(8):
        backend.encode(Ragged.from_texts(sentences(100) * 100))
    assert not loads
    letters, rng = np.frombuffer(b"abcdefghijklmnopqrstuvwxyz    ", np.uint8), np.random.default_rng(0)
    for _ in range(8):
        backend.encode(Ragged.from_matrix(rng.choice(letters, (1000, 600))))
    assert loads


def test_ordinary_text_in_any_script_needs_no_second_tokenizing(monkeypatch):
    backend = guard.GuardedGigatoken(resolve_tokenizer(GPT2), False)
    monkeypatch.setattr(Reference, "encode", None)
    texts = [*HARD[:2], *HARD[3:6], "".join(map(chr, range(0x200)))]
    assert backend.encode(Ragged.from_texts(texts)).values.tolist() == flat(ids_of(texts))


def test_without_gigatoken_the_run_falls_back_and_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(guard.importlib.util, "find_spec", lambda name: None)
    assert write(tmp_path, HARD, length=200).tokenizer["backend"] == "tokenizers"
    monkeypatch.undo()
    assert "gigatoken is not installed" in capsys.readouterr().err
    assert column(tmp_path / "out") == ids_of(HARD)


def test_a_later_run_imports_neither_transformers_nor_torch(tmp_path):
    write(tmp_path, HARD)
    script = (
        f"import sys, wdsprep; wdsprep.write({recipe_for(tmp_path, HARD)!r}, {str(tmp_path / 'again')!r});"
        "print({'torch', 'transformers', 'datasets', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"
