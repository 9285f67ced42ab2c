"""A run that goes wrong says what did, and how to mend it."""

import json
import resource
import tracemalloc

import pytest

import wdsprep
from tests.support.processes import run_cli
from tests.wdsprep.support import GPT2, ids_of, jsonl, recipe_for, sentences, write
from train_io import DatasetError
from wdsprep import console
from wdsprep.commands.recipe_loading import load_recipe
from wdsprep.counts import Tally
from wdsprep.fields.row_spec import RowSpec
from wdsprep.fields.shaper import Shaper
from wdsprep.sources import Part, find_inputs, read_documents
from wdsprep.tokenizing.backend import Reference

TEXTS = sentences(400)


def with_map(folder, body, **source):
    (folder / "m.py").write_text(f"import ctypes, os, sys\ndef edit(row):\n    {body}\n")
    return recipe_for(folder, TEXTS, source={"map": f"{folder}/m.py:edit", **source}, output=str(folder / "out"))


@pytest.mark.parametrize("row", [0, 300], ids=["in the first rows", "in a worker"])
def test_an_exit_in_a_map_is_an_error_with_its_place_even_when_skipping(tmp_path, row):
    recipe = with_map(tmp_path, f"return sys.exit() if row['text'].startswith('0:{row} ') else row", on_error="skip")
    with pytest.raises(wdsprep.WdsprepError, match=rf"a\.jsonl:{row + 1}: .* edit raised SystemExit.*m\.py:3"):
        wdsprep.write(recipe)


def test_a_map_that_returns_its_text_is_told_so_in_a_few_lines(tmp_path):
    with pytest.raises(wdsprep.WdsprepError, match=r"of the 400 read.*return a dict") as error:
        wdsprep.write(with_map(tmp_path, "return row['text']"))
    assert len(str(error.value)) < 1500


def test_a_map_may_give_one_of_our_own_reasons(tmp_path):
    recipe = with_map(tmp_path, "return row if row['text'][2] == '1' else 'bad_row'")
    manifest = wdsprep.write(recipe | {"allow": ["bad_row"]})
    assert manifest.sources["a"].dropped == {"bad_row": sum(text[2] != "1" for text in TEXTS)}


def test_a_maps_many_reasons_are_bounded_and_still_add_up(tmp_path, small_units):
    body = "return row if row['text'][2] == '1' else 'number-' + row['text'][2:].split()[0]"
    manifest = wdsprep.write(with_map(tmp_path, body))
    dropped = manifest.sources["a"].dropped
    assert len(dropped) == 101
    assert sum(dropped.values()) == sum(text[2] != "1" for text in TEXTS)


@pytest.mark.parametrize(
    ("fault", "how"), [("ctypes.string_at(0)", "crashed with SIGSEGV"), ("os._exit(3)", "status 3")]
)
def test_a_crash_in_a_map_is_not_blamed_on_memory(tmp_path, fault, how):
    recipe = with_map(tmp_path, f"return {fault} if row['text'].startswith('0:300 ') else row")
    (tmp_path / "r.yaml").write_text(json.dumps(recipe))
    failed = run_cli("write", tmp_path / "r.yaml", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)))
    assert failed.returncode == 1
    assert f"{how}. Look first at the map function {tmp_path}/m.py:edit" in failed.stderr
    assert "memory" not in failed.stderr


@pytest.mark.slow
def test_skipped_rows_take_no_memory_once_the_first_thousand_are_listed(tmp_path):
    recipe = load_recipe(recipe_for(tmp_path, TEXTS[:1], source={"on_error": "skip"}))
    with open(tmp_path / "a.jsonl", "a") as file:
        file.write("{oops\n" * 70_000)
    spec, tally = RowSpec(recipe), Tally()
    shaper = Shaper(spec, Reference.load(spec.tokenizer, False), "a", tally)
    part = Part.whole(find_inputs(recipe)["a"].files[0])
    tracemalloc.start()
    try:
        for documents in read_documents(recipe, "a", part):
            shaper.shape(documents)
        del documents
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert (tally.dropped, len(tally.bad_rows)) == ({"bad_row": 70_000}, 1000)
    assert held < 70_000 * 20


def test_a_data_file_in_place_of_a_recipe_gets_advice_that_works_for_preview(tmp_path):
    with pytest.raises(wdsprep.RecipeError, match=r"in a recipe, as in sources.*wdsprep write FILE -o OUT --tokenizer"):
        wdsprep.preview(jsonl(tmp_path / "a.jsonl", TEXTS))


def test_an_output_format_is_not_sent_to_the_sources(tmp_path):
    with pytest.raises(wdsprep.RecipeError, match="output is always WebDataset tars"):
        wdsprep.write(recipe_for(tmp_path, TEXTS), tmp_path / "out", overrides={"output.format": "bin"})


@pytest.mark.parametrize("name", ["train-000000.tar", "manifest.json"])
def test_info_on_a_file_of_a_dataset_names_its_folder(tmp_path, bucket, name):
    for url in (tmp_path / "out", f"{bucket}/out"):
        wdsprep.write(recipe_for(tmp_path, TEXTS[:5]), url)
        with pytest.raises(DatasetError, match=f"a dataset is a folder. Try {url}\\.$"):
            wdsprep.info(f"{url}/{name}")


def test_a_home_that_cannot_be_written_names_the_scratch_option(tmp_path, bucket, monkeypatch):
    (tmp_path / "home").write_text("not a folder, which stops root too")
    monkeypatch.setenv("WDSPREP_CACHE", str(tmp_path / "home/cache"))
    with pytest.raises(wdsprep.WdsprepError, match=r"cannot keep scratch files in .*home/cache.* Give --scratch"):
        wdsprep.write(recipe_for(tmp_path, TEXTS), bucket)
    assert wdsprep.write(recipe_for(tmp_path, TEXTS), bucket, scratch=tmp_path / "s").splits["train"].samples == 400


def test_too_few_file_descriptors_are_named_with_the_fix(tmp_path):
    write(tmp_path, TEXTS)
    flags = ["-o", tmp_path / "new", "--tokenizer", GPT2, "--pack", 8, "--workers", 16]
    failed = run_cli(
        "write", tmp_path / "a.jsonl", *flags, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))
    )
    assert (failed.returncode, "unexpected" in failed.stderr) == (1, False)
    assert "ulimit -n" in failed.stderr


def test_progress_in_a_log_is_whole_plain_lines_and_few(capsys, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    with console.progress("tokenize", 600, "task") as bar:
        for _ in range(600):  # Two minutes.
            now[0] += 0.2
            bar.update()
    log = capsys.readouterr().err
    assert log.isascii() and "\r" not in log
    assert 4 <= len(log.splitlines()) <= 8
    assert all(line.startswith("tokenize: ") for line in log.splitlines())
    assert "100% 600/600" in log.splitlines()[-1]


def test_info_shows_each_sources_share_of_the_tokens(tmp_path):
    texts = {"web": TEXTS[:300], "books": TEXTS[300:]}
    write(tmp_path, [], sources={name: {"files": jsonl(tmp_path / f"{name}.jsonl", texts[name])} for name in texts})
    tokens = {name: sum(map(len, ids_of(texts[name]))) for name in texts}
    shown = run_cli("info", tmp_path / "out").stdout
    for name in texts:
        assert f"{name}: {tokens[name] / sum(tokens.values()):.1%} of the tokens, {tokens[name]:,} in" in shown
