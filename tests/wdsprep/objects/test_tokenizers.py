"""A tokenizer that is given as an object, and the tokenizer that a dataset keeps."""

import json

import pytest
from tokenizers import normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import wdsprep
from tests.support.real_models import SIGLIP, folder_or_skip
from tests.wdsprep.support import BERT, GPT2, SMOL, auto, column, files_of, sentences
from wdsprep import RecipeError, WdsprepError

TEXTS = [*sentences(20), "In 2024, NEW words"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def write(folder, tokenizer, rows=TEXTS, source=None, length=16, **options):
    sequence = {"mode": "pad", "length": length, "overflow": "truncate"}
    recipe = {"tokenizer": tokenizer, "sources": {"a": {"rows": rows, **(source or {})}}, "sequence": sequence}
    return wdsprep.write(recipe | {"shuffle": False}, folder, workers=1, **options)


def kept_in(folder):
    return AutoTokenizer.from_pretrained(folder / ".wdsprep/tokenizer")


def padded_ids(tokenizer):
    return tokenizer(TEXTS, padding="max_length", truncation=True, max_length=16)["input_ids"]


def with_new_tokens():
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.add_tokens(["NEW words"])
    tokenizer.padding_side = tokenizer.truncation_side = "left"
    return tokenizer


def with_another_pipeline():
    tokenizer = AutoTokenizer.from_pretrained(GPT2, pad_token="<|endoftext|>")
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


OBJECTS = {
    "new tokens and sides": with_new_tokens,
    "another pipeline": with_another_pipeline,
    "the file's pipeline": lambda: PreTrainedTokenizerFast.from_pretrained(SMOL),
    "BERT": lambda: AutoTokenizer.from_pretrained(BERT),
    "Unigram": lambda: AutoTokenizer.from_pretrained("google-t5/t5-small"),
    "in Python": lambda: AutoTokenizer.from_pretrained(folder_or_skip(SIGLIP, with_weights=False)),
}


@pytest.mark.parametrize("kind", OBJECTS)
def test_an_object_gives_its_own_ids_and_so_does_the_tokenizer_that_the_dataset_keeps(tmp_path, kind, capsys):
    tokenizer = OBJECTS[kind]()
    write(tmp_path, tokenizer)
    assert column(tmp_path) == padded_ids(tokenizer) == padded_ids(kept_in(tmp_path))
    write(tmp_path, tokenizer)  # Using it has left padding and truncation set in its back end.
    assert "Nothing to do" in capsys.readouterr().err
    assert "words" in str(wdsprep.show(tmp_path, len(TEXTS) - 1)[0])


def test_a_changed_object_is_another_tokenizer(tmp_path):
    write(tmp_path, tokenizer := AutoTokenizer.from_pretrained(GPT2))
    tokenizer.add_tokens(["river"])
    with pytest.raises(WdsprepError, match="--overwrite"):
        write(tmp_path, tokenizer)


def test_an_objects_chat_template_is_used_and_kept(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = tokenizer.chat_template.replace("helpful", "terse")
    write(tmp_path, {"name": tokenizer}, [{"chat": CHAT}], {"messages": "chat"}, length=64)
    expected = tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert column(tmp_path)[0][: len(expected)] == expected == kept_in(tmp_path).apply_chat_template(CHAT)["input_ids"]


def test_what_is_no_tokenizer_of_transformers_is_refused(tmp_path):
    class Own(PreTrainedTokenizerFast): ...

    with pytest.raises(RecipeError, match=r"tokenizer is a Tokenizer, .*PreTrainedTokenizerFast\(tokenizer_object"):
        write(tmp_path, auto(GPT2).backend_tokenizer)
    with pytest.raises(RecipeError, match="whose code a dataset cannot keep"):
        write(tmp_path, Own(tokenizer_object=auto(GPT2).backend_tokenizer))
    with pytest.raises(RecipeError, match="an object has no revision"):
        write(tmp_path, {"name": auto(GPT2), "revision": "main"})


def test_a_dataset_keeps_the_special_tokens_and_the_recipes_template_and_padding(tmp_path):
    (tmp_path / "own.jinja").write_text(template := auto(SMOL).chat_template.replace("helpful", "terse"))
    tokenizer = {"name": SMOL, "chat_template": str(tmp_path / "own.jinja"), "pad_token": "<|endoftext|>"}
    write(tmp_path / "out", tokenizer, [{"chat": CHAT}], {"messages": "chat"}, length=64)
    kept = kept_in(tmp_path / "out")
    assert kept.special_tokens_map == auto(SMOL).special_tokens_map | {"pad_token": "<|endoftext|>"}
    assert (kept.chat_template, kept.get_vocab()) == (template, auto(SMOL).get_vocab())
    write(tmp_path / "out", GPT2, overwrite=True)
    assert (kept_in(tmp_path / "out").chat_template, kept_in(tmp_path / "out").pad_token) == (None, "<|endoftext|>")


@pytest.mark.parametrize("name", [GPT2, SIGLIP])
@pytest.mark.parametrize("as_object", [False, True])
def test_the_kept_tokenizer_names_no_local_folder(tmp_path, name, as_object):
    auto(folder_or_skip(name, with_weights=False)).save_pretrained(folder := tmp_path / "private-project/tokenizer")
    write(tmp_path / "out", AutoTokenizer.from_pretrained(folder) if as_object else str(folder))
    assert not [name for name, data in files_of(tmp_path / "out").items() if b"private-project" in data]


def test_a_damaged_tokenizer_is_found_by_verify_a_rerun_and_an_export(tmp_path):
    write(tmp_path / "out", GPT2)
    config = tmp_path / "out/.wdsprep/tokenizer/tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token": "!"}))
    for verb in (wdsprep.verify, lambda url: write(url, GPT2), lambda url: wdsprep.export(url, tmp_path / "export")):
        with pytest.raises(Exception, match=r"tokenizer_config.json does not match its checksum"):
            verb(tmp_path / "out")
