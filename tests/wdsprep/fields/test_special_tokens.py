"""Targets end in eos, no special token is doubled, and `labels` are what the model's own code makes."""

import json
import shutil
from importlib.resources import files

import numpy as np
import pytest
import sentencepiece
import transformers

import wdsprep
from tests.wdsprep.support import BERT, EOS, SMOL, XLMR, auto, column, flat, ids_of, samples_of, sentences, write
from tests.wdsprep.tokenizing.chats.support import assistant, user
from train_io import Loader
from wdsprep import RecipeError

ROBERTA, T5, WHISPER = "FacebookAI/roberta-base", "google-t5/t5-small", "openai/whisper-tiny"
PROMPTS = {"prompt": "{q}", "target": " {a}"}
PIECES = [(piece, -1.0) for piece in ["<s>", "<pad>", "</s>", "<unk>", "▁hello", "▁hallo", "▁"]]


def parsing(name):
    return {"name": name, "special_tokens": "parse"}


@pytest.mark.slow
@pytest.mark.parametrize("name", [T5, XLMR])
def test_a_unigram_tokenizers_ties_break_as_in_auto_tokenizer(tmp_path, name):
    texts = [f"Title {mark * count} end" for mark in "-=*._#" for count in range(2, 41)]
    write(tmp_path, texts, tokenizer=name)
    assert column(tmp_path / "out") == auto(name)(texts)["input_ids"]


@pytest.mark.slow
def test_tekken_gives_mistrals_own_ids_where_its_library_is_installed(tmp_path):
    """AutoTokenizer then takes tekken.json, which Mistral's repositories hold beside tokenizer.json."""
    transformers.MistralConfig().save_pretrained(folder := tmp_path / "tok")
    shutil.copy(files(pytest.importorskip("mistral_common")) / "data/tekken_240718.json", folder / "tekken.json")
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    transformers.AutoTokenizer.from_pretrained(folder, mistral_format=False, **tokens).save_pretrained(folder)
    own, texts = transformers.AutoTokenizer.from_pretrained(folder), sentences(50)
    assert type(own).__name__ == "MistralCommonBackend"
    write(tmp_path, texts, tokenizer=str(folder))
    assert column(tmp_path / "out") == own(texts)["input_ids"]


@pytest.mark.parametrize("mode", ["pad", "ragged"])
@pytest.mark.parametrize(("eos", "ending"), [(None, [EOS]), (True, [EOS]), (False, [])])
def test_a_target_ends_in_a_learnt_eos_unless_the_recipe_says_no(tmp_path, mode, eos, ending):
    keep = {"other": {"tokens": PROMPTS}, "plain": {"tokens": "{a}"}}
    write(tmp_path, [{"q": "Why?", "a": "So."}], mode, 8, PROMPTS, {"eos": eos}, keep=keep)
    batch = next(iter(Loader(tmp_path / "out", 1, fields=["labels", "other_labels", "plain_labels"])))
    learnt = {name: labels[labels != -100].tolist() for name, labels in batch.items()}
    assert learnt["labels"] == learnt["other_labels"] == ids_of(" So.") + ending
    assert (EOS in learnt["plain_labels"]) == (eos is True)


def test_in_slots_only_a_whole_target_ends_in_eos(tmp_path):
    write(tmp_path, [{"q": "Why?", "a": "a b"}, {"q": "Why?", "a": "a b c d"}], "pad", 6, PROMPTS, {"prompt_length": 2})
    targets = [row["input_ids"][2 : 2 + row["target_token_len"]].tolist() for row in samples_of(tmp_path / "out")]
    assert targets == [[*ids_of(" a b"), EOS], ids_of(" a b c")]


@pytest.mark.parametrize("text", ["<s>hello you</s>", "<s>hello you", "hello you</s>"])
@pytest.mark.parametrize("mode", ["ragged", "fit"])
def test_a_text_that_brings_its_special_tokens_has_them_once(tmp_path, text, mode):
    write(tmp_path, [text], mode, 4, tokenizer=parsing(ROBERTA))
    assert column(tmp_path / "out") == [ids_of("hello you", ROBERTA)]


def test_so_do_prompts_slots_and_pairs(tmp_path):
    rows, plain = [{"q": "<s>hello", "a": "you</s>"}], ids_of("hello you", ROBERTA)
    write(tmp_path, rows, source=PROMPTS, tokenizer=parsing(ROBERTA))
    assert (column(tmp_path / "out"), column(tmp_path / "out", "loss_mask")) == ([plain], [[0, 0, 1, 1]])
    write(tmp_path, rows, "pad", 5, PROMPTS, {"prompt_length": 3}, tokenizer=parsing(ROBERTA))
    assert column(tmp_path / "out") == [ids_of("hello", ROBERTA) + plain[2:]]
    write(tmp_path, rows, source={"text": "{q}", "pair": "{a}"}, tokenizer=parsing(ROBERTA))
    assert column(tmp_path / "out") == [auto(ROBERTA)("hello", "you")["input_ids"]]


def test_so_does_a_long_document(tmp_path, small_units):
    (tmp_path / "book.txt").write_text(f"<s>{'hello you ' * 2000}end</s>")
    source = {"files": str(tmp_path / "book.txt"), "document": "file"}
    write(tmp_path, [], "pack", 1, source, tokenizer=parsing(ROBERTA))
    assert flat(column(tmp_path / "out")) == ids_of(f"{'hello you ' * 2000}end", ROBERTA)


def test_a_token_file_that_ends_in_eos_gets_no_second(tmp_path):
    np.save(tmp_path / "ids.npy", [5, 6, EOS])
    write(tmp_path, [], "pack", 1, sources={"a": {"tokens": str(tmp_path / "ids.npy")}})
    assert flat(column(tmp_path / "out")) == [5, 6, EOS]


@pytest.mark.parametrize(("closing", "eos"), [("", None), ("{{ eos_token }}", True)])
def test_a_chat_has_one_bos_and_one_learnt_eos(tmp_path, closing, eos):
    turns = "{% for m in messages %}{% if m.role == 'user' %}Q: {{ m.content }}\nA:{% else %} {{ m.content }}"
    (tmp_path / "t.jinja").write_text(f"{{{{ bos_token * 2 }}}}{turns}{closing}{{% endif %}}{{% endfor %}}")
    tokenizer = {"name": ROBERTA, "chat_template": str(tmp_path / "t.jinja")}
    write(
        tmp_path,
        [{"m": [user("Hi"), assistant("Yo")]}],
        source={"messages": "m"},
        sequence={"eos": eos},
        tokenizer=tokenizer,
    )
    assert column(tmp_path / "out") == [ids_of("Q: Hi\nA: Yo", ROBERTA)]
    assert column(tmp_path / "out", "loss_mask")[0][-2:] == [1, 1]


def translator(kind, **languages):
    if kind == "NllbTokenizer":
        letters = ["<s>", "<pad>", "</s>", "<unk>", *"▁helloa"]
        return transformers.NllbTokenizer(
            vocab={each: at for at, each in enumerate(dict.fromkeys(letters))}, merges=[], **languages
        )
    return getattr(transformers, kind)(vocab=PIECES, **languages)


@pytest.mark.parametrize(
    ("kind", "source", "target"),
    [
        ("MBartTokenizer", "en_XX", "de_DE"),
        ("MBart50Tokenizer", "en_XX", "de_DE"),
        ("NllbTokenizer", "eng_Latn", "deu_Latn"),
    ],
)
def test_labels_carry_the_targets_language(tmp_path, kind, source, target):
    translator(kind, src_lang=source, tgt_lang=target).save_pretrained(folder := tmp_path / "tok")
    keep = {"labels": {"tokens": "{de}"}}
    write(tmp_path, [{"text": "hello", "de": "hallo"}], sequence={"eos": True}, tokenizer=str(folder), keep=keep)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = tokenizer("hello", text_target="hallo")
    assert tokenizer.convert_tokens_to_ids(target) in expected["labels"]
    assert [column(tmp_path / "out", name) for name in ("input_ids", "labels")] == [
        [expected["input_ids"]],
        [expected["labels"]],
    ]


def test_labels_need_a_target_language_and_other_recipes_do_not(tmp_path):
    translator("MBartTokenizer", src_lang="en_XX").save_pretrained(folder := tmp_path / "tok")
    with pytest.raises(RecipeError, match=r"no target language.*tgt_lang="):
        write(tmp_path, ["hello"], tokenizer=str(folder), keep={"labels": {"tokens": "{text}"}})
    assert write(tmp_path, ["hello"], tokenizer=str(folder)).splits["train"].samples == 1


def test_marians_labels_come_from_its_vocabulary_for_targets(tmp_path):
    vocabulary = {"</s>": 0, "<unk>": 1, "<pad>": 2}
    for name, kind, size in (("source", "char", 30), ("target", "word", 6)):
        lines = iter(["Hello, wörld hallo"] * 9)
        options = {"model_type": kind, "vocab_size": size, "hard_vocab_limit": False, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_prefix=tmp_path / name, **options)
        for line in (tmp_path / f"{name}.vocab").read_text().splitlines():
            vocabulary.setdefault(line.split("\t")[0], len(vocabulary))
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary))
    tokenizer = transformers.MarianTokenizer(
        *(str(tmp_path / name) for name in ("source.model", "target.model", "vocab.json"))
    )
    tokenizer.save_pretrained(tmp_path / "tok")
    write(tmp_path, ["hallo"], tokenizer=str(tmp_path / "tok"), keep={"labels": {"tokens": "{text}"}})
    expected = tokenizer("hallo", text_target="hallo")
    assert (
        column(tmp_path / "out", "labels")
        == [expected["labels"]]
        != [expected["input_ids"]]
        == column(tmp_path / "out")
    )


def test_whispers_labels_lack_the_start_token_that_the_model_adds(tmp_path):
    write(tmp_path, ["Low tide."], tokenizer=WHISPER, keep={"labels": {"tokens": "{text}"}})
    start, *labels = auto(WHISPER)(text_target="Low tide.")["input_ids"]
    assert start == transformers.AutoConfig.from_pretrained(WHISPER).decoder_start_token_id
    assert column(tmp_path / "out", "labels") == [labels]


@pytest.mark.parametrize("name", [BERT, ROBERTA, SMOL])
def test_a_pair_has_token_types_only_where_its_tokenizer_gives_them(tmp_path, name):
    write(tmp_path, [{"a": "one", "b": "two"}], source={"text": "{a}", "pair": "{b}"}, tokenizer=name)
    batch = next(iter(Loader(tmp_path / "out", 1)))
    assert ("token_type_ids" in batch) == ("token_type_ids" in auto(name)("one", "two")) == (name == BERT)
    assert "two" in str(wdsprep.show(tmp_path / "out")[0])
