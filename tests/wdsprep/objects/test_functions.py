"""Callables as `map`, `fn` and `sample_transform`."""

import collections
import functools
import importlib
import os
import pathlib
import subprocess
import sys
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wdsprep
from tests.wdsprep.layers.support import ROWS, stored, write_base, write_layer
from tests.wdsprep.support import samples_of
from wdsprep import RecipeError, WdsprepError, processes
from wdsprep.stages import count

WORDS = ["cat", "dog", "owl"]


def recipe(function):
    return {"sources": {"a": {"rows": WORDS, "map": function}}, "keep": {"text": "{text}"}, "shuffle": False}


def mapped(folder, function, **options):
    wdsprep.write(recipe(function), folder, workers=1, **options)
    return [sample["text"] for sample in samples_of(folder)]


def appending(suffix):
    return lambda row: {"text": row["text"] + suffix}


def append(row, suffix):
    return {"text": row["text"] + suffix}


class Appender:
    def __init__(self, suffix):
        self.suffix = suffix

    def __call__(self, row):
        return append(row, self.suffix)


FORMS = {
    "closure": appending,
    "partial": lambda suffix: functools.partial(append, suffix=suffix),
    "instance": Appender,
    "method": lambda suffix: Appender(suffix).__call__,
    "object in args": lambda suffix: {"fn": lambda row, other: other(row), "args": {"other": Appender(suffix)}},
}


@pytest.mark.parametrize("form", FORMS)
def test_any_callable_maps_and_a_rerun_is_never_stale(tmp_path, form, capsys):
    assert mapped(tmp_path, FORMS[form]("s")) == ["cats", "dogs", "owls"]
    mapped(tmp_path, FORMS[form]("s"))
    assert "Nothing to do" in capsys.readouterr().err
    with pytest.raises(WdsprepError, match="--overwrite"):
        mapped(tmp_path, FORMS[form]("!"))


def test_a_preview_and_an_override_take_a_lambda():
    shown = wdsprep.preview(recipe(appending("")), overrides={"sources.a.map.fn": lambda row: {"text": "same"}})
    assert "same" in str(shown.samples[0])


def test_a_callable_reaches_workers_that_are_not_forked(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "has_gpu_driver", lambda: True)
    assert mapped(tmp_path, appending("s")) == ["cats", "dogs", "owls"]


def interrupted(folder, function, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(count, "count_rows", lambda *_: 1 / 0)
        mapped(folder, function)


HELPERS = """
import enum, functools
SUFFIX = "s"
Kind = enum.Enum("Kind", ["PET", "BIRD"])
@functools.cache
def cached_suffix():
    return SUFFIX
def clean(row):
    return {"text": row["text"] + cached_suffix()}
"""


@pytest.fixture
def helpers(tmp_path, monkeypatch):
    """A module beside the notebook."""
    (tmp_path / "helpers.py").write_text(HELPERS)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("helpers")
    del sys.modules["helpers"]


@pytest.mark.parametrize("through_module", [False, True])
def test_what_a_notebook_sets_in_its_module_counts_also_for_unfinished_work(
    tmp_path, helpers, monkeypatch, through_module
):
    function = (lambda row: helpers.clean(row)) if through_module else helpers.clean
    interrupted(tmp_path / "out", function, monkeypatch)
    helpers.SUFFIX = "!"
    assert mapped(tmp_path / "out", function) == ["cat!", "dog!", "owl!"]


@pytest.mark.parametrize("is_forked", [True, False])
def test_the_rows_and_the_map_share_the_users_classes(tmp_path, helpers, monkeypatch, is_forked):
    monkeypatch.setattr(processes, "has_gpu_driver", lambda: not is_forked)
    rows = [{"text": "cat", "kind": helpers.Kind.PET}, {"text": "owl", "kind": helpers.Kind.BIRD}]
    pets = recipe(lambda row: row if row["kind"] is helpers.Kind.PET else None)
    wdsprep.write(pets, tmp_path / "out", workers=1, overrides={"sources.a.rows": rows})
    assert [sample["text"] for sample in samples_of(tmp_path / "out")] == ["cat"]


@pytest.mark.parametrize("as_override", [False, True])
def test_a_callables_args_arrive_as_they_are(tmp_path, as_override):
    def describe(row, value=None):
        return {"text": repr(value)}

    value = [("a", 1), collections.Counter("a"), pathlib.Path("a")]
    function = describe if as_override else {"fn": describe, "args": {"value": value}}
    overrides = {"sources.a.map.args.value": value} if as_override else None
    assert mapped(tmp_path, function, overrides=overrides) == [repr(value)] * 3


def test_unfinished_work_is_resumed_with_the_same_closure_and_not_with_another(tmp_path, monkeypatch, capsys):
    for name in ("same", "other"):
        interrupted(tmp_path / name, appending("s"), monkeypatch)
    assert mapped(tmp_path / "other", appending("!")) == ["cat!", "dog!", "owl!"]
    assert "Resumed" not in capsys.readouterr().err
    assert mapped(tmp_path / "same", appending("s")) == ["cats", "dogs", "owls"]
    assert "Resumed" in capsys.readouterr().err


def test_unfinished_work_is_not_resumed_after_a_change_to_a_file_that_a_lambda_reads(tmp_path, monkeypatch):
    def function(row):
        return append(row, (tmp_path / "suffix.txt").read_text())

    (tmp_path / "suffix.txt").write_text("s")
    interrupted(tmp_path / "out", function, monkeypatch)
    (tmp_path / "suffix.txt").write_text("!")
    assert mapped(tmp_path / "out", function) == ["cat!", "dog!", "owl!"]


def test_the_manifest_has_a_callables_own_reasons_and_nothing_that_it_holds(tmp_path):
    secret = "my secret key"

    def choose(row):
        return {"cat": "not a bird", "dog": secret}.get(row["text"], row)

    manifest = wdsprep.write(recipe(choose), tmp_path, workers=1)
    assert manifest.sources["a"].dropped == {"not a bird": 1, "map": 1}
    assert manifest.recipe["sources"]["a"]["map"]["fn"] == "choose"
    assert secret not in (tmp_path / "manifest.json").read_text()


class OnlyHere:
    def __reduce__(self):
        return open, ("/no/such/file",)


@pytest.mark.parametrize(
    ("held", "message"),
    [
        (threading.Lock(), r"sources.a.map.fn .* cannot be sent to a worker \(.*lock.*\"file.py:function\""),
        (OnlyHere(), r"sources.a.map: a worker cannot load <lambda>: FileNotFoundError.*\"file.py:function\""),
    ],
)
def test_what_cannot_reach_a_worker_is_an_error_that_names_the_fix(tmp_path, held, message):
    with pytest.raises(RecipeError, match=message):
        mapped(tmp_path, lambda row: held and row)


def test_a_lambdas_error_has_the_row_and_the_line(tmp_path):
    with pytest.raises(WdsprepError, match=r"rows:index 1: .*<lambda> raised KeyError: 'dog' \(.*\d+\)"):
        mapped(tmp_path, lambda row: {"cat": row}[row["text"]])


@pytest.mark.usefixtures("devices_in_threads")
def test_a_layer_takes_closures_and_knows_them_beyond_the_rows_that_it_tries(tmp_path, capsys):
    def embed(factor, last=ROWS):
        return {
            "new": {
                "fn": lambda device: lambda batch: batch["x"] * factor,
                "sample_transform": lambda row: {"x": row["number"].clip(max=last)},
                "inputs": ["number"],
            }
        }

    base = write_base(tmp_path)
    url = write_layer(base, tmp_path / "layer", embed=embed(3))
    assert stored(url, "new") == [3 * n for n in range(ROWS)]
    write_layer(base, url, embed=embed(3))
    assert "Nothing to do" in capsys.readouterr().err
    with pytest.raises(WdsprepError, match="--overwrite"):
        write_layer(base, url, embed=embed(3, last=80))
    assert wdsprep.preview({"base": base, "embed": {"new": lambda device: lambda batch: batch["number"]}}).rows == ROWS


@pytest.mark.usefixtures("devices_in_threads")
def test_a_layer_is_not_finished_after_a_change_to_a_file_that_only_a_compiled_library_opens(tmp_path):
    def look_up(device, settings):
        values = pq.read_table(settings["path"])["value"].to_numpy()
        return lambda batch: values[batch["number"].numpy().astype(int)]

    base, path = write_base(tmp_path), tmp_path / "values.parquet"
    embed = {"new": {"fn": look_up, "args": {"settings": {"path": path}}, "inputs": ["number"]}}
    pq.write_table(pa.table({"value": [1] * ROWS}), path)
    url = write_layer(base, tmp_path / "layer", embed=embed)
    pq.write_table(pa.table({"value": [1] * (ROWS - 1) + [2]}), path)
    with pytest.raises(WdsprepError, match="--overwrite"):
        write_layer(base, url, embed=embed)


SCRIPT = """
import sys, torch, wdsprep
torch.manual_seed(0)
model = torch.nn.Linear(1, 2)
class Kept:
    NAMES = {"cat", "dog", "bat", "fox"}
def load(device):
    return lambda batch: model(batch["number"][:, None].float()) * ("owl" in {"ant", "owl", "elk"}) * len(Kept.NAMES)
wdsprep.write({"base": sys.argv[1], "embed": {"new": {"fn": load, "inputs": ["number"]}}}, sys.argv[2])
"""


@pytest.mark.slow
def test_a_scripts_function_and_model_are_known_again_in_another_process(tmp_path):
    command, printed = [sys.executable, "-c", SCRIPT, write_base(tmp_path), tmp_path / "layer"], []
    for seed in "12":
        done = subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": seed}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        printed.append("Nothing to do" in done.stderr)
    assert printed == [False, True]
