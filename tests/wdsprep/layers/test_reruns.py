"""A write on a base that is run again: after its end, after an error, and after a kill."""

import os
import random
import re
import shutil
import sys

import pytest
import torch
from safetensors.torch import save_file

import wdsprep
from tests.train_io.helpers import Job
from tests.wdsprep.killing import finished_tasks, kill, watch
from tests.wdsprep.layers.support import ROWS, checked_numbers, of_number, stored, write_base, write_layer
from tests.wdsprep.support import files_of
from wdsprep import WdsprepError

KILLS = int(os.environ.get("WDSPREP_KILLS", 3))
CODE = """\
import os, pathlib, torch
from safetensors.torch import load_file

def load(device, run):
    step = int(pathlib.Path(__file__).with_name("step").read_text())
    step += load_file(os.path.join(run, "w.safetensors"))["w"]

    def of_number(number):
        assert number != 80 or not os.environ.get("FAILS")
        if number > 20:
            import later
            return number + step + later.EXTRA
        return torch.tensor(number * float(os.environ.get("FACTOR", 1)))

    return lambda batch: [of_number(number) for number in batch["number"].tolist()]
"""
WRAPPER = """\
import first

def load(device, run):
    inner = first.load(device, run)
    return lambda batch: [value.clamp(max=30) for value in inner(batch)]
"""
EDITS = {  # Only the last changes a row that is tried at the start.
    "code": lambda folder, _: (folder / "first.py").write_text(CODE.replace("> 20", "> 10")),
    "later import": lambda folder, _: (folder / "later.py").write_text("EXTRA = 1"),
    "file": lambda folder, _: (folder / "step").write_text("2"),
    "weights": lambda folder, _: save_file({"w": torch.tensor(1.0)}, folder / "run/w.safetensors"),
    "another file": lambda folder, _: (folder / "second.py").write_text(WRAPPER),
    "environment": lambda _, monkeypatch: monkeypatch.setenv("FACTOR", "1.01"),
}


@pytest.fixture
def write(tmp_path, base, monkeypatch):
    (tmp_path / "first.py").write_text(CODE)
    (tmp_path / "later.py").write_text("EXTRA = 0")
    (tmp_path / "step").write_text("1")
    (tmp_path / "run").mkdir()
    save_file({"w": torch.tensor(0.0)}, tmp_path / "run/w.safetensors")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(name="out", **options):
        file = tmp_path / ("second.py" if (tmp_path / "second.py").exists() else "first.py")
        entry = {"fn": f"{file}:load", "args": {"run": tmp_path / "run"}, "inputs": "number", "batch_size": 4}
        try:
            return write_layer(base, tmp_path / name, embed={"new": entry}, **options)
        finally:  # As a device's own process would end.
            for module in ("first", "later"):
                sys.modules.pop(module, None)

    return write


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_function_is_never_nothing_to_do(tmp_path, write, edit, monkeypatch, capsys):
    before, values = files_of(write()), stored(tmp_path / "out", "new")
    assert files_of(write()) == before
    assert capsys.readouterr().err.count("Nothing to do") == 1
    EDITS[edit](tmp_path, monkeypatch)
    with pytest.raises(WdsprepError, match=r"a function under embed has changed.*--overwrite"):
        write()
    assert files_of(tmp_path / "out") == before
    assert files_of(write(overwrite=True)) == files_of(write("clean"))
    assert stored(tmp_path / "out", "new") != values


@pytest.mark.parametrize("edit", [*EDITS, None])
def test_unfinished_work_is_kept_only_for_the_same_function(tmp_path, write, edit, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(WdsprepError, match="row 80"):
        patch.setenv("FAILS", "yes")
        watch(patch.setattr, tmp_path / "first.log")
        write()
    if edit:
        EDITS[edit](tmp_path, monkeypatch)
    with monkeypatch.context() as patch:
        watch(patch.setattr, tmp_path / "second.log")
        write()
    assert files_of(tmp_path / "out") == files_of(write("clean"))
    repeated = finished_tasks(tmp_path / "first.log") & finished_tasks(tmp_path / "second.log")
    assert any(task.startswith("compute") for task in repeated) == bool(edit)
    assert ("Starting anew" in capsys.readouterr().err) == bool(edit)


def test_a_functions_own_log_is_no_change(tmp_path, base, capsys):
    for _ in range(3):
        write_layer(base, tmp_path / "out", embed={"new": of_number(args={"log": str(tmp_path / "log")})})
    assert capsys.readouterr().err.count("Nothing to do") == 2


def test_another_threshold_replaces_a_subset_and_leaves_none_of_its_files(tmp_path, with_columns):
    out = write_layer(with_columns, tmp_path / "out", {"new_score": {"min": 0.3}})
    with pytest.raises(WdsprepError, match="another recipe"):
        write_layer(with_columns, out, {"new_score": {"min": 0.8}})
    write_layer(with_columns, out, {"new_score": {"min": 0.8}}, overwrite=True)
    assert files_of(out) == files_of(write_layer(with_columns, tmp_path / "clean", {"new_score": {"min": 0.8}}))
    min(out.glob(".wdsprep/index/*.rows")).unlink()
    with pytest.raises(WdsprepError, match=r"a file of \.wdsprep/index is missing"):
        write_layer(with_columns, out, {"new_score": {"min": 0.8}})


def test_a_rerun_finds_a_base_that_has_moved_and_refuses_one_that_was_replaced(tmp_path):
    out = write_layer(write_base(tmp_path), tmp_path / "out", embed={"new": of_number()})
    written = {tar: tar.stat().st_mtime_ns for tar in out.glob("*.tar")}
    write_layer(moved := shutil.move(tmp_path / "base", tmp_path / "moved"), out, embed={"new": of_number()})
    assert stored(out) == list(range(ROWS))
    assert written == {tar: tar.stat().st_mtime_ns for tar in out.glob("*.tar")}
    with pytest.raises(WdsprepError, match="another recipe, tokenizer or input"):
        write_layer(write_base(tmp_path, moved, first=1), out, embed={"new": of_number()})


def recipe_on(base):
    where = {"animal": ["cat", "owl"], "new_score": {"min": 0.1}}
    return {"base": str(base), "embed": {"new": of_number()}, "filter": {"where": where}}


def kill_and_rerun(folder, place, scratch, choose_moment, workers):
    """Returns the tasks that were finished at the kill."""
    recipe = recipe_on(write_base(folder, f"{place}/base"))
    base_files = files_of(f"{place}/base")
    with pytest.MonkeyPatch.context() as patch:
        watch(patch.setattr, folder / "clean.log")
        wdsprep.write(recipe, f"{place}/clean", workers=1, scratch=scratch)
    kill(recipe, folder, f"{place}/out", scratch, *choose_moment((folder / "clean.log").read_text()), workers)
    with pytest.MonkeyPatch.context() as patch:
        watch(patch.setattr, folder / "second.log")
        wdsprep.write(recipe, f"{place}/out", workers=3 - workers, scratch=scratch)
    assert files_of(f"{place}/out") == files_of(f"{place}/clean")
    assert files_of(f"{place}/base") == base_files
    rows = sorted(row for step in Job(f"{place}/out", 8, ids=checked_numbers).steps() for row in step)
    assert rows == [n for n in range(ROWS) if n % 3 != 1 and n % 10]
    before, after = (finished_tasks(folder / log) for log in ("first.log", "second.log"))
    assert not [task for task in before & after if task.startswith(("compute", "shard"))]
    return before


@pytest.mark.slow
def test_a_kill_loses_no_finished_shard(tmp_path, capsys):
    finished = kill_and_rerun(tmp_path, tmp_path, None, lambda _: ("after write shard.*done", 1), 1)
    assert {"compute", "shard"} <= {task.partition("-")[0] for task in finished}
    assert "shards were finished already" in capsys.readouterr().err


@pytest.mark.s3
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(KILLS))
def test_a_kill_at_a_seeded_moment_gives_the_bytes_of_a_clean_run(request, tmp_path, seed):
    def choose_moment(log):
        # How often a lease beats, and how far the first tasks run ahead, differs from run to run.
        pattern = r"^\w+ (publish|write (compute|shard|trial))"
        return pattern, random.Random(seed).randint(1, len(re.findall(pattern, log, re.MULTILINE)))

    place = request.getfixturevalue("bucket") if seed % 3 else tmp_path
    scratch = [None, str(tmp_path / "scratch"), f"{place}/scratch"][seed % 3]
    kill_and_rerun(tmp_path, place, scratch, choose_moment, workers=1 + seed % 2)
