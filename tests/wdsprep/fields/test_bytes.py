"""Files that are copied unread, the names of members, and what bounds the bytes in memory."""

import gzip
import json
import tarfile

import numpy as np
import pytest

import wdsprep
from tests.support.images import photo
from tests.support.media import save_members, sound
from tests.wdsprep.storage.test_scratch import scratch_before_the_shards
from tests.wdsprep.support import GPT2, column, ids_of, jsonl, samples_of
from train_io import Loader, pipeline
from wdsprep.commands.recipe_loading import load_recipe
from wdsprep.sources import Part, read_documents
from wdsprep.stages.plan import plan

SAMPLES = [
    {"mp4": sound(0), "json": b'{ "caption":"one" }', "txt": b"\xef\xbb\xbfone\r\n", "cls": b"07"},
    {"mp4": b"", "json": b'{"caption": "two"}\n', "txt": b"nowhere.mp4", "cls": b"1"},
]


def tar_of(folder, samples):
    members = {f"{key}.{suffix}": data for key, sample in enumerate(samples) for suffix, data in sample.items()}
    return save_members(folder / "a.tar", members)


def copying(source, names=SAMPLES[0], **keys):
    keep = {name: {"bytes": f"{{{name}}}"} for name in names}
    return {"sources": {"a": source}, "keep": keep, "shuffle": False} | keys


def members_in(out):
    with tarfile.open(out / "train-000000.tar") as tar:
        return [(member.name.partition(".")[2], tar.extractfile(member).read()) for member in tar]


@pytest.mark.parametrize("is_zipped", [False, True])
def test_members_are_copied_byte_for_byte_even_if_they_are_no_valid_text(tmp_path, is_zipped):
    samples = [*SAMPLES, {"mp4": b"\0", "json": b"{oops", "txt": b"\xff", "cls": b""}]
    path = tar_of(tmp_path, samples)
    if is_zipped:
        (tmp_path / "a.tar").write_bytes(gzip.compress((tmp_path / "a.tar").read_bytes()))
    wdsprep.write(copying({"shards": path}), tmp_path / "out", workers=1)
    assert members_in(tmp_path / "out") == [member for sample in samples for member in sample.items()]
    [batch] = Loader(tmp_path / "out", 3, shuffle=False)
    assert {name: batch[name] for name in samples[0]} == {name: [each[name] for each in samples] for name in samples[0]}


@pytest.mark.parametrize(
    ("template", "texts"), [("{json.caption}", ["one", "two"]), ("{text}", ["one\r\n", "nowhere.mp4"])]
)
def test_a_copied_member_can_be_tokenized_too(tmp_path, template, texts):
    source = {"shards": tar_of(tmp_path, SAMPLES), "text": template}
    recipe = copying(source, tokenizer=GPT2, sequence={"mode": "ragged", "length": 9})
    wdsprep.write(recipe, tmp_path / "out", workers=1)
    members = members_in(tmp_path / "out")
    assert [each for each in members if each[0] in SAMPLES[0]] == [each for one in SAMPLES for each in one.items()]
    assert [row["input_ids"][0].tolist() for row in Loader(tmp_path / "out", 1, shuffle=False)] == ids_of(texts)


def test_a_map_gets_every_member_and_may_return_bytes_and_arrays(tmp_path):
    (tmp_path / "m.py").write_text(
        "import numpy\ndef f(row):\n"
        "    return {'back': row['mp4'][::-1], 'levels': numpy.frombuffer(row['mp4'], 'u1'), 'txt': row['srt']}\n"
    )
    path = tar_of(tmp_path, [{"mp4": sound(1), "srt": "é".encode()}])
    keep = {"back": {"bytes": "{back}"}, "levels": {"array": "{levels}"}, "txt": "{txt}"}
    wdsprep.write(copying({"shards": path, "map": f"{tmp_path}/m.py:f"}, keep=keep), tmp_path / "out", workers=1)
    [sample] = samples_of(tmp_path / "out")
    assert (sample["back"], sample["levels"].tobytes(), sample["txt"]) == (sound(1)[::-1], sound(1), "é")


def test_members_that_can_be_read_by_range_stay_out_of_the_scratch_files(tmp_path):
    path = tar_of(tmp_path, [{"mp4": sound(number, 50_000)} for number in range(20)])
    sizes = scratch_before_the_shards(copying({"shards": path}, ["mp4"]), tmp_path / "out")
    assert 0 < sum(sizes.values()) < 50_000


@pytest.mark.parametrize("way", ["path", "file", "member", "cut", "map", "column"])
def test_a_missing_or_oversized_file_is_a_located_bad_row(tmp_path, monkeypatch, way):
    import pyarrow.parquet

    monkeypatch.setattr("wdsprep.sources.limits.ROW_BYTES", 5000)
    contents, folder = [sound(0), sound(1, 5000), None, sound(3)], tmp_path / "in"
    folder.mkdir()
    for number in (0, 1, 3):
        (folder / f"{number}.mp4").write_bytes(contents[number])
    path = tar_of(tmp_path, [{"txt": b"a"} | ({"mp4": data} if data else {}) for data in contents])
    pyarrow.parquet.write_table(pyarrow.table({"mp4": contents, "id": range(4)}), tmp_path / "a.parquet")
    (tmp_path / "m.py").write_text("def f(row):\n    return row\n")
    if way == "cut":
        monkeypatch.setattr("wdsprep.stages.units.MAX_UNCUT_BYTES", 1)
    source, template, places = {
        "path": ({"files": jsonl(tmp_path / "a.jsonl", [{"id": n} for n in range(4)])}, "in/{id}.mp4", ["l:2", "l:3"]),
        "file": ({"files": str(folder), "format": "file"}, "{path}", ["1.mp4"]),
        "member": ({"shards": path}, "{mp4}", ["sample 1", "sample 2"]),
        "cut": ({"shards": path}, "{mp4}", ["sample 1", "sample 2"]),
        "map": ({"shards": path, "map": f"{tmp_path}/m.py:f"}, "{mp4}", ["sample 1", "sample 2"]),
        "column": ({"files": str(tmp_path / "a.parquet")}, "{mp4}", ["row 2", "row 3"]),
    }[way]
    recipe = copying(source | {"on_error": "skip"}, keep={"mp4": {"bytes": template}}, allow=["bad_row"])
    bad_rows = wdsprep.write(recipe, tmp_path / "out", workers=1).sources["a"].bad_rows
    assert [sample["mp4"] for sample in samples_of(tmp_path / "out")] == [sound(0), sound(3)]
    assert all(f"{place}: the file {template}" in line for place, line in zip(places, bad_rows, strict=True))
    assert "larger than the limit" in bad_rows[0]
    assert all("is missing" in line or "does not exist" in line for line in bad_rows[1:])


@pytest.mark.parametrize("with_map", [False, True])
def test_a_batch_holds_few_bytes_however_large_the_arrays_that_short_rows_lead_to(tmp_path, monkeypatch, with_map):
    for module in ("blobs", "mapping"):
        monkeypatch.setattr(f"wdsprep.sources.render.{module}.BYTES_AT_ONCE", 100_000)
    np.save(tmp_path / "small.npy", np.ones(2, np.float32))
    np.save(tmp_path / "large.npy", np.ones(20_000))
    (tmp_path / "m.py").write_text(
        f"import numpy\ndef f(row):\n    return {{'x': numpy.load('{tmp_path}/' + row['x'])}}\n"
    )
    source = {"files": jsonl(tmp_path / "a.jsonl", [{"x": "small.npy"}] * 200 + [{"x": "large.npy"}] * 100)}
    source |= {"map": f"{tmp_path}/m.py:f"} if with_map else {}
    recipe = load_recipe({"sources": {"a": source}, "keep": {"x": {"array": "{x}"}}})
    _, inputs = plan(recipe, None, stream=False)  # The small ones give the type, to which the large are converted.
    batches = list(read_documents(recipe, "a", Part.whole(inputs["a"].files[0])))
    assert [batch.locate(row).rpartition(":")[2] for batch in batches for row in range(batch.count)] == [
        str(line) for line in range(1, 301)
    ]
    assert max(sum(len(blob.data) for (blob,) in batch.blobs["keep.x"]) for batch in batches) < 200_000


def test_a_git_lfs_pointer_is_a_bad_row(tmp_path):
    (tmp_path / "a.mp4").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(wdsprep.WdsprepError, match=r"a\.mp4, which is a Git LFS pointer"):
        wdsprep.write(copying({"files": jsonl(tmp_path / "a.jsonl", [{"mp4": "a.mp4"}])}, ["mp4"]), tmp_path / "out")


def test_a_path_may_not_lead_outside_its_folder(tmp_path):
    (tmp_path / "secret.key").write_text("secret")
    (tmp_path / "in").mkdir()
    source = {"files": jsonl(tmp_path / "in/a.jsonl", [{"mp4": "../secret.key"}]), "on_error": "skip"}
    with pytest.raises(wdsprep.WdsprepError, match=r"outside the folder of its data file.*allow: \[outside_paths\]"):
        wdsprep.write(copying(source, ["mp4"]), tmp_path / "out")


def test_the_manifest_does_not_name_the_folder_that_a_template_starts_with(tmp_path):
    (tmp_path / "0.mp4").write_bytes(b"a")
    keep = {"mp4": {"bytes": f"{tmp_path}/{{id}}.mp4"}}
    wdsprep.write(copying({"files": jsonl(tmp_path / "a.jsonl", [{"id": 0}])}, keep=keep), tmp_path / "out", workers=1)
    assert str(tmp_path.parent) not in (tmp_path / "out/manifest.json").read_text()


NAMED = {
    "jpg": {"image": "{image}"},
    "png": {"image": "{image}"},
    "txt": "{word}",
    "json": "{about}",
    "cls": {"number": "{n}"},
    "npy": {"array": "{n}"},
    "photo": {"image": "{image}"},
    "text": "{word}",
    "id": {"number": "{n}", "dtype": "int8"},
}


def write_named(folder, keep, about=None, **keys):
    (folder / "a.jpg").write_bytes(photo(0))
    rows = [
        {"image": "a.jpg", "word": "é", "about": about, "n": 12},
        {"image": "a.jpg", "word": "", "about": [1], "n": 0},
    ]
    recipe = {"sources": {"a": {"files": jsonl(folder / "a.jsonl", rows)}}, "keep": keep, "shuffle": False} | keys
    return wdsprep.write(recipe, folder / "out", workers=1)


def test_a_field_named_for_its_kinds_suffix_is_that_member_in_its_stock_form(tmp_path):
    import webdataset

    write_named(tmp_path, NAMED)
    suffixes = ["jpg", "png", "txt", "json", "cls", "npy", "photo.jpg", "text.txt", "id.npy"]
    assert [suffix for suffix, _ in members_in(tmp_path / "out")] == suffixes * 2
    samples = webdataset.WebDataset(str(tmp_path / "out/train-000000.tar"), shardshuffle=False).decode()
    assert list(samples.to_tuple("txt", "json", "cls", "npy")) == [("é", [], 12, 12), ("", [1], 0, 0)]
    [batch] = Loader(tmp_path / "out", 2, shuffle=False)
    assert (batch["cls"].tolist(), batch["txt"], list(map(json.loads, batch["json"]))) == (
        [12, 0],
        ["é", ""],
        [[], [1]],
    )


@pytest.mark.parametrize("entry", [{"number": "{n}", "dtype": "float32"}, {"number": "[{n}, 1]"}])
def test_a_cls_that_stock_webdataset_could_not_decode_stays_an_array(tmp_path, entry):
    write_named(tmp_path, {"cls": entry})
    assert {suffix for suffix, _ in members_in(tmp_path / "out")} == {"cls.npy"}


def test_a_json_field_that_holds_no_json_is_a_bad_row(tmp_path):
    with pytest.raises(wdsprep.WdsprepError, match=r"a\.jsonl:1: keep\.json is 'plain', which is no JSON"):
        write_named(tmp_path, {"json": "{about}"}, about="plain")


def test_groups_keep_their_long_names_and_the_pipeline_gives_the_stock_ones(tmp_path):
    write_named(tmp_path, {name: NAMED[name] for name in ("txt", "cls")}, output={"group": 2})
    assert [suffix for suffix, _ in members_in(tmp_path / "out")] == ["txt.json", "cls.npy"]
    assert column(tmp_path / "out", "cls") == [[12, 0]]
    assert list(pipeline(tmp_path / "out", shuffle=False).decode().to_tuple("txt", "cls")) == [("é", 12), ("", 0)]
