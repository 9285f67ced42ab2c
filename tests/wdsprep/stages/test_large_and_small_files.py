"""One large file is shared among forks, and small files are read together. Neither changes a byte."""

import csv
import gzip
import io
import json
import os
import random
import signal
import subprocess
import tarfile
import time
from itertools import pairwise

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wdsprep
from tests.support.processes import WDSPREP, heed_ctrl_c, wait_until
from tests.wdsprep.support import GPT2, column, files_of, ids_of, sentences
from wdsprep.execution import exchange, forks
from wdsprep.execution.local_engine import LocalEngine
from wdsprep.sources import limits
from wdsprep.stages import read

# Long rows fill a batch by their bytes, and short ones by their number.
TEXTS = sentences(250) + sentences(350, seed=1, longest=2) + sentences(100, seed=2)
LINES = [json.dumps({"text": text}) for text in TEXTS]
NOTING_MAP = """
import os
def note(row, folder):
    if not os.path.exists(f"{folder}/../out"):  # The first rows are checked before the write, in a process apart.
        return row
    open(f"{folder}/{os.getpid()}", "w").close()
"""
# A worker could otherwise finish so small a file before the driver has offered it the idle cores.
AWAITING_THE_OFFER = """\
    import multiprocessing
    from tests.support.processes import wait_until
    from wdsprep.execution.forks import cores_on_offer
    is_worker = ":" not in multiprocessing.current_process().name
    wait_until(lambda: not is_worker or cores_on_offer() > 1, "the driver's offer", seconds=30)
    return row
"""
# In a fork, a runaway pattern that lets no thread run.
HOLDING_THE_LOCK = """\
    import multiprocessing, re, time
    if multiprocessing.current_process().name.count(":"):
        re.match(r"(a+)+$", "a" * 33 + "b")
    return time.sleep(0.001) or row
"""


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(limits, "BATCH_BYTES", 6000)
    monkeypatch.setattr(limits, "BATCH_ROWS", 70)
    monkeypatch.setattr(limits, "FIRST_TRIAL_ROWS", 8)
    monkeypatch.setattr(exchange, "SPILL_BYTES", 9000)
    monkeypatch.setattr(forks, "SECONDS_ALONE", 0)


@pytest.fixture
def spills(monkeypatch):
    """For each write, how many documents each spill of the training split has."""
    seen, read_sources = [], read.read_sources

    def watched(*arguments):
        intake = read_sources(*arguments)
        seen.append([spill.documents for spill in intake.spills["train"]])
        return intake

    monkeypatch.setattr(read, "read_sources", watched)
    return seen


def gzipped(folder, lines=LINES):
    (folder / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    return {"files": str(folder / "a.jsonl.gz")}


def table(folder):
    with open(folder / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([("text", "number"), *zip(TEXTS, range(len(TEXTS)), strict=True)])
    return {"files": str(folder / "a.csv")}


def array(folder):
    (folder / "a.json").write_text(f"[{','.join(LINES)}]")
    return {"files": str(folder / "a.json")}


def row_group(folder):
    pq.write_table(pa.table({"text": TEXTS}), folder / "a.parquet")
    return {"files": str(folder / "a.parquet")}


def tar(folder):
    with tarfile.open(folder / "a.tar", "w") as file:
        for number, text in enumerate(TEXTS):
            member = tarfile.TarInfo(f"{number}.txt")
            member.size = len(text.encode())
            file.addfile(member, io.BytesIO(text.encode()))
    return {"shards": str(folder / "a.tar")}


def recipe_of(source, mode="ragged", **more):
    return {"tokenizer": GPT2, "sources": {"a": source}, "sequence": {"mode": mode, "length": 128}, **more}


def noted_map(folder, ending="    return row"):
    """A map that leaves a file for each process that calls it while writing `folder`/out, and then runs `ending`."""
    (folder / "m.py").write_text(NOTING_MAP + ending)
    (folder / "pids").mkdir()
    return {"map": {"fn": f"{folder}/m.py:note", "args": {"folder": str(folder / "pids")}}}


def callers(folder):
    return {int(name) for name in os.listdir(folder / "pids")}


@pytest.mark.parametrize("make", [gzipped, table, array, row_group, tar])
def test_one_file_is_shared_among_the_workers_and_keeps_its_order(tmp_path, make):
    source = make(tmp_path) | noted_map(tmp_path, AWAITING_THE_OFFER)
    wdsprep.write(recipe_of(source, shuffle=False), tmp_path / "out", workers=3)
    assert len(callers(tmp_path)) >= 3
    assert column(tmp_path / "out") == [ids_of(text) for text in TEXTS]


def test_one_worker_starts_no_fork(tmp_path):
    wdsprep.write(recipe_of(gzipped(tmp_path) | noted_map(tmp_path)), tmp_path / "out", workers=1)
    assert len(callers(tmp_path)) == 1


def test_a_task_does_not_take_the_cores_that_were_offered_to_an_earlier_one(tmp_path, monkeypatch):
    submit = LocalEngine.submit

    def submit_and_stall(*arguments):
        future = submit(*arguments)
        future.result()
        return future

    (tmp_path / "earlier").mkdir()
    earlier = gzipped(tmp_path) | noted_map(tmp_path / "earlier", AWAITING_THE_OFFER)
    wdsprep.write(recipe_of(earlier), tmp_path / "earlier/out", workers=3)
    monkeypatch.setattr(LocalEngine, "submit", submit_and_stall)
    wdsprep.write(recipe_of(gzipped(tmp_path) | noted_map(tmp_path)), tmp_path / "out", workers=1)
    assert len(callers(tmp_path)) == 1


@pytest.mark.parametrize(
    ("make", "template", "settings"),
    [
        (gzipped, "{text}", {"dedup": True}),
        (gzipped, "{text}", {"limit": {"train": 60}}),
        (table, "A template can make the texts larger than their rows: {text} {text}", {"holdout": 0.2}),
        (row_group, "{text}", {"filter": {"min_chars": 12}}),
    ],
)
def test_spills_and_all_stored_bytes_are_the_same_for_any_workers(tmp_path, spills, make, template, settings):
    recipe = recipe_of(make(tmp_path) | {"text": template}, "fit", **settings)
    for workers in (1, 3):
        wdsprep.write(recipe, tmp_path / str(workers), workers=workers)
    assert spills[0] == spills[1]
    assert len(spills[0]) > 1
    assert files_of(tmp_path / "1") == files_of(tmp_path / "3")


def spills_of(batches):
    """The rule that released datasets rest on, for batches of texts in `ragged`."""
    counts, documents, held = [], 0, 0
    for texts in batches:
        documents += len(texts)
        held += 8 + sum(2 * len(ids_of(text)) + 27 for text in texts)
        if held >= exchange.SPILL_BYTES:
            counts.append(documents)
            documents = held = 0
    return [*counts, documents] if documents else counts


def test_a_shared_file_spills_after_the_batch_that_fills_the_task(tmp_path, spills, monkeypatch):
    monkeypatch.setattr(limits, "BATCH_BYTES", 10**6)
    wdsprep.write(recipe_of(gzipped(tmp_path)), tmp_path / "out", workers=3)
    assert spills == [spills_of(TEXTS[start : start + 70] for start in range(0, len(TEXTS), 70))]


def test_the_first_bad_row_of_a_shared_file_is_the_error_and_skipped_ones_are_listed_in_order(tmp_path):
    bad = [300, 301, 420, 650]
    source = gzipped(tmp_path, ["{oops" if number in bad else line for number, line in enumerate(LINES, 1)])
    with pytest.raises(wdsprep.WdsprepError, match=r"a\.jsonl\.gz:300: this is not valid JSON"):
        wdsprep.write(recipe_of(source), tmp_path / "failed", workers=3)
    wdsprep.write(recipe_of(source), tmp_path / "trial", limit=299, workers=3)
    assert len(column(tmp_path / "trial")) == 299
    counts = wdsprep.write(recipe_of(source | {"on_error": "skip"}), tmp_path / "out", workers=3).sources["a"]
    assert [int(place.split(":")[1]) for place in counts.bad_rows] == bad
    assert (counts.read, counts.dropped) == (len(TEXTS), {"bad_row": len(bad)})


def test_a_map_that_exits_past_the_limit_spoils_no_write_with_forks(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BATCH_BYTES", 10**6)
    (tmp_path / "m.py").write_text("def f(row):\n    return exit(1) if row['text'].startswith('1:88 ') else row")
    recipe = recipe_of(gzipped(tmp_path) | {"map": f"{tmp_path}/m.py:f"})
    for workers in (1, 3):  # The batch that meets the limit ends after row 330, within the block of row 339.
        assert wdsprep.write(recipe, tmp_path / str(workers), limit=325, workers=workers).splits["train"].samples == 325


def test_a_map_that_takes_its_row_apart_still_ends_a_write_with_forks(tmp_path):
    code = "def f(row):\n    text = row.pop('text')\n    return exit(1) if text[:5] == '1:88 ' else {'text': text}"
    (tmp_path / "m.py").write_text(code)
    recipe = recipe_of(array(tmp_path) | {"map": f"{tmp_path}/m.py:f", "on_error": "skip"})
    with pytest.raises(wdsprep.WdsprepError, match="the map function f raised SystemExit"):
        wdsprep.write(recipe, tmp_path / "out", workers=3)


def test_a_map_changes_each_row_once_in_the_block_where_it_exits_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BATCH_BYTES", 10**6)
    code = "def f(row):\n    row['text'] += ' x'\n    return exit(1) if row['text'].startswith('1:88 ') else row"
    (tmp_path / "m.py").write_text(code)
    recipe = recipe_of(array(tmp_path) | {"map": f"{tmp_path}/m.py:f"}, shuffle=False)
    wdsprep.write(recipe, tmp_path / "out", limit=330, workers=3)
    assert column(tmp_path / "out") == [ids_of(f"{text} x") for text in TEXTS[:330]]


@pytest.mark.parametrize("workers", [1, 3])
def test_the_hundred_shortest_of_a_maps_reasons_keep_their_exact_counts(tmp_path, workers):
    draw = random.Random(0)
    languages = [draw.randrange(150) for _ in range(1500)]
    (tmp_path / "m.py").write_text("def f(row):\n    return row if 'text' in row else 'language-%d' % row['language']")
    lines = [*(json.dumps({"language": language}) for language in languages), *LINES[:5], json.dumps({"text": ""})]
    recipe = recipe_of(gzipped(tmp_path, LINES[:1] + lines) | {"map": f"{tmp_path}/m.py:f"})
    dropped = wdsprep.write(recipe, tmp_path / "out", workers=workers).sources["a"].dropped
    named = {f"language-{number}": languages.count(number) for number in range(100)}
    assert dropped == named | {"map": len(languages) - sum(named.values()), "blank": 1}


def test_a_shared_file_that_is_cut_short_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "SMALL_FILE_BYTES", 0)
    source = gzipped(tmp_path, LINES * 3)
    os.truncate(source["files"], os.path.getsize(source["files"]) - 100)
    with pytest.raises(wdsprep.WdsprepError, match="gzip file that is cut short"):
        wdsprep.write(recipe_of(source), tmp_path / "out", workers=3)


def test_a_row_too_deep_to_send_to_a_fork_is_read_all_the_same(tmp_path):
    lines = list(LINES)
    lines[400] = f'{lines[400][:-1]}, "deep": {"[" * 700}{"]" * 700}}}'
    (tmp_path / "a.json").write_text(f"[{','.join(lines)}]")
    wdsprep.write(recipe_of({"files": str(tmp_path / "a.json")}, shuffle=False), tmp_path / "out", workers=3)
    assert column(tmp_path / "out") == [ids_of(text) for text in TEXTS]


def test_forks_locate_the_bad_rows_of_a_file_on_s3(tmp_path, s3, bucket, monkeypatch):
    monkeypatch.setattr(limits, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr("wdsprep.stages.units.MIN_UNIT_BYTES", 40_000)  # The second part must count the first's lines.
    s3.pipe(f"{bucket}/a.jsonl", "\n".join([*LINES[:690], "{oops", *LINES[690:]]).encode())
    recipe = recipe_of({"files": f"{bucket}/a.jsonl", "on_error": "skip"}, shuffle=False)
    (bad_row,) = wdsprep.write(recipe, tmp_path / "out", workers=4).sources["a"].bad_rows
    assert bad_row.startswith(f"{bucket}/a.jsonl:691: ")
    assert column(tmp_path / "out") == [ids_of(text) for text in TEXTS]


def test_a_fork_that_dies_is_reported_as_a_worker_is(tmp_path):
    (tmp_path / "m.py").write_text("import os\ndef f(row):\n    return os._exit(3) if '2:50 ' in row['text'] else row")
    with pytest.raises(wdsprep.WdsprepError, match=r"a worker exited with status 3\. Look first at the map"):
        wdsprep.write(recipe_of(gzipped(tmp_path) | {"map": f"{tmp_path}/m.py:f"}), tmp_path / "out", workers=3)


def test_forks_run_only_a_bounded_way_ahead_of_their_task(monkeypatch):
    monkeypatch.setattr(forks, "cores_on_offer", lambda: 2)
    monkeypatch.setattr(forks, "AHEAD_BYTES", 3000)
    numbers, others = iter(range(200)), set(psutil.Process().children())
    steps = forks.Steps(int, lambda number, _: iter([number]), lambda number: (number, bytes(1000)))
    outputs = steps.shared(numbers, None)
    for expected in range(100):
        assert next(outputs)[0] == expected
        time.sleep(0.002)
    outputs.close()
    assert next(numbers) <= 110  # A few wait, and a few are in the forks or on their way.
    assert set(psutil.Process().children()) == others


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["the driver", "the worker", "ctrl-c"])
def test_no_fork_outlives_its_write(tmp_path, victim):
    source = gzipped(tmp_path, LINES * 100) | noted_map(tmp_path, HOLDING_THE_LOCK)
    (tmp_path / "r.yaml").write_text(json.dumps(recipe_of(source, output=str(tmp_path / "out"))))
    command = [*WDSPREP, "write", tmp_path / "r.yaml", "--workers", "2"]
    with subprocess.Popen(command, start_new_session=True, preexec_fn=heed_ctrl_c, stderr=subprocess.PIPE) as driver:
        wait_until(lambda: len(callers(tmp_path)) == 3, "a worker and its two forks")
        family = psutil.Process(driver.pid).children(recursive=True)
        if victim == "ctrl-c":
            os.killpg(driver.pid, signal.SIGINT)
        elif victim == "the driver":
            driver.kill()
        else:
            next(process for process in family if process.children()).kill()
        said = driver.communicate(timeout=20)[1].decode()  # It returns once no process holds the pipe.
    assert {"ctrl-c": "interrupted", "the worker": "a worker was killed", "the driver": ""}[victim] in said
    assert "Traceback" not in said


def small_files(folder, suffix, contents):
    (folder / "in").mkdir()
    for number, content in enumerate(contents):
        (folder / "in" / f"{number:03}{suffix}").write_text(content)
    return {"files": str(folder / "in")}


def test_small_files_spill_as_if_each_were_a_batch_of_its_own(tmp_path, spills):
    starts = [*range(0, 300, 3), 400, 400, 401, len(TEXTS)]  # Also an empty file, and two of several batches.
    files = [slice(start, end) for start, end in pairwise(starts)]
    source = small_files(tmp_path, ".jsonl", ["\n".join(LINES[rows]) for rows in files[:-4]])
    wdsprep.write(recipe_of(source), tmp_path / "few", workers=1)
    assert spills == [spills_of(TEXTS[rows] for rows in files[:-4])]

    for number, rows in enumerate(files[-4:], 500):
        (tmp_path / "in" / f"{number}.jsonl").write_text("\n".join(LINES[rows]))
    wdsprep.write(recipe_of(source, shuffle=False), tmp_path / "all", workers=1)
    assert column(tmp_path / "all") == [ids_of(text) for text in TEXTS]


def test_a_bad_row_among_small_files_has_its_own_file_and_line(tmp_path):
    source = small_files(tmp_path, ".jsonl", [LINES[0], f'{LINES[1]}\n{{"text": {{"a": 1}}}}', "{oops", LINES[2]])
    with pytest.raises(wdsprep.WdsprepError, match=r"001\.jsonl:2: \{text\} is an object"):
        wdsprep.write(recipe_of(source), tmp_path / "failed", workers=1)
    skipping = recipe_of(source | {"on_error": "skip"}, allow=["bad_row"])
    counts = wdsprep.write(skipping, tmp_path / "out", workers=1).sources["a"]
    assert [os.path.basename(row.split(": ")[0]) for row in counts.bad_rows] == ["001.jsonl:2", "002.jsonl:1"]


def test_each_small_file_must_have_the_columns(tmp_path):
    source = small_files(tmp_path, ".jsonl", [LINES[0], '{"body": "x"}', LINES[1]])
    with pytest.raises(wdsprep.RecipeError, match=r"columns of .*001\.jsonl are body"):
        wdsprep.write(recipe_of(source), tmp_path / "out", workers=1)


def test_small_files_may_differ_in_format_and_in_a_column_named_with_a_question_mark(tmp_path):
    source = small_files(tmp_path, ".jsonl", ['{"a": "one", "b": "1"}', '{"a": "two", "b?": "2", "b": "no"}'])
    (tmp_path / "in" / "2.csv").write_text("b,a\n3,three\n")
    (tmp_path / "in" / "3.csv").write_text("a,b\nfour,\n")
    wdsprep.write(recipe_of(source | {"text": "{a}{b?}"}, shuffle=False), tmp_path / "out", workers=1)
    assert column(tmp_path / "out") == [ids_of(text) for text in ("one1", "two2", "three3", "four")]
