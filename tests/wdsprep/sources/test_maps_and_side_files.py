"""A map runs as it is on the disk, in processes of its own; and no rerun takes over rows that have changed since."""

import importlib
import json
import os
import sqlite3
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wdsprep
from tests.support.gpu import needs_gpu
from tests.support.images import photo
from tests.wdsprep.support import recipe_for, samples_of, sentences
from wdsprep import WdsprepError, processes
from wdsprep.storage import output

KEEP = {"keep": {"kept": "{text}"}}


def kept(folder):
    return {sample["kept"] for sample in samples_of(folder / "out")}


def mapped(folder, code, rows=("x",), **keys):
    (folder / "m.py").write_text(code)
    return recipe_for(folder, rows, source={"map": f"{folder}/m.py:f"}, **KEEP, **keys)


def save_to_sqlite(folder, word):
    with sqlite3.connect(folder / "words.db") as database:
        database.executescript(f"drop table if exists t; create table t(w); insert into t values ('{word}')")


# A map's expression for a word, and how to change that word.
NOTED = {
    "a module": ("__import__('rules').WORD", lambda folder, word: (folder / "rules.py").write_text(f"WORD = {word!r}")),
    "a file": ("open(HERE + '/word').read()", lambda folder, word: (folder / "word").write_text(word)),
    "a database": ("sqlite3.connect(HERE + '/words.db').execute('select w from t').fetchone()[0]", save_to_sqlite),
    "a file that Arrow opens": (
        "pq.read_table(HERE + '/w.parquet')['w'][0].as_py()",
        lambda folder, word: pq.write_table(pa.table({"w": [word]}), folder / "w.parquet"),
    ),
}
UNSEEN = {
    "a program's output": (
        "subprocess.check_output('cat word', shell=True, cwd=HERE, text=True)",
        lambda folder, word: (folder / "word").write_text(word),
    ),
}
WORD_MAP = """
import functools, os, sqlite3, subprocess
import pyarrow.parquet as pq
HERE = os.path.dirname(__file__)
word = functools.cache(lambda: {})
def f(row):
    return {{"text": word()}}
"""


@pytest.mark.slow
@pytest.mark.parametrize(("expression", "change"), (NOTED | UNSEEN).values(), ids=NOTED | UNSEEN)
def test_there_is_nothing_to_do_only_while_a_map_gives_the_same_rows(tmp_path, capsys, expression, change):
    change(tmp_path, "old")
    recipe = mapped(tmp_path, WORD_MAP.format(expression))
    for _ in range(2):
        wdsprep.write(recipe, tmp_path / "out")
    assert "Nothing to do" in capsys.readouterr().err
    change(tmp_path, "new")
    with pytest.raises(WdsprepError, match=r"sources\.a now gives other rows.*--overwrite"):
        wdsprep.write(recipe, tmp_path / "out")
    assert kept(tmp_path) == {"old"}
    assert not [path for path in (tmp_path / "out/.wdsprep").glob("scratch/**/*") if path.is_file()]
    wdsprep.write(recipe, tmp_path / "out", overwrite=True)
    assert kept(tmp_path) == {"new"}


def test_a_map_under_a_limit_is_compared_on_the_rows_that_were_read(tmp_path, capsys, small_units):
    recipe = mapped(tmp_path, "def f(row):\n    return row\n", sentences(900), limit={"train": 300}, dedup=True)
    for workers in (1, 2):
        wdsprep.write(recipe, tmp_path / "out", workers=workers)
    assert "Nothing to do" in capsys.readouterr().err


def stop_late(recipe, folder):
    """All rows have been read when the empty split shows."""
    with pytest.raises(WdsprepError, match="empty_split"):
        wdsprep.write(recipe | {"holdout": 1e-9}, folder / "out", workers=2)
    return lambda: wdsprep.write(recipe | {"holdout": 1e-9, "allow": "empty_split"}, folder / "out", workers=2)


@pytest.mark.slow
@pytest.mark.parametrize(("expression", "change"), NOTED.values(), ids=NOTED)
@pytest.mark.parametrize("word", ["old", "new"])
def test_unfinished_work_is_kept_unless_what_its_map_read_has_changed(
    tmp_path, capsys, small_units, expression, change, word
):
    change(tmp_path, "old")
    go_on = stop_late(mapped(tmp_path, WORD_MAP.format(expression), sentences(300)), tmp_path)
    if word == "new":
        change(tmp_path, word)
    go_on()
    assert kept(tmp_path) == {word}
    assert ("Resumed" if word == "old" else "Starting anew") in capsys.readouterr().err


def test_unfinished_work_is_not_taken_over_by_another_map_or_another_folder_of_images(tmp_path):
    for number, name in enumerate(("old", "new")):
        (folder := tmp_path / name).mkdir()
        (folder / "x.jpg").write_bytes(photo(number))
        with_map = mapped(folder, f"def f(row):\n    return {{'text': '{name}'}}\n")
        with_images = recipe_for(folder, ["x"], keep={"photo": {"image": "{text}.jpg"}})
        go_on = [stop_late(with_map, tmp_path), stop_late(with_images, tmp_path / "images")]
    for each in go_on:
        each()
    assert kept(tmp_path) == {"new"}
    assert samples_of(tmp_path / "images/out")[0]["photo"] == photo(1)


def with_photos(folder, count, **image):
    for number in range(count):
        (folder / f"{number}.jpg").write_bytes(photo(number))
    keep = {"photo": {"image": "{text}.jpg", **image}}
    return recipe_for(folder, list(map(str, range(count))), source={"on_error": "skip"}, keep=keep)


@pytest.mark.parametrize("change", [lambda path: path.write_bytes(photo(999)), os.unlink])
def test_there_is_nothing_to_do_only_while_every_image_is_the_same(tmp_path, capsys, change):
    recipe = with_photos(tmp_path, 140)
    wdsprep.write(recipe, tmp_path / "out")
    (tmp_path / "135.jpg").touch()
    wdsprep.write(recipe, tmp_path / "out")
    assert "Nothing to do" in capsys.readouterr().err
    change(tmp_path / "135.jpg")
    with pytest.raises(WdsprepError, match="--overwrite"):
        wdsprep.write(recipe, tmp_path / "out")


def test_an_image_that_arrives_before_a_write_resumes_is_stored(tmp_path):
    recipe = with_photos(tmp_path, 20)
    (tmp_path / "7.jpg").rename(tmp_path / "late")
    go_on = stop_late(recipe, tmp_path)
    (tmp_path / "late").rename(tmp_path / "7.jpg")
    go_on()
    assert [sample["photo"] for sample in samples_of(tmp_path / "out")] == list(map(photo, range(20)))


def test_an_image_that_arrives_in_a_bucket_before_a_write_resumes_is_stored(tmp_path, s3, bucket):
    s3.pipe({f"{bucket}/a.jsonl": b'{"text": "0"}\n{"text": "1"}\n', f"{bucket}/0.jpg": photo(0)})
    source = {"files": f"{bucket}/a.jsonl", "on_error": "skip"}
    go_on = stop_late(recipe_for(tmp_path, [], source=source, keep={"photo": {"image": "{text}.jpg"}}), tmp_path)
    s3.pipe(f"{bucket}/1.jpg", photo(1))
    assert go_on().splits["train"].samples == 2


def test_a_dataset_of_another_release_is_not_taken_for_this_ones(tmp_path, monkeypatch):
    recipe = recipe_for(tmp_path, ["a"])
    wdsprep.write(recipe, tmp_path / "out")
    monkeypatch.setattr(output, "__version__", "9.0")
    with pytest.raises(WdsprepError, match=r"from wdsprep [\d.]+, and 9\.0 may store other rows.*--overwrite"):
        wdsprep.write(recipe, tmp_path / "out")


def test_an_edit_reaches_modules_that_the_notebook_has_imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "notebook_maps.py").write_text("from notebook_rules import WORD\nf = lambda row: {'text': WORD}\n")
    (rules := tmp_path / "notebook_rules.py").write_text("WORD = 'old'")
    assert importlib.import_module("notebook_maps").f({}) == {"text": "old"}
    before = rules.stat()
    rules.write_text("WORD = 'new'")
    os.utime(rules, ns=(before.st_atime_ns, before.st_mtime_ns))  # Python's own bytecode cache then misses it.
    recipe = recipe_for(tmp_path, ["x"], source={"map": "notebook_maps:f"}, **KEEP)
    assert wdsprep.preview(recipe).samples[0].extras["kept"] == "new"
    wdsprep.write(recipe, tmp_path / "out")
    assert kept(tmp_path) == {"new"}


@pytest.mark.parametrize("verb", [wdsprep.preview, lambda recipe: wdsprep.write(recipe, recipe["output"])])
def test_a_map_that_ends_its_process_with_success_fails_the_write(tmp_path, verb):
    recipe = mapped(tmp_path, "import os\ndef f(row):\n    os._exit(0)\n", output=str(tmp_path / "out"))
    with pytest.raises(WdsprepError, match=r"m\.py:f on its first rows exited with status 0"):
        verb(recipe)


TORCH_MAP = """
import torch
def f(row):
    ones = torch.ones(1, 3, 256, 256, device={device!r})
    return {{"text": str(int(torch.nn.functional.conv2d(ones, ones[..., :8, :8], stride=8).max()))}}
"""
SCRIPT_WITHOUT_MAIN_GUARD = """
import json, sys
import wdsprep, m
m.f({})  # The user's own process has started torch's threads, or the GPU.
wdsprep.preview(json.loads(sys.argv[1]))
wdsprep.write(json.loads(sys.argv[1]), "out", workers=2)
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_map_may_use_torch_even_after_the_users_script_has(tmp_path, device):
    recipe = mapped(tmp_path, TORCH_MAP.format(device=device), ["word " * 2000] * 100)
    (tmp_path / "script.py").write_text(SCRIPT_WITHOUT_MAIN_GUARD)
    command, environment = [sys.executable, "script.py", json.dumps(recipe)], os.environ | {"OMP_NUM_THREADS": "2"}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=200)
    assert kept(tmp_path) == {str(3 * 8 * 8)}


def test_workers_are_new_interpreters_where_the_driver_may_hold_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "has_gpu_driver", lambda: True)
    recipe = mapped(tmp_path, "import sys\ndef f(row):\n    return {'text': str('pytest' in sys.modules)}\n")
    wdsprep.write(recipe, tmp_path / "out", workers=2)
    assert kept(tmp_path) == {"False"}
