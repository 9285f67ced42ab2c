"""Tars that are indexed into another folder than their own."""

import json
import tarfile

import numpy as np
import pytest
import webdataset
from click.testing import CliRunner

import wdsprep
from tests.support.fake_hub import FakeHub
from tests.support.proxy import Proxy
from tests.support.shards import npy, tar_member
from tests.train_io.helpers import Job
from train_io import DatasetError, Loader, Mix, pipeline
from train_io.dataset import Dataset
from train_io.format.checksums import json_checksum
from wdsprep import WdsprepError
from wdsprep.cli import cli

SECRET = {"headers": {"X-Key": "hunter2"}}


def write_tars(folder, first=0):
    """0.tar has the 7 rows from `first` on, and 1.tar the next 5."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, rows in enumerate([range(first, first + 7), range(first + 7, first + 12)]):
        members = [tar_member(f"k{row}.id.npy", npy(np.array(row))) for row in rows]
        (folder / f"{number}.tar").write_bytes(b"".join(members) + bytes(1024))
    return folder


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def ids(batch):
    return batch["id"][batch["valid"]].tolist()


def all_ids(data, **settings):
    return sorted(row for batch in Loader(data, 5, **settings) for row in ids(batch))


def point(folder, pointer):
    """As a manifest from anyone might."""
    content = json.loads((folder / "manifest.json").read_text())
    del content["checksum"]
    content["inputs"]["train"]["folder"] = pointer
    (folder / "manifest.json").write_text(json.dumps(content | {"checksum": json_checksum(content)}))


@pytest.fixture
def tars(tmp_path):
    return write_tars(tmp_path / "both/tars")


@pytest.fixture
def out(tars):
    wdsprep.index(f"{tars}/*.tar", tars.parent / "index")
    return tars.parent / "index"


@pytest.fixture
def web(tars):
    with FakeHub() as server:
        server.files.update(files_in(tars))
        yield server


def test_every_reader_and_verb_finds_the_tars_and_nothing_is_written_beside_them(tars, tmp_path):
    before, changed_at, out = files_in(tars), tars.stat().st_mtime_ns, tmp_path / "index"
    assert CliRunner().invoke(cli, ["index", f"{tars}/*.tar", "-o", str(out)]).exit_code == 0
    assert sorted(row for step in Job(out, 2, 3, ids=ids).steps() for row in step) == list(range(12))
    assert all_ids(out, cache_dir=tmp_path / "cache") == list(range(12))
    stock = list(webdataset.WebDataset(f"{tars}/{{0..1}}.tar", shardshuffle=False))
    for ours, theirs in zip(pipeline(out, shuffle=False), stock, strict=True):
        assert all(ours[name] == theirs[name] for name in ("__key__", "__url__", "id.npy"))
    assert Dataset(out)[11]["id"] == 11
    assert wdsprep.verify(out).splits["train"].samples == wdsprep.info(out)["splits"]["train"]["samples"] == 12
    assert [sample.key for sample in wdsprep.show(out, 8)] == ["k8"]
    assert "k0" in wdsprep.report(out, tmp_path / "report.html").read_text()
    assert (files_in(tars), tars.stat().st_mtime_ns) == (before, changed_at)


def test_a_state_goes_on_when_both_folders_have_moved_even_to_a_bucket(out, tmp_path, upload):
    job = Job(out, 4, ids=ids)
    job.take(1)
    state, rest = job.state(), list(job.steps())
    moved = out.parent.rename(tmp_path / "moved")
    for url in (moved / "index", f"{upload(moved)}/index"):
        assert list(Job(url, 2, 2, state=state, ids=ids).steps()) == rest


def test_an_index_is_read_through_a_link_and_made_through_one(tars, tmp_path):
    (tmp_path / "far/away").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "far/away")
    wdsprep.index(f"{tars}/*.tar", tmp_path / "link")
    assert all_ids(tmp_path / "link") == all_ids(tmp_path / "far/away") == list(range(12))


def test_splits_lie_in_different_stores_and_mix_with_other_datasets(out, web, tmp_path):
    other = tmp_path / "other"
    write_tars(other / "a", 100)
    write_tars(other / "b", 112)
    wdsprep.index(f"{other}/*/*.tar", out, split="validation")
    wdsprep.index(f"{other}/a/*.tar", other)
    wdsprep.index(f"{web.url}/files/{{0..1}}.tar", out, overwrite=True)
    assert all_ids(out, split="validation") == list(range(100, 124))
    both = [*range(12), *range(100, 112)]
    assert all_ids([out, other], num_workers=2) == all_ids(Mix({out: 1, other: 1}, 24)) == both
    assert all_ids(out, cache_dir=tmp_path / "cache") == list(range(12))
    assert web.asked("1.tar") and wdsprep.verify(out)


def test_a_tar_joins_only_one_split_whichever_folder_each_starts_from(tars, out, tmp_path):
    write_tars(tars.parent / "more", 100)
    with pytest.raises(WdsprepError, match=r"tars/0\.tar is in the split 'train' already"):
        wdsprep.index(f"{tars.parent}/*/0.tar", out, split="validation")
    wdsprep.index(f"{tars.parent}/more/0.tar", out, split="validation")  # Only its name is the same.


def test_wids_is_given_only_shards_that_lie_where_it_looks(tars, out):
    wdsprep.index(f"{tars}/0.tar", tars)
    content = json.loads((tars / "manifest.json").read_text())
    with tarfile.open(tars / content["shardlist"][0]["url"]) as tar:
        assert (content["wids_version"], content["shardlist"][0]["nsamples"]) == (1, len(tar.getnames()))
    wdsprep.index(f"{write_tars(out, 100)}/*.tar", out, split="validation")  # wids would take these for train.
    assert json.loads((out / "manifest.json").read_text())["wids_version"] != 1


DAMAGE = {
    "moved": lambda tars: tars.rename(tars.with_name("moved")),
    "one missing": lambda tars: (tars / "1.tar").unlink(),
    "one shorter": lambda tars: (tars / "1.tar").write_bytes(bytes(1024)),
    "replaced": lambda tars: write_tars(tars, 1),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_missing_or_replaced_tars_are_named_with_the_fix(tars, out, damage):
    DAMAGE[damage](tars)
    fix = rf"index of the tars in {tars}\. .*`-o {out} --split train --overwrite`"
    with pytest.raises(DatasetError, match=rf"{tars}/.\.tar.*{fix}"):
        all_ids(out)
    with pytest.raises(WdsprepError, match=rf"(?s)index of the tars in {tars}\. .*{tars}/1\.tar"):
        wdsprep.verify(out)


def test_a_state_goes_on_after_moved_tars_are_indexed_anew(tars, out, tmp_path):
    job = Job(out, 4, ids=ids)
    job.take(1)
    state, rest = job.state(), list(job.steps())
    wdsprep.index(f"{tars.rename(tmp_path / 'moved')}/*.tar", out, overwrite=True)
    assert list(Job(out, 4, state=state, ids=ids).steps()) == rest


def test_a_public_bucket_is_indexed_and_read_from_a_local_folder(tars, tmp_path, upload, make_public, s3_server):
    url, out = upload(tars), tmp_path / "index"
    make_public()
    with Proxy(s3_server) as proxy:
        options = proxy.storage_options | {"anon": True}
        wdsprep.index(f"{url}/*.tar", out, storage_options=options)
        proxy.log, while_indexing = [], proxy.log
        assert all_ids(out, storage_options=options) == list(range(12))
    for log in (while_indexing, proxy.log):
        assert log and all(request.method in ("GET", "HEAD") and not request.access_key for request in log)
    assert proxy.url not in (out / "manifest.json").read_text()


def test_the_options_of_a_bucket_reach_tars_in_it_and_no_other_bucket(tars, s3, bucket, upload, s3_server):
    theirs = f"{bucket}-theirs"
    s3.mkdir(theirs)
    s3.put(f"{tars}/1.tar", f"{theirs}/1.tar")
    with Proxy(s3_server) as proxy:
        options = {"storage_options": proxy.storage_options}
        wdsprep.index(f"{upload(tars)}/0.tar", f"{bucket}/index", **options)
        wdsprep.index(f"{theirs}/*.tar", f"{bucket}/index", split="validation", **options)
        assert all_ids(f"{bucket}/index", split="validation", **options) == list(range(7, 12))
        assert not [request for request in proxy.log if "-theirs" in request.path]
        proxy.log.clear()
        assert all_ids(f"{bucket}/index", **options) == list(range(7))
        assert proxy.requests(suffix="0.tar")


def test_options_go_to_a_server_only_if_no_other_was_named(web, tmp_path):
    out, own = tmp_path / "index", write_tars(tmp_path / "own", 100)
    wdsprep.index(f"{web.url}/files/{{0..1}}.tar", out, storage_options=SECRET)
    wdsprep.index(f"{own}/*.tar", own)
    assert all_ids(out, storage_options=SECRET) == list(range(12))
    assert {headers["X-Key"] for headers, _ in web.asked(".tar")} == {"hunter2"}
    assert not any(b"hunter2" in data for data in files_in(out).values())
    web.requests.clear()
    with FakeHub() as mine:
        mine.files.update(files_in(tmp_path))
        assert all_ids(f"{mine.url}/files/index", storage_options=SECRET) == list(range(12))
        assert len(all_ids([out, f"{mine.url}/files/own"], storage_options=SECRET)) == 24
        wdsprep.verify(f"{mine.url}/files/index", storage_options=SECRET)
        assert {headers["X-Key"] for headers, _ in web.asked(".tar")} == {None}
        web.faults["0.tar"] = [403]
        with pytest.raises(DatasetError, match=f"HTTP 403.*storage_options go only .* so not to {web.url}"):
            Dataset(f"{mine.url}/files/index", storage_options=SECRET)


@pytest.mark.parametrize(
    "form", ["me:hunter2@{}/0.tar", "127.0.0.1:hunter2#@{}/0.tar", "{}/0.tar?sig=hunter2/x", "{}/0.tar?hunter2"]
)
def test_an_address_with_a_secret_is_refused(web, tmp_path, form):
    with pytest.raises(DatasetError, match=r"a password or a query.*storage_options") as caught:
        wdsprep.index("http://" + form.format(f"127.0.0.1:{web.server_port}/files"), tmp_path / "index")
    assert "hunter2" not in str(caught.value) and not (tmp_path / "index").exists()


def test_what_no_reader_would_follow_is_not_indexed(tars, web, bucket, tmp_path):
    with pytest.raises(DatasetError, match=r"never opens local files\. Choose a local output"):
        wdsprep.index(f"{tars}/*.tar", f"{bucket}/index")
    with pytest.raises(WdsprepError, match="not in one store"):
        wdsprep.index([f"{tars}/0.tar", f"{web.url}/files/1.tar"], tmp_path / "index")


def test_a_remote_manifest_leads_to_no_local_file_and_climbs_out_of_no_store(tars, out, web):
    local = [f"{start}{tars}" for start in ("", "file://", "local://", "simplecache::file://", "s3://a/b::file://")]
    for pointer in [*local, "../" * 20 + str(tars), "../../../other"]:
        point(out, pointer)
        web.files.update(files_in(out.parent))
        with pytest.raises(DatasetError, match=r"cannot refer to|lies outside"):
            Dataset(f"{web.url}/files/index")


def test_a_downloaded_manifest_leads_only_to_plain_stores(tars, out):
    for pointer in ["memory://tars", f"simplecache::file://{tars}"]:
        point(out, pointer)
        with pytest.raises(DatasetError, match="cannot refer to"):
            Dataset(out)
