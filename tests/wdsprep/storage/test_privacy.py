"""A dataset is made to be shared, so it holds nothing but its rows, counts and hashes."""

import os
import stat

import pytest

import wdsprep
from tests.support.images import photo
from tests.wdsprep.support import GPT2, auto, files_of, jsonl, recipe_for, samples_of, sentences
from wdsprep import WdsprepError

QUESTION = "which of the following enzymes is responsible for the unwinding of the double helix in bacteria"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")


def published(folder):
    return b"".join(files_of(folder).values()).decode(errors="replace")


@pytest.fixture
def with_drops(tmp_path, monkeypatch):
    """Every dropped row has the word SECRET."""
    monkeypatch.setenv("WDSPREP_CACHE", str(tmp_path / "cache"))
    (tmp_path / "ok.jpg").write_bytes(photo(0))
    (tmp_path / "m.py").write_text("def f(row):\n    return f'has {row[\"text\"]}' if '@' in row['text'] else row\n")
    texts = [*sentences(30), f"SECRET asks {QUESTION}", "SECRET", "SECRET@example.org"]
    rows = [{"text": text, "n": 1} for text in texts] + [{"text": "a long text", "n": "SECRET"}]
    keep = {"n": {"number": "{n}"}, "photo": {"image": "ok.jpg{none?}"}}
    source = {"on_error": "skip", "map": f"{tmp_path}/m.py:f"}
    recipe = recipe_for(tmp_path, rows, source=source, keep=keep, filter={"min_chars": 7}, decontaminate=["test"])
    recipe["sources"]["t"] = {"files": jsonl(tmp_path / "t.jsonl", [{"text": QUESTION, "n": 1}]), "into": "test"}
    return wdsprep.write(recipe | {"allow": "empty_column"}, tmp_path / "out")


def test_nothing_of_a_dropped_row_is_published(tmp_path, with_drops):
    assert with_drops.sources["a"].dropped.keys() == {"bad_row", "contaminated", "map", "min_chars"}
    assert "SECRET" not in published(tmp_path / "out")
    side_files = {name: data for name, data in files_of(tmp_path / "out").items() if not name.endswith(".tar")}
    assert not any(text in data for data in side_files.values() for text in (b"/9j/", b"double helix"))


def test_the_writer_sees_the_examples_wherever_the_dataset_lies_and_nobody_else_does(tmp_path, with_drops, monkeypatch):
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    page = wdsprep.report(moved, tmp_path / "page.html").read_text()
    assert "SECRET asks" in page
    assert "a.jsonl:34: keep.n is 'SECRET'" in wdsprep.info(moved)["sources"]["a"]["bad_rows"][0]
    assert stat.S_IMODE((tmp_path / "cache/examples").stat().st_mode) == 0o700
    monkeypatch.setenv("WDSPREP_CACHE", str(tmp_path / "another"))
    page = wdsprep.report(moved, tmp_path / "page.html").read_text()
    assert "SECRET" not in page
    assert "cache of the user who ran it" in page


def test_a_maps_reason_is_not_published_if_it_is_from_the_row(tmp_path):
    (tmp_path / "m.py").write_text("def f(row):\n    return row.get('user') or row.get('lang') or row\n")
    rows = ["kept", {"user": "madeup_17"}, {"lang": "de"}]
    manifest = wdsprep.write(recipe_for(tmp_path, rows, source={"map": f"{tmp_path}/m.py:f"}), tmp_path / "out")
    assert manifest.sources["a"].dropped == {"de": 1, "map": 1}


def test_no_local_folder_and_no_argument_of_a_map_is_published(tmp_path):
    (folder := tmp_path / "madeupclient").mkdir()
    auto(GPT2).save_pretrained(folder / "tok")
    (folder / "1.jpg").write_bytes(photo(0))
    (folder / "m.py").write_text("def f(row, **args):\n    return row\n")
    source = {"map": {"fn": f"{folder}/m.py:f", "args": {"salt": "MADEUP", "names": ["MADEUP"], "h": {"MADEUP": 1}}}}
    keep = {"photo": {"image": f"file://{folder}/{{text}}.jpg"}}
    keys = {"source": source, "keep": keep, "tokenizer": str(folder / "tok")}
    wdsprep.write(recipe_for(folder, ["1"], dedup=True, **keys), folder / "old")
    (folder / "2.jpg").write_bytes(photo(1))
    manifest = wdsprep.write(recipe_for(folder, ["2"], dedup={"against": folder / "old"}, **keys), folder / "out")
    assert "madeup" not in published(folder / "out").lower()
    assert manifest.recipe["sources"]["a"]["files"] == [".../a.jsonl"]
    assert manifest.recipe["sources"]["a"]["map"] == {
        "fn": ".../m.py:f",
        "args": dict.fromkeys(["salt", "names", "h"], "(hidden)"),
    }


@pytest.mark.parametrize(
    "path", ["../mine/own.jpg", "..\\mine\\own.jpg", "{root}/mine/own.jpg", "link.jpg", "up/own.jpg"]
)
def test_a_path_in_the_data_leaves_its_folder_only_if_allowed(tmp_path, path):
    for name in ("mine", "downloaded"):
        (tmp_path / name).mkdir()
    (tmp_path / "mine/own.jpg").write_bytes(photo(0))
    (tmp_path / "downloaded/link.jpg").symlink_to("../mine/own.jpg")
    (tmp_path / "downloaded/up").symlink_to("../mine")
    rows, keep = [{"text": "a", "f": path.format(root=tmp_path)}], {"photo": {"image": "{f}"}}
    recipe = recipe_for(tmp_path / "downloaded", rows, source={"on_error": "skip"}, keep=keep)
    with pytest.raises(WdsprepError, match=r"a\.jsonl:1: .*mine/own\.jpg, outside the folder.*\[outside_paths\]"):
        wdsprep.write(recipe, tmp_path / "out")
    wdsprep.write(recipe | {"allow": ["outside_paths"]}, tmp_path / "out")
    assert samples_of(tmp_path / "out")[0]["photo"] == photo(0)


def test_a_template_opens_the_folder_that_it_starts_with_and_no_more(tmp_path):
    for name in ("images", "tables"):
        (tmp_path / name).mkdir()
    for name in ("images/1.jpg", "own.jpg"):
        (tmp_path / name).write_bytes(photo(0))
    keep = {"photo": {"image": "../images/{text}.jpg"}}
    wdsprep.write(recipe_for(tmp_path / "tables", ["1"], keep=keep), tmp_path / "out")
    assert samples_of(tmp_path / "out")[0]["photo"] == photo(0)
    with pytest.raises(WdsprepError, match="outside the folder"):
        wdsprep.preview(recipe_for(tmp_path / "tables", ["../own"], keep=keep))


def test_images_beside_their_data_file_in_the_hugging_face_cache_are_inside(tmp_path):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    recipe = recipe_for(tmp_path / "blobs", ["1.jpg"], keep={"photo": {"image": "{text}"}})
    (tmp_path / "blobs/b").write_bytes(photo(0))
    (tmp_path / "snapshot/1.jpg").symlink_to("../blobs/b")
    (tmp_path / "snapshot/metadata.jsonl").symlink_to("../blobs/a.jsonl")
    wdsprep.write(recipe, tmp_path / "out", overrides={"sources.a.files": tmp_path / "snapshot/metadata.jsonl"})
    assert samples_of(tmp_path / "out")[0]["photo"] == photo(0)


@needs_root
@pytest.mark.parametrize(("owner", "is_read"), [(0, True), (12345, False)])
def test_only_the_users_own_env_file_is_read(tmp_path, monkeypatch, capsys, owner, is_read):
    (tmp_path / "project").mkdir()
    (tmp_path / ".env").write_text("MADE_UP_SETTING=1\n")
    os.chown(tmp_path / ".env", owner, owner)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    wdsprep.preview(recipe_for(tmp_path, ["a"]))
    assert ("MADE_UP_SETTING" in os.environ) == is_read
    assert ("which another user owns" in capsys.readouterr().err) != is_read


def stopped_write(folder):
    with pytest.raises(WdsprepError) as error:
        wdsprep.write(recipe_for(folder, [" a" * 50], length=4), folder / "out", scratch=folder / "shared")
    return str(error.value)


def test_scratch_in_a_shared_folder_is_closed_to_other_users(tmp_path):
    assert "cut off" in stopped_write(tmp_path)
    (work,) = (tmp_path / "shared").iterdir()
    assert list(work.rglob("read-*"))
    assert stat.S_IMODE(work.stat().st_mode) == 0o700


@needs_root
def test_a_scratch_folder_that_another_user_made_first_is_refused(tmp_path):
    stopped_write(tmp_path)
    os.chown(next((tmp_path / "shared").iterdir()), 12345, 12345)
    assert "another user owns it" in stopped_write(tmp_path)
