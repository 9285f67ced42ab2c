import gzip
import io
import json
import traceback
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import wdsprep
from tests.support.images import image_recipe, photo, save_tar
from tests.support.reading import read, recipe_for
from tests.wdsprep.sources.test_tokens import npy, tokens
from wdsprep.errors import WdsprepError
from wdsprep.sources import divide_into_parts, find_inputs, read_documents

TEXTS = [f"row {number} " + "é" * 100 for number in range(3000)]
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()
parquet.write_table(pa.table({"text": TEXTS}), stored := io.BytesIO(), row_group_size=1000, compression="none")
FILES = {"a.jsonl": JSONL, "b.jsonl.gz": gzip.compress(JSONL), "c.parquet": stored.getvalue(), "d.txt": b""}


def test_s3_folders_globs_and_braces_give_the_same_rows(s3, bucket):
    s3.pipe({f"{bucket}/data [1]/{name}": data for name, data in (FILES | {"README.md": b"about"}).items()})
    for pattern in ["data [1]", "*/*", "data [1]/{a.jsonl,b.jsonl.gz,c.parquet}"]:
        result = read(f"{bucket}/{pattern}", size=250_000)
        assert (result.texts, result.lines) == (TEXTS * 3, list(range(1, 3001)) * 3)
    assert read([f"{bucket}/*/*.JSONL", f"{bucket}/data [1]/a.jsonl"]).texts == TEXTS


def test_token_files_are_read_from_s3(s3, bucket):
    s3.pipe(f"{bucket}/a.npy", npy(np.arange(1000)))
    assert tokens(bucket, size=3000) == list(range(1000))


def test_a_public_bucket_is_read_without_keys(s3, bucket, make_public):
    s3.pipe(f"{bucket}/a.txt", b"public")
    make_public()
    assert read(f"{bucket}/a.txt", storage_options={"anon": True}).texts == ["public"]


@pytest.mark.parametrize("path", ["{}/a.txt", "{}/*.txt", "s3://no-such-bucket/a.txt", "s3://no-such-bucket/*.txt"])
def test_a_missing_object_or_bucket_is_one_clear_error(bucket, path):
    with pytest.raises(WdsprepError, match="Check the bucket"):
        read(path.format(bucket))


def test_a_replaced_object_changes_the_fingerprint_and_stops_a_run(s3, bucket):
    s3.pipe(f"{bucket}/a.txt", b"one")
    recipe = recipe_for({"files": f"{bucket}/*.txt"})
    inputs = find_inputs(recipe)["s"]
    s3.pipe(f"{bucket}/a.txt", b"two")
    assert find_inputs(recipe)["s"].fingerprint != inputs.fingerprint
    with pytest.raises(WdsprepError, match="has changed"):
        list(read_documents(recipe, "s", divide_into_parts(recipe.sources["s"], inputs.files[0], 100)[0]))


def test_other_fsspec_urls_work(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("in/a.csv", "text\nzipped\n")
    for pattern in ["in/*.csv", "in/a.csv"]:
        assert read(f"zip://{pattern}::{tmp_path}/a.zip").texts == ["zipped"]


@pytest.mark.parametrize(("ranges", "etags"), [(True, True), (False, True), (False, False)])
def test_web_files_are_read_from_any_kind_of_server(hub, ranges, etags):
    hub.files, hub.ranges, hub.etags = FILES, ranges, etags
    hub.faults["a.jsonl"] = [503, "cut", "cut", "cut", 500, "cut"]
    assert read([f"{hub.url}/files/{name}?signature=x" for name in FILES], size=250_000).texts == TEXTS * 3


def test_a_web_file_that_changes_stops_a_run(hub):
    hub.files["a.txt"] = b"one"
    recipe = recipe_for({"files": f"{hub.url}/files/a.txt"})
    [part] = divide_into_parts(recipe.sources["s"], find_inputs(recipe)["s"].files[0], 100)
    hub.files["a.txt"] = b"two"
    with pytest.raises(WdsprepError, match="has changed"):
        list(read_documents(recipe, "s", part))


def test_an_object_that_is_replaced_while_it_is_read_gives_no_row_of_the_new_one(s3, bucket):
    s3.pipe(f"{bucket}/a.txt", b"old\n" * 2_000_000)
    recipe = recipe_for({"files": f"{bucket}/a.txt"})
    [part] = divide_into_parts(recipe.sources["s"], find_inputs(recipe)["s"].files[0], 1 << 30)
    batches = read_documents(recipe, "s", part)
    next(batches)
    s3.pipe(f"{bucket}/a.txt", b"new\n" * 2_000_000)
    with pytest.raises(WdsprepError, match="has changed"):
        for documents in batches:
            assert documents.texts["text"].unique().to_pylist() == ["old"]


@pytest.mark.parametrize("pattern", ["a.txt", "*.txt", ""])
def test_hf_urls_are_read_from_the_commit_that_was_listed(hub, pattern):
    hub.publish("acme/words", {"a.txt": "one"})
    recipe = recipe_for({"files": f"hf://datasets/acme/words/{pattern}"})
    [part] = divide_into_parts(recipe.sources["s"], find_inputs(recipe)["s"].files[0], 100)
    hub.publish("acme/words", {"a.txt": "two"})
    assert [each.texts["text"].to_pylist() for each in read_documents(recipe, "s", part)] == [["one"]]
    assert read(f"hf://datasets/acme/words/{pattern}").texts == ["two"]


def test_a_tar_at_a_web_address_of_the_hub_costs_no_request_for_each_image(hub, tmp_path):
    images = [photo(number) for number in range(40)]
    save_tar(tmp_path / "a.tar", images, [f"photo {number}" for number in range(40)])
    hub.publish("acme/photos", {"a.tar": (tmp_path / "a.tar").read_bytes()})
    source = {"shards": f"{hub.url}/datasets/acme/photos/resolve/main/a.tar", "text": "{txt}"}
    wdsprep.write(image_recipe(source), tmp_path / "out", workers=1)
    assert wdsprep.verify(tmp_path / "out").splits["train"].samples == 40
    assert len(hub.asked("a.tar")) < 20


@pytest.mark.parametrize("faults", [[403], [500], []])
def test_no_signature_or_password_is_ever_shown(hub, capsys, monkeypatch, faults):
    monkeypatch.setattr("train_io.store.client.BRIEF_SECONDS", 0)
    secret = "s3" + "cret"
    hub.files["a.jsonl"], hub.faults["a.jsonl"] = b'{"text": "a"}\nbroken', list(faults)
    url = f"{hub.url}/files/a.jsonl?X-Amz-Signature={secret}".replace("://", f"://user:{secret}@")
    with pytest.raises(WdsprepError, match=r"a\.jsonl") as error:
        read(url)
    result = read(url, on_error="skip")
    assert secret not in "".join(traceback.format_exception(error.value)) + capsys.readouterr().err + str(result)


def test_the_hub_token_goes_to_no_other_host(hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", f"{hub.url}/elsewhere")
    hub.files["a.txt"] = b"a"
    assert read(f"{hub.url}/files/a.txt").texts == ["a"]
    assert not any(headers["Authorization"] for _, _, headers, _ in hub.requests)
