import json
import os
import resource
import signal
import subprocess

import psutil
import pytest

import wdsprep
from tests.support.processes import WDSPREP, heed_ctrl_c, run_cli, wait_until
from tests.wdsprep.support import PYTHIA, column, files_of, ids_of, jsonl, recipe_for, sentences
from wdsprep.execution.resources import default_workers
from wdsprep.stages import publish
from wdsprep.storage import lease

TEXTS = sentences(200)


def interrupt_before_shards(recipe, out):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(publish, "plan_shards", None)
        wdsprep.write(recipe, out)


def test_a_finished_job_is_left_alone_and_another_needs_overwrite(tmp_path, capsys):
    recipe, out = recipe_for(tmp_path, TEXTS, output={"shard_size": 50_000}), tmp_path / "out"
    wdsprep.write(recipe, out)
    for name in ("notes.txt", "train-000099.tar"):
        (out / name).write_text("mine")
    times = {path: path.stat().st_mtime_ns for path in out.glob("*.*") if path.is_file()}
    wdsprep.write(recipe, out)
    assert "Nothing to do" in capsys.readouterr().err
    with pytest.raises(wdsprep.WdsprepError, match="--overwrite"):
        wdsprep.write(recipe, out, limit=5)
    assert {path: path.stat().st_mtime_ns for path in times} == times

    wdsprep.write(recipe, out, limit=5, overwrite=True)
    assert {path.name for path in out.glob("*.t*")} == {"notes.txt", "train-000099.tar", "train-000000.tar"}
    assert len(list(out.glob(".wdsprep/index/*"))) == 1
    assert "train-*" not in (out / "README.md").read_text()


def test_bad_input_leaves_the_old_dataset_whole_under_overwrite(tmp_path):
    recipe = recipe_for(tmp_path, TEXTS)
    wdsprep.write(recipe, tmp_path / "out")
    with open(tmp_path / "a.jsonl", "a") as file:
        file.write("{oops\n")
    with pytest.raises(wdsprep.WdsprepError, match="201"):
        wdsprep.write(recipe, tmp_path / "out", overwrite=True)
    assert wdsprep.verify(tmp_path / "out").splits["train"].samples == 200


@pytest.mark.parametrize("name", ["README.md", "manifest.json", "train-000000.tar", "train-000002.tar"])
def test_a_file_that_we_did_not_write_is_never_replaced(tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("mine")
    with pytest.raises(wdsprep.WdsprepError, match=f"{name} exists, and wdsprep did not write it"):
        wdsprep.write(recipe_for(tmp_path, TEXTS, output={"shard_size": 50_000}), tmp_path / "out", overwrite=True)
    assert (tmp_path / "out" / name).read_text() == "mine"


@pytest.mark.parametrize("change", ["recipe", "tokenizer", "map", "input"])
def test_old_work_is_not_mixed_into_a_changed_job(tmp_path, change):
    (tmp_path / "m.py").write_text("def edit(row):\n    return {'text': row['text'] + 'a'}\n")
    recipe = recipe_for(tmp_path, TEXTS, source={"map": f"{tmp_path}/m.py:edit"})
    interrupt_before_shards(recipe, tmp_path / "out")
    texts, name = [text + "a" for text in TEXTS], recipe["tokenizer"]
    if change == "recipe":
        recipe["sources"]["a"]["text"], texts = "{text}!", [text + "!" for text in texts]
    elif change == "tokenizer":
        name = recipe["tokenizer"] = PYTHIA
    elif change == "map":
        (tmp_path / "m.py").write_text("def edit(row):\n    return {'text': row['text'] + 'b'}\n")
        texts = [text + "b" for text in TEXTS]
    else:
        before = os.stat(tmp_path / "a.jsonl")
        jsonl(tmp_path / "a.jsonl", TEXTS[::-1])
        os.utime(tmp_path / "a.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
        texts.reverse()
    wdsprep.write(recipe, tmp_path / "out")
    assert column(tmp_path / "out") == ids_of(texts, name)
    assert not (tmp_path / "out/.wdsprep/scratch").exists()


def test_damaged_scratch_is_noticed_and_done_again(tmp_path):
    recipe = recipe_for(tmp_path, TEXTS)
    interrupt_before_shards(recipe, tmp_path / "out")
    (spill,) = tmp_path.glob("out/.wdsprep/scratch/*/read-*-0")
    data = bytearray(spill.read_bytes())
    data[len(data) // 2] ^= 1
    spill.write_bytes(data)
    with pytest.raises(wdsprep.WdsprepError, match="is damaged"):
        wdsprep.write(recipe, tmp_path / "out")
    wdsprep.write(recipe, tmp_path / "out")
    assert column(tmp_path / "out") == ids_of(TEXTS)


@pytest.fixture
def stalled(tmp_path):
    """A real writer whose map function waits while the file `stall` exists, and the id of that worker.

    It waits in the last row, which the check of the first rows does not reach.
    """
    (tmp_path / "m.py").write_text(
        "import os, pathlib, time\n"
        "def wait(row, flag):\n"
        "    while os.path.exists(flag) and row['text'].startswith('0:199 '):\n"
        "        pathlib.Path(f'{flag}.{os.getpid()}').touch()\n"
        "        time.sleep(0.05)\n"
        "    return row\n"
    )
    (tmp_path / "stall").touch()
    source = {"map": {"fn": "m.py:wait", "args": {"flag": str(tmp_path / "stall")}}}
    (tmp_path / "r.yaml").write_text(json.dumps(recipe_for(tmp_path, TEXTS, source=source, output="out")))
    command = [*WDSPREP, "write", tmp_path / "r.yaml", "--workers", "2"]
    writer = subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
        preexec_fn=heed_ctrl_c,
    )
    try:
        wait_until(lambda: list(tmp_path.glob("stall.*")), "the worker")
        yield writer, int(next(tmp_path.glob("stall.*")).suffix[1:])
    finally:
        writer.kill()
        writer.wait()


@pytest.mark.parametrize(("how", "message"), [("ctrl-c", "interrupted"), ("worker", "killed"), ("driver", None)])
@pytest.mark.slow
def test_a_stopped_run_says_how_to_go_on_and_leaves_no_process_or_lock(tmp_path, stalled, how, message):
    writer, worker = stalled
    children = psutil.Process(writer.pid).children()
    if how == "ctrl-c":
        os.killpg(writer.pid, signal.SIGINT)
    else:
        os.kill(worker if how == "worker" else writer.pid, signal.SIGKILL)
    errors = writer.communicate(timeout=60)[1]
    if message:
        assert (writer.returncode, "Traceback" in errors) == (1, False), errors
        assert message in errors
        assert "run the same command again" in errors
    wait_until(lambda: not any(c.is_running() and c.status() != "zombie" for c in children), "the workers' end")
    assert not (tmp_path / "out/manifest.json").exists()
    (tmp_path / "stall").unlink()
    wdsprep.write(tmp_path / "r.yaml")
    assert column(tmp_path / "out") == ids_of(TEXTS)


def test_a_second_writer_is_refused_and_spoils_nothing(tmp_path, stalled):
    with pytest.raises(wdsprep.WdsprepError, match=f"another writer .process {stalled[0].pid}"):
        wdsprep.write(tmp_path / "r.yaml", overrides={"sources.a.map": None}, limit=3, overwrite=True)
    (tmp_path / "stall").unlink()
    assert stalled[0].wait(60) == 0
    assert column(tmp_path / "out") == ids_of(TEXTS)


@pytest.mark.slow
def test_a_writer_on_another_machine_is_known_by_its_beat(tmp_path, stalled, monkeypatch):
    monkeypatch.setattr(lease, "_is_running", lambda claim: None)
    other = {"overrides": {"sources.a.map": None}, "limit": 3}
    with pytest.raises(wdsprep.WdsprepError, match="another writer"):
        wdsprep.write(tmp_path / "r.yaml", **other)

    os.killpg(stalled[0].pid, signal.SIGSTOP)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.5)
    wdsprep.write(tmp_path / "r.yaml", **other)
    (tmp_path / "stall").unlink()
    os.killpg(stalled[0].pid, signal.SIGCONT)
    assert "another took over" in stalled[0].communicate(timeout=60)[1]
    assert wdsprep.verify(tmp_path / "out").splits["train"].samples == 3


def test_a_full_disk_is_named_and_the_rerun_goes_on(tmp_path):
    (tmp_path / "r.yaml").write_text(json.dumps(recipe_for(tmp_path, TEXTS, output="out")))
    wdsprep.write(tmp_path / "r.yaml", tmp_path / "clean")
    full = run_cli(
        "write", tmp_path / "r.yaml", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
    )
    assert (full.returncode, "Traceback" in full.stderr) == (1, False)
    assert "The disk is full" in full.stderr
    assert not list(tmp_path.glob("out/*.*[rn]"))
    wdsprep.write(tmp_path / "r.yaml")
    assert files_of(tmp_path / "out") == files_of(tmp_path / "clean")


def test_too_little_scratch_space_is_a_warning_before_the_work(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("shutil.disk_usage", lambda path: psutil.disk_usage(path)._replace(free=1000))
    wdsprep.write(recipe_for(tmp_path, TEXTS), tmp_path / "out")
    errors = capsys.readouterr().err
    assert errors.index("Point --scratch at a larger disk") < errors.index("tokenize:")


@pytest.mark.parametrize(
    ("membership", "files", "workers"),
    [
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000", "pod/memory.max": "max"}, 64),
        ("0::/pod/box", {"pod/box/cpu.max": "350000 100000"}, 4),
        ("0::/pod/box", {"pod/box/cpu.max": "800000 100000", "pod/memory.max": "6500000000"}, 3),
        (
            "4:cpu,cpuacct:/\n5:memory:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            2,
        ),
        ("5:memory:/docker/a", {"memory/memory.limit_in_bytes": "500000000"}, 1),
    ],
)
def test_the_default_worker_count_respects_the_container(tmp_path, monkeypatch, membership, files, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    memory = psutil.virtual_memory()._replace(total=10**12)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    for name, text in {"self": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert default_workers(tmp_path, tmp_path / "self") == workers
