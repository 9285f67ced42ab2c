"""A large file that cannot be divided is cut into parts in scratch, which separate tasks read."""

import csv
import gzip
import io
import json
import os
import random
import re
import time
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import wdsprep
from tests.wdsprep.killing import kill, kill_and_rerun, watch
from tests.wdsprep.sources.test_shards import tar
from tests.wdsprep.support import GPT2, column, files_of, ids_of, samples_of, sentences
from wdsprep.sources.formats import stored_parts

TEXTS = sentences(700)
LINES = [json.dumps({"text": text}) for text in TEXTS]

pytestmark = pytest.mark.usefixtures("small_units")


@pytest.fixture
def changes(tmp_path, monkeypatch):
    """Gives the files that have been written, or removed, whose names match a pattern."""
    watch(monkeypatch.setattr, tmp_path / "log")
    return lambda verb, pattern: re.findall(rf"(?m)^after {verb} ({pattern})$", (tmp_path / "log").read_text())


def gzipped(folder, lines=LINES):
    (folder / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    return {"files": str(folder / "a.jsonl.gz")}


def table(folder, texts=TEXTS):
    with open(folder / "a.csv", "w", newline="", encoding="utf-16") as file:
        csv.writer(file).writerows([("text", "number"), *zip(texts, range(len(texts)), strict=True)])
    return {"files": str(folder / "a.csv")}


def array(folder, lines=LINES):
    (folder / "a.json").write_text("[" + ",\n".join(lines) + "]")
    return {"files": str(folder / "a.json")}


def row_group(folder, texts=TEXTS):
    pq.write_table(pa.table({"text": texts}), folder / "a.parquet")
    return {"files": str(folder / "a.parquet")}


def shard(folder, texts=TEXTS):
    members = [(f"{number}.txt", text.encode(errors="surrogateescape")) for number, text in enumerate(texts)]
    (folder / "a.tar").write_bytes(tar(members))
    return {"shards": str(folder / "a.tar")}


def recipe_of(source, mode="ragged", **more):
    return {"tokenizer": GPT2, "sources": {"a": source}, "sequence": {"mode": mode, "length": 128}, **more}


def replaced(values, index, value):
    return [*values[:index], value, *values[index + 1 :]]


@pytest.mark.parametrize("make", [gzipped, table, array, row_group, shard])
def test_each_part_is_a_task_and_is_deleted_once_read_and_the_order_stays(tmp_path, changes, make, monkeypatch):
    monkeypatch.setattr("wdsprep.sources.formats.tables._HEAD_CHARS", 1000)
    wdsprep.write(recipe_of(make(tmp_path), shuffle=False), tmp_path / "out", workers=2)
    parts = changes("write", r"part-\S+")
    assert len(changes("write", r"read-\S+done")) == len(parts) > 2
    assert changes("remove", r"part-\S+") == parts
    assert column(tmp_path / "out") == ids_of(TEXTS)


def test_images_from_a_cut_tar_keep_their_bytes(tmp_path, changes, monkeypatch):
    monkeypatch.setattr("wdsprep.sources.limits.BATCH_BYTES", 4000)
    images = []
    for number in range(20):
        Image.effect_noise((40, 40), 10 + number).save(jpeg := io.BytesIO(), "JPEG")
        images.append(jpeg.getvalue())
    members = [
        (f"{n}.{suffix}", data) for n, jpg in enumerate(images) for suffix, data in (("jpg", jpg), ("txt", b"a"))
    ]
    (tmp_path / "a.tar").write_bytes(tar(members))
    recipe = recipe_of({"shards": str(tmp_path / "a.tar")}, shuffle=False, keep={"photo": {"image": "{image}"}})
    wdsprep.write(recipe, tmp_path / "out", workers=2)
    assert len(changes("write", r"part-\S+")) > 1
    assert [sample["photo"] for sample in samples_of(tmp_path / "out")] == images


def test_one_of_many_files_is_not_cut(tmp_path, changes):
    for number in range(33):
        (tmp_path / f"{number}.csv").write_text("text,unused\nword," + "x" * 9000)
    assert wdsprep.write(recipe_of({"files": f"{tmp_path}/*.csv"}), tmp_path / "out").splits["train"].samples == 33
    assert not changes("write", r"part-\S+")


def test_large_files_and_small_ones_keep_their_order(tmp_path):
    (tmp_path / "small.jsonl").write_text(LINES[0])
    files = [gzipped(tmp_path)["files"], str(tmp_path / "small.jsonl"), table(tmp_path)["files"]]
    wdsprep.write(recipe_of({"files": files}, shuffle=False), tmp_path / "out", workers=3)
    assert column(tmp_path / "out") == ids_of([*TEXTS, TEXTS[0], *TEXTS])


@pytest.mark.parametrize(
    ("make", "settings"),
    [(gzipped, {"dedup": True}), (gzipped, {"limit": {"train": 60}}), (table, {"holdout": 0.2})],
)
def test_the_stored_bytes_are_the_same_for_any_workers(tmp_path, make, settings):
    recipe = recipe_of(make(tmp_path), "fit", **settings)
    for workers in (1, 3):
        wdsprep.write(recipe, tmp_path / str(workers), workers=workers)
    assert files_of(tmp_path / "1") == files_of(tmp_path / "3")


def test_input_and_scratch_may_be_on_s3(tmp_path, s3, bucket):
    s3.pipe(f"{bucket}/a.jsonl.gz", gzip.compress("\n".join(replaced(LINES, 690, "{oops")).encode()))
    recipe = recipe_of({"files": f"{bucket}/a.jsonl.gz", "on_error": "skip"}, shuffle=False)
    manifest = wdsprep.write(recipe, tmp_path / "out", scratch=f"{bucket}/scratch", workers=2)
    assert manifest.sources["a"].bad_rows[0].startswith(f"{bucket}/a.jsonl.gz:691: ")
    assert column(tmp_path / "out") == ids_of(TEXTS[:690] + TEXTS[691:])
    assert not files_of(f"{bucket}/scratch")


@pytest.mark.parametrize(
    ("make", "rows", "place"),
    [
        (gzipped, replaced(LINES, 600, "{oops"), "a.jsonl.gz:601: this is not valid JSON"),
        (array, replaced(LINES, 600, '{"text": "\\ud800"}'), "a.json:601: {text} holds"),
        (row_group, replaced([text.encode() for text in TEXTS], 600, b"\xff"), "a.parquet:row 601: {text} holds"),
        (shard, replaced(TEXTS, 600, "\udcff"), "a.tar:sample 600: its member txt"),
    ],
    ids=["gzipped", "array", "row group", "shard"],
)
def test_an_error_gives_the_place_in_the_original_file(tmp_path, make, rows, place):
    with pytest.raises(wdsprep.WdsprepError, match=re.escape(f"{tmp_path}/{place}")):
        wdsprep.write(recipe_of(make(tmp_path, rows)), tmp_path / "out", workers=2)


def test_skipped_rows_are_listed_in_order_and_a_limit_before_them_meets_none(tmp_path):
    bad = [300, 301, 420, 650]
    source = gzipped(tmp_path, ["{oops" if number in bad else line for number, line in enumerate(LINES, 1)])
    wdsprep.write(recipe_of(source), tmp_path / "trial", limit=299, workers=3)
    assert len(column(tmp_path / "trial")) == 299
    with pytest.raises(wdsprep.WdsprepError, match=r"a\.jsonl\.gz:300: "):
        wdsprep.write(recipe_of(source), tmp_path / "failed", limit=300, workers=3)
    counts = wdsprep.write(recipe_of(source | {"on_error": "skip"}), tmp_path / "out", workers=3).sources["a"]
    assert [int(place.split(":")[1]) for place in counts.bad_rows] == bad
    assert (counts.read, counts.dropped) == (len(TEXTS), {"bad_row": len(bad)})


def test_a_part_holds_whatever_json_can(tmp_path):
    odd = f'{LINES[400][:-1]}, "deep": {"[" * 700}{"]" * 700}, "x": [NaN, "\\ud800", {10**30}]}}'
    wdsprep.write(recipe_of(array(tmp_path, replaced(LINES, 400, odd)), shuffle=False), tmp_path / "out", workers=2)
    assert column(tmp_path / "out") == ids_of(TEXTS)


def test_a_limit_has_only_the_start_of_a_file_cut(tmp_path, changes):
    wdsprep.write(recipe_of(gzipped(tmp_path, LINES * 10), shuffle=False), tmp_path / "out", limit=100, workers=1)
    assert column(tmp_path / "out") == ids_of(TEXTS[:100])
    assert 1 < len(changes("write", r"part-\S+")) <= 8  # Of over a hundred.


def test_a_limit_that_drops_leave_unmet_reads_further(tmp_path):
    recipe = recipe_of(gzipped(tmp_path, LINES[:100] * 3 + LINES[100:]), shuffle=False, dedup=True)
    wdsprep.write(recipe, tmp_path / "out", limit=200, workers=2)
    assert column(tmp_path / "out") == ids_of(TEXTS[:200])


def test_a_file_that_is_cut_short_is_an_error_unless_a_limit_ends_before(tmp_path):
    source = gzipped(tmp_path, LINES * 2)
    os.truncate(source["files"], os.path.getsize(source["files"]) - 100)
    with pytest.raises(wdsprep.WdsprepError, match="gzip file that is cut short"):
        wdsprep.write(recipe_of(source), tmp_path / "failed", workers=2)
    assert wdsprep.write(recipe_of(source), tmp_path / "out", limit=1200, workers=4).splits["train"].samples == 1200


def test_the_hundred_shortest_of_a_maps_reasons_keep_their_exact_counts(tmp_path):
    draw = random.Random(0)
    languages = [draw.randrange(150) for _ in range(1500)]
    (tmp_path / "m.py").write_text("def f(row):\n    return row if 'text' in row else 'language-%d' % row['language']")
    lines = [*(json.dumps({"language": language}) for language in languages), *LINES, json.dumps({"text": ""})]
    recipe = recipe_of(gzipped(tmp_path, LINES[:1] + lines) | {"map": f"{tmp_path}/m.py:f"})
    dropped = wdsprep.write(recipe, tmp_path / "out", workers=2).sources["a"].dropped
    named = {f"language-{number}": languages.count(number) for number in range(100)}
    assert dropped == named | {"map": len(languages) - sum(named.values()), "blank": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moment", "workers"),
    [
        ("after write part", 2),
        ("after write read.*done", 2),
        ("after remove part", 1),  # Parts are removed in order, and a second worker could read all the rest by then.
    ],
)
def test_a_killed_write_of_one_gzip_file_reads_no_finished_part_again(tmp_path, moment, workers):
    recipe = recipe_of(gzipped(tmp_path), "pack")
    wdsprep.write(recipe, tmp_path / "clean", workers=1)
    expected_files = files_of(tmp_path / "clean")
    before, after = kill_and_rerun(recipe, expected_files, tmp_path, tmp_path / "out", None, moment, 4, workers)
    assert any(name.startswith("read") for name in after)
    assert moment == "after write part" or sum(name.startswith("read") for name in before) >= 4


def test_a_damaged_part_is_never_read(tmp_path):
    recipe = recipe_of(gzipped(tmp_path))
    kill(recipe, tmp_path, tmp_path / "out", None, "after write cut.*done", 1)
    last = max(tmp_path.glob("out/.wdsprep/scratch/*/part-*"), key=lambda path: int(path.name.rpartition("-")[2]))
    last.write_bytes(last.read_bytes()[:-9] + b"different")
    with pytest.raises(wdsprep.WdsprepError, match=r"or damaged\. Run the same command again"):
        wdsprep.write(recipe, tmp_path / "out", workers=2)
    assert wdsprep.write(recipe, tmp_path / "out", workers=2).splits["train"].samples == len(TEXTS)


@pytest.mark.parametrize("is_emptied", [True, False], ids=["emptied by a loss of power", "cut from changed input"])
def test_parts_that_an_unfinished_cut_has_left_are_not_trusted(tmp_path, monkeypatch, is_emptied):
    recipe = recipe_of(gzipped(tmp_path), shuffle=False)
    kill(recipe, tmp_path, tmp_path / "out", None, "after write part", 2)
    first, second = sorted(tmp_path.glob("out/.wdsprep/scratch/*/part-*"))[:2]
    first.write_bytes(b"" if is_emptied else second.read_bytes())

    def write_late(*arguments, write_part=stored_parts.write_part):
        time.sleep(0.3 if arguments[1] == first.name else 0)
        return write_part(*arguments)

    monkeypatch.setattr(stored_parts, "write_part", write_late)
    wdsprep.write(recipe, tmp_path / "out", workers=2)
    assert column(tmp_path / "out") == ids_of(TEXTS)


@pytest.mark.parametrize(("workers", "warns"), [(1, False), (4, True)])
def test_the_warning_of_a_small_disk_counts_a_cut_file_for_each_worker(tmp_path, monkeypatch, capfd, workers, warns):
    text = "[" + ",".join(LINES) + "]"
    for number in range(4):
        (tmp_path / f"{number}.json").write_text(text)
    free = 3.5 * len(text)  # Enough for one file and all the ids, unless those must be merged.
    monkeypatch.setattr("wdsprep.execution.exchange.MAX_BUCKET_BYTES", 1 << 20)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free))
    wdsprep.write(recipe_of({"files": f"{tmp_path}/*.json"}), tmp_path / "out", workers=workers)
    assert ("the scratch files may take" in capfd.readouterr().err) == warns
