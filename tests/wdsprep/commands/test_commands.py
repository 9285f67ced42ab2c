import json
import subprocess
import sys

import pytest

import wdsprep
from tests.support.processes import run_cli
from tests.wdsprep.support import EOS, GPT2, PYTHIA, auto, column, flat, ids_of, jsonl, recipe_for, sentences, write

TEXTS = sentences(60)


def test_the_commands_write_describe_show_and_verify(tmp_path):
    jsonl(tmp_path / "a.jsonl", [{"body": text} for text in [*TEXTS, " "]])
    written = run_cli(
        "write",
        "a.jsonl",
        "-o",
        "out",
        "--tokenizer",
        GPT2,
        "--pad",
        8,
        "--text",
        "{body}",
        "--set",
        "shuffle=false",
        "--set",
        "sequence.overflow=truncate",
        cwd=tmp_path,
    )
    lengths = [len(ids) for ids in ids_of(TEXTS)]
    kept = sum(min(8, length) for length in lengths)
    assert written.returncode == 0, written.stderr
    for fact in (
        "60 rows",
        f"{kept} tokens",
        "% padding",
        f"lost {sum(lengths) - kept:,} tokens",
        "1 blank",
        "gigatoken",
    ):
        assert fact in written.stdout
    facts = json.loads(run_cli("info", tmp_path / "out", "--json").stdout)
    assert (facts["splits"]["train"]["samples"], facts["splits"]["train"]["tokens"]) == (60, kept)
    assert facts["dropped"] == {"blank": 1}
    assert "0:17" in run_cli("show", tmp_path / "out", "train_000000000017").stdout
    assert run_cli("verify", tmp_path / "out").returncode == 0


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["missing.jsonl", "--tokenizer", GPT2, "--pad", 8], None, "missing.jsonl"),
        (["a.jsonl", "--tokenizer", GPT2, "--pad", 8, "--text", "{txet}"], 2, "Did you mean {text}?"),
        (["a.jsonl", "--tokenizer", "./no-tokenizer", "--pad", 8], 1, "no-tokenizer is not a folder"),
        (["a.jsonl", "--tokenizer", GPT2], 2, "--pad L"),
        (["a.jsonl", "--tokenizer", GPT2, "--pad", 8, "--set", "sed=1"], 2, "Did you mean seed?"),
        (["missing.yaml"], 2, "cannot read the recipe missing.yaml"),
        (["a.jsonl"], 2, "a.jsonl"),
    ],
)
def test_a_mistake_is_one_short_message_and_no_output(tmp_path, arguments, status, message):
    jsonl(tmp_path / "a.jsonl", TEXTS)
    failed = run_cli("write", *arguments, "-o", "out", cwd=tmp_path)
    assert failed.returncode in ([status] if status else [1, 2])
    assert message in failed.stderr
    assert len(failed.stderr.splitlines()) <= 3
    assert not (tmp_path / "out").exists()


def test_a_tokenizer_that_is_not_to_be_had_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(wdsprep.WdsprepError, match="cannot find the tokenizer nobody/nothing"):
        write(tmp_path, TEXTS, tokenizer="nobody/nothing")


def test_debug_gives_the_traceback(tmp_path):
    assert "Traceback" in run_cli("info", tmp_path, "--debug").stderr
    assert "Traceback" not in run_cli("info", tmp_path).stderr


def test_help_imports_nothing_heavy():
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "wdsprep", "--help"], capture_output=True, text=True
    )
    assert "preview" in imports.stdout
    assert not [name for name in ("numpy", "pyarrow", "torch", "pydantic", "fsspec") if name in imports.stderr]


@pytest.mark.parametrize("victim", ["train-000001.tar", "index"])
@pytest.mark.parametrize("damage", [lambda data: data[:-1] + b"\1", lambda data: data[:-8], None])
def test_verify_names_a_damaged_shard(tmp_path, victim, damage):
    shard = write(tmp_path, TEXTS, output={"shard_size": 30_000}).shardlist[1]
    path = tmp_path / "out" / (f".wdsprep/index/{shard.index}.idx" if victim == "index" else victim)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(wdsprep.WdsprepError, match=r"(?s)^1 of \d shards.*train-000001\.tar"):
        wdsprep.verify(tmp_path / "out")


def test_show_marks_what_is_learnt(tmp_path):
    rows = [{"q": "Why?", "a": " Because."}]
    write(tmp_path, rows, "pad", 6, {"prompt": "{q}", "target": "{a}"}, keep={"asked": "{q}"}, output={"group": 2})
    (sample,) = wdsprep.show(tmp_path / "out")
    spans = [(span.kind, span.text) for span in sample.spans]
    assert spans == [("context", "Why?"), ("loss", " Because.<|endoftext|>"), ("padding", "<|endoftext|>")]
    assert sample.extras == {"asked": "Why?"}
    with pytest.raises(wdsprep.WdsprepError, match="no row 1: train has 1 rows"):
        wdsprep.show(tmp_path / "out", 1)


def test_data_cannot_steer_a_terminal_or_put_markup_in_the_card(tmp_path):
    name = "<script>[x](y)|\x1b[31m`\n# big"
    write(tmp_path, [], sources={name: {"files": jsonl(tmp_path / "b.jsonl", ["\x1b]0;title\x07 \x9b2J\rover"])}})
    shown = run_cli("show", tmp_path / "out").stdout
    assert "title" in shown
    assert not set(shown) & set("\x1b\x07\x9b\r")
    (line,) = [line for line in (tmp_path / "out/README.md").read_text().splitlines() if "script" in line]
    assert (line.count("|"), set(line) & set("<>[]()`\x1b")) == (4, set())


@pytest.mark.parametrize("mode", ["pad", "ragged", "pack", "fit"])
def test_preview_writes_nothing_and_its_estimate_is_close(tmp_path, mode):
    texts = sentences(7000)
    recipe = recipe_for(tmp_path, texts, mode, 64, output=str(tmp_path / "out"))
    preview = wdsprep.preview(recipe)
    assert not (tmp_path / "out").exists()
    assert texts[0] in preview.samples[0].spans[0].text
    assert preview.sampled < len(texts)
    wdsprep.write(recipe)
    split = wdsprep.info(tmp_path / "out")["splits"]["train"]
    assert [preview.rows, preview.tokens, preview.bytes] == pytest.approx(
        [split[k] for k in ("samples", "tokens", "bytes")], 0.1
    )


def test_datasets_mix_if_their_ids_mean_the_same(tmp_path):
    from train_io import DatasetError, Loader, Mix

    auto(GPT2).save_pretrained(tmp_path / "chatty")
    (tmp_path / "chatty/chat_template.jinja").write_text("{{ messages }}")
    for name, tokenizer in {"a": GPT2, "b": str(tmp_path / "chatty"), "c": PYTHIA}.items():
        wdsprep.write(recipe_for(tmp_path, TEXTS, "pack", 16, tokenizer=tokenizer), tmp_path / name)
    assert len(list(Loader(Mix({tmp_path / "a": 1, tmp_path / "b": 1}, 8), 4))) == 2
    with pytest.raises(DatasetError, match="the tokenizer is"):
        Loader(Mix({tmp_path / "a": 1, tmp_path / "c": 1}, 8), 4)


def test_the_loader_gives_back_what_was_written(tmp_path):
    from train_io import Loader

    write(tmp_path, TEXTS, "pack", 16, output={"group": 4, "shard_size": 20_000})
    batches = list(Loader(tmp_path / "out", batch_size=5, shuffle=False, fields=["input_ids", "position_ids"]))
    rows = column(tmp_path / "out")
    assert flat(batch["input_ids"].tolist() for batch in batches) == flat(rows)
    positions = flat(batch["position_ids"].tolist() for batch in batches)
    for ids, found in zip(flat(rows), positions, strict=True):
        assert [at for at in range(1, 16) if found[at] == 0] == [at for at in range(1, 16) if ids[at - 1] == EOS]
