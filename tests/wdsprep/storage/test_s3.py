import json
import os
import threading
import time
import uuid
from urllib.parse import parse_qs

import pytest

import wdsprep
from tests.support.processes import run_cli
from tests.support.proxy import Proxy
from tests.wdsprep.support import column, files_of, ids_of, recipe_for, sentences
from train_io import DatasetError
from wdsprep.storage.folder import Folder

TEXTS = sentences(150)


@pytest.fixture
def recipe(tmp_path):
    return recipe_for(tmp_path, TEXTS, output={"shard_size": 60_000})


def write_through(proxy, recipe, url, **options):
    return wdsprep.write(recipe, url, overrides={"output.storage_options": proxy.storage_options}, workers=1, **options)


def test_s3_gets_the_bytes_that_a_disk_gets_through_passing_faults(tmp_path, recipe, bucket, s3_server):
    faults = [500, "lose_reply", 503, "drop"]

    def hook(request):
        return faults.pop() if faults and request.method == "PUT" and request.path.endswith(".tar") else None

    with Proxy(s3_server, hook) as proxy:
        write_through(proxy, recipe, f"{bucket}/data")
    wdsprep.write(recipe, tmp_path / "out")
    assert not faults
    assert files_of(f"{bucket}/data") == files_of(tmp_path / "out")
    assert [r.path for r in proxy.requests("PUT") if "writers" not in r.path][-1].endswith("manifest.json")
    assert not proxy.requests("GET", ".tar")


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["train-000001.tar", "train-000002.tar", ".idx", "README.md", "manifest.json"])
def test_a_refused_upload_leaves_no_manifest_and_the_rerun_finishes(recipe, bucket, s3_server, victim):
    with Proxy(s3_server, lambda r: 403 if r.method == "PUT" and r.path.endswith(victim) else None) as proxy:
        with pytest.raises(wdsprep.WdsprepError, match=f"cannot write .*{victim}"):
            write_through(proxy, recipe, bucket)
        assert "manifest.json" not in files_of(bucket)
        assert len({request.path for request in proxy.requests("PUT", victim)}) == len(proxy.requests("PUT", victim))
    assert len(wdsprep.write(recipe, bucket).shardlist) == 3
    assert column(bucket) == ids_of(TEXTS)


@pytest.mark.parametrize("spoil", [lambda data: data[:-512], lambda data: b"x" + data[1:]], ids=["short", "changed"])
def test_an_object_that_is_acknowledged_but_wrong_is_not_published(recipe, bucket, s3, s3_server, spoil):
    def hook(request):
        if request.method == "HEAD" and request.path.endswith("train-000001.tar"):
            data = s3.cat_file(request.path)
            s3.pipe_file(request.path, spoil(data))

    with Proxy(s3_server, hook) as proxy, pytest.raises(wdsprep.WdsprepError, match=r"accepted .*train-000001\.tar"):
        write_through(proxy, recipe, bucket)
    assert not {"manifest.json", "train-000001.tar"} & files_of(bucket).keys()


def test_a_store_that_rejects_the_newer_checksum_headers_works(recipe, bucket, s3_server):
    def hook(request):
        newer = ("x-amz-checksum-", "x-amz-sdk-checksum", "x-amz-trailer")
        return 501 if any(name.lower().startswith(newer) for name in request.headers) else None

    with Proxy(s3_server, hook) as proxy:
        write_through(proxy, recipe, bucket, scratch=f"{bucket}/scratch")
        write_through(proxy, recipe, bucket, limit=3, overwrite=True)
    assert all(request.query.startswith("delete") for request in proxy.log if request.fault)
    assert not [name for name in files_of(bucket) if "scratch" in name or "replacement" in name]
    assert column(bucket) == ids_of(TEXTS[:3])


@pytest.fixture
def three_parts(monkeypatch):
    monkeypatch.setattr("wdsprep.storage.s3.PART_BYTES", 5 << 20)
    return os.urandom(11 << 20)


def test_a_bucket_with_object_lock_takes_a_dataset_and_an_upload_in_parts(recipe, s3, s3_server, three_parts):
    def as_aws_does(request):
        has_checksum = any(name.lower().startswith(("content-md5", "x-amz-checksum-")) for name in request.headers)
        return (400, "InvalidRequest") if request.method == "PUT" and not has_checksum else None

    name = f"locked-{uuid.uuid4().hex[:12]}"
    lock = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}}
    s3.call_s3("create_bucket", Bucket=name, ObjectLockEnabledForBucket=True)
    s3.call_s3("put_object_lock_configuration", Bucket=name, ObjectLockConfiguration=lock)
    with Proxy(s3_server, as_aws_does) as proxy:
        write_through(proxy, recipe, f"s3://{name}/data")
        Folder(f"s3://{name}", proxy.storage_options).publish("big", [three_parts])
    assert column(f"s3://{name}/data") == ids_of(TEXTS)
    assert s3.cat_file(f"{name}/big") == three_parts


def test_a_bucket_of_s3_express_gets_no_md5(s3_server):
    name = f"test-{uuid.uuid4().hex[:12]}--use1-az4--x-s3"
    with Proxy(s3_server, lambda request: 403) as proxy:  # Neither server has such buckets.
        options = proxy.storage_options | {"config_kwargs": {"s3": {"disable_s3_express_session_auth": True}}}
        with pytest.raises(DatasetError, match="injected"):
            Folder(f"s3://{name}", options).write("a", b"data")
    [upload] = proxy.requests("PUT", "/a")
    assert "content-md5" not in map(str.lower, upload.headers)


@pytest.mark.parametrize("prefix", ["", "data/"])
def test_a_killed_writers_uploads_are_aborted_where_a_prefix_must_end_in_a_slash(
    bucket, s3, s3_server, prefix, pytestconfig
):
    def as_s3_express_does(request):
        [asked] = parse_qs(request.query).get("prefix", ["/"])
        return None if asked.endswith("/") else (400, "InvalidRequest")

    for key in (f"{prefix}ours", f"{prefix}theirs", "data-2/ours"):
        s3.call_s3("create_multipart_upload", Bucket=bucket.removeprefix("s3://"), Key=key)
    with Proxy(s3_server, as_s3_express_does) as proxy:
        Folder(f"{bucket}/{prefix}", proxy.storage_options).abort_uploads({"ours"})
    assert [request.fault for request in proxy.requests("GET")] == [None]
    if not prefix or pytestconfig.getoption("--s3-server") == "moto":  # MinIO lists no uploads under a folder.
        assert [f"s3:/{request.path}" for request in proxy.requests("DELETE")] == [f"{bucket}/{prefix}ours"]


def test_an_upload_in_parts_is_confirmed_without_reading_it_back(bucket, s3, s3_server, three_parts):
    with Proxy(s3_server) as proxy:
        Folder(bucket, proxy.storage_options).publish("big", [three_parts])
    assert (len(proxy.requests("PUT", "big")), proxy.requests("GET", "big")) == (3, [])
    assert s3.cat_file(f"{bucket}/big") == three_parts


@pytest.mark.parametrize("store", [lambda f, data: f.publish("big", [data]), lambda f, data: f.write("big", data)])
def test_only_the_part_that_failed_is_sent_again(bucket, s3, s3_server, three_parts, store):
    faults = {"partNumber=3": [503, "drop"], "uploadId": ["lose_reply"]}

    def hook(request):
        step = "partNumber=3" if "partNumber=3" in request.query else request.method == "POST" and request.query[:8]
        return faults[step].pop() if faults.get(step) else None

    with Proxy(s3_server, hook) as proxy:
        store(Folder(bucket, proxy.storage_options), three_parts)
    assert not any(faults.values())
    assert sum(request.bytes_up for request in proxy.requests("PUT")) == (5 + 5 + 3 * 1) << 20
    assert s3.cat_file(f"{bucket}/big") == three_parts


@pytest.mark.parametrize("fault", [403, 503])
def test_an_upload_whose_part_fails_for_good_is_aborted(bucket, s3, s3_server, three_parts, fault):
    with Proxy(s3_server, lambda request: fault if "partNumber=3" in request.query else None) as proxy:
        with pytest.raises(DatasetError, match=r"cannot write .*big: injected"):
            Folder(bucket, proxy.storage_options, patience=0.2).publish("big", [three_parts])
        assert len(proxy.requests("DELETE", "big")) == 1
    assert not s3.call_s3("list_multipart_uploads", Bucket=bucket.removeprefix("s3://"), Prefix="big").get("Uploads")
    assert not s3.exists(f"{bucket}/big")


def test_an_upload_is_aborted_only_after_the_parts_on_their_way_have_arrived(bucket, s3_server, three_parts):
    first_part_came, passed_on = threading.Event(), []

    def hook(request):
        if "partNumber=3" in request.query:
            first_part_came.wait(30)
            return 403
        if "partNumber=1" in request.query:
            first_part_came.set()
            time.sleep(1)
            passed_on.append("the late part")
        if request.method == "DELETE":
            passed_on.append("the abort")
        return None

    with Proxy(s3_server, hook) as proxy, pytest.raises(DatasetError, match="injected"):
        Folder(bucket, proxy.storage_options, patience=0.2).publish("big", [three_parts])
    assert passed_on == ["the late part", "the abort"]


def test_a_public_bucket_is_read_without_keys(tmp_path, recipe, bucket, s3, s3_server, make_public):
    s3.put_file(recipe["sources"]["a"]["files"], f"{bucket}/a.jsonl")
    make_public()
    with Proxy(s3_server) as proxy:
        recipe["sources"]["a"] = {
            "files": f"{bucket}/*.jsonl",
            "storage_options": {"anon": True, **proxy.storage_options},
        }
        wdsprep.write(recipe, tmp_path / "out")
    assert column(tmp_path / "out") == ids_of(TEXTS)
    assert proxy.log
    assert not [request for request in proxy.log if "Authorization" in request.headers]


@pytest.mark.slow
def test_a_profile_works_and_no_secret_is_stored_or_shown(tmp_path, recipe, bucket, s3):
    keys = {name: os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    (tmp_path / "credentials").write_text("[mine]\n" + "".join(f"{k.lower()} = {v}\n" for k, v in keys.items()))
    environment = {name: value for name, value in os.environ.items() if name not in keys}
    environment |= {"AWS_PROFILE": "mine", "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials")}
    s3.put_file(recipe["sources"]["a"]["files"], f"{bucket}/a.jsonl")
    (tmp_path / "m.py").write_text("def same(row, api_key):\n    return row\n")
    options = {"key": keys["AWS_ACCESS_KEY_ID"], "secret": keys["AWS_SECRET_ACCESS_KEY"]}
    recipe["sources"] = {
        "signed": {"files": s3.url(f"{bucket}/a.jsonl"), "map": {"fn": "m.py:same", "args": {"api_key": "dummy-api"}}},
        "keyed": {"files": f"{bucket}/a.jsonl", "storage_options": options},
    }
    (tmp_path / "r.yaml").write_text(json.dumps(recipe))
    done = run_cli("write", tmp_path / "r.yaml", "-o", f"{bucket}/out", env=environment)
    assert done.returncode == 0, done.stderr
    assert column(f"{bucket}/out") == ids_of(TEXTS * 2)
    s3.rm_file(f"{bucket}/a.jsonl")
    failed = run_cli("write", tmp_path / "r.yaml", "-o", f"{bucket}/out", "--debug", env=environment)
    assert (failed.returncode != 0, "a.jsonl" in failed.stderr) == (True, True)

    stored = files_of(f"{bucket}/out")
    shown = done.stdout + done.stderr + failed.stderr + (stored["manifest.json"] + stored["README.md"]).decode()
    assert [secret for secret in ("dummy-", "Signature") if secret in shown] == []


def test_a_missing_bucket_is_named_and_not_created(recipe, s3):
    with pytest.raises(wdsprep.WdsprepError, match="s3://no-such-bucket/data: its bucket does not exist"):
        wdsprep.write(recipe, "s3://no-such-bucket/data")
    assert not s3.exists("no-such-bucket")
