import hashlib
import io
import json
import resource
import threading
import time
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.support.fake_hub import FakeHub
from tests.support.reading import read, recipe_for
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.sources import find_inputs
from wdsprep.sources.find.hub import sources as hub_sources

NAME = "acme/words"
CARD = """---
dataset_info:
- config_name: small
  features:
  - {name: text, dtype: string}
configs:
- config_name: small
  data_files:
  - {split: train, path: small/train-*}
  - {split: test, path: [small/z.parquet, small/a.parquet]}
- config_name: large
  data_dir: large
---
About.
"""


def table(*texts):
    parquet.write_table(pa.table({"text": texts}), data := io.BytesIO())
    return data.getvalue()


def jsonl(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


CONFIGS = {"README.md": CARD} | {
    f"{path}.parquet": table(path)
    for path in ["small/train-1", "small/train-0", "small/a", "small/z", "large/train", "large/validation"]
}
TEXTS = [f"row {number}" for number in range(20_000)]


@pytest.fixture
def words(hub):
    return hub.publish(NAME, {"train.jsonl": jsonl(*TEXTS)})


def inputs(download=True, patience=60, **source):
    recipe = recipe_for({"hf": NAME, **source})
    recipe.sources["s"].set_patience(patience)
    return find_inputs(recipe, download=download)["s"]


@pytest.mark.parametrize(("config", "split"), [("small", "train"), ("small", "test"), ("large", "validation")])
def test_configs_and_splits_give_the_rows_that_datasets_gives(hub, save, tmp_path, config, split, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    hub.publish(NAME, CONFIGS)
    for path, data in CONFIGS.items():
        save(f"copy/{path}", data)
    copy = str(tmp_path / "copy")
    expected = datasets.load_dataset(copy, config, split=split, cache_dir=str(tmp_path / "datasets"))["text"][:]
    assert read(hf=NAME, config=config, split=split).texts == expected
    assert read(hf=copy, config=config, split=split).texts == expected


def test_splits_are_found_by_file_name_and_keep_the_recipes_order(hub):
    packed = {f"data/{split}.jsonl.zst": pa.compress(jsonl(split), "zstd", asbytes=True) for split in ["dev", "test"]}
    hub.publish(NAME, packed | {"README.md": "No front matter.", ".gitattributes": "*.zst"})
    assert read(hf=NAME, split=["test", "validation"]).texts == ["test", "dev"]


def test_the_cards_delimiter_is_used_and_other_options_are_refused(hub):
    card = "---\nconfigs:\n- {config_name: default, data_files: a.csv, %s}\n---\n"
    hub.publish(NAME, {"README.md": card % "sep: '^'", "a.csv": "id^text\n1^a\n"})
    assert read(hf=NAME).texts == ["a"]
    hub.publish(NAME, {"README.md": card % "skiprows: 2", "a.csv": "text\na\n"})
    with pytest.raises(RecipeError, match="unsupported option skiprows"):
        read(hf=NAME)


@pytest.mark.parametrize("path", ["../../etc/*", "/etc/hostname", "file:///etc/hostname"])
def test_a_card_cannot_point_outside_its_dataset(hub, path):
    hub.publish(NAME, {"README.md": f"---\nconfigs:\n- {{config_name: a, data_files: '{path}'}}\n---\n", "a.txt": "a"})
    with pytest.raises(WdsprepError, match="points outside"):
        read(hf=NAME)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({}, "has the configs small, large"),
        ({"config": "smal"}, "Did you mean small"),
        ({"config": "small", "split": "tset"}, "Did you mean test"),
        ({"config": "small", "split": "train[:10%]"}, "use limit"),
        ({"config": "small", "text": "{txet}"}, r"Did you mean \{text\}"),
        ({"revision": "v9"}, "has no revision v9"),
        ({"hf": "wikitext"}, "a Hub name is namespace/name"),
        ({"hf": "acme/nothing"}, "404 for acme/nothing"),
    ],
)
def test_a_wrong_name_gets_its_fix_before_any_download(hub, source, message):
    hub.publish(NAME, CONFIGS)
    with pytest.raises(WdsprepError, match=message):
        inputs(**source)
    assert not hub.asked(".parquet")


def test_a_missing_column_shows_before_a_long_download(hub, monkeypatch, tmp_path):
    monkeypatch.setattr(hub_sources, "_LONG_DOWNLOAD_BYTES", 10)
    hub.publish(NAME, {"train-0.parquet": table("a"), "train-1.parquet": table("b")})
    with pytest.raises(RecipeError, match=r"uses \{body\}"):
        inputs(text="{body}")
    assert not list(tmp_path.glob("cache/*/blobs/*"))


def test_a_script_is_refused_and_its_converted_copy_is_read(hub):
    hub.publish(NAME, {"words.py": "raise SystemExit", "README.md": "About."})
    with pytest.raises(RecipeError, match="Add revision: refs/convert/parquet"):
        read(hf=NAME)
    paths = [f"{config}/{split}/0000.parquet" for config in ["en-vi", "vi-en"] for split in ["train", "test"]]
    hub.publish(NAME, {path: table(path) for path in paths}, revision="refs/convert/parquet")
    assert read(hf=NAME, config="en-vi", revision="refs/convert/parquet").texts == ["en-vi/train/0000.parquet"]


@pytest.mark.parametrize("others", [[], ["default/test/0000.parquet"]])
def test_a_partial_split_is_read_only_when_it_is_asked_for_by_name(hub, others):
    hub.publish(NAME, {path: table(path) for path in ["default/partial-train/0000.parquet", *others]})
    for split in (None, "train"):
        with pytest.raises(RecipeError, match=r"only the start of train\. Write split: partial-train"):
            inputs(split=split)
    assert read(hf=NAME, split="partial-train").texts == ["default/partial-train/0000.parquet"]


def test_a_revision_is_resolved_once_and_recorded(hub, words):
    recipe = recipe_for({"hf": NAME})
    found = find_inputs(recipe.model_copy(update={"sources": dict.fromkeys("ab", recipe.sources["s"])}))
    assert [source.revision for source in found.values()] == [words, words]
    assert len(hub.asked("/revision/main")) == len(hub.asked("train.jsonl")) == 1


def test_the_cache_follows_the_revision(hub, words):
    before = inputs().fingerprint
    hub.publish(NAME, {"train.jsonl": jsonl("new")})
    assert read(hf=NAME).texts == ["new"]
    assert inputs().fingerprint != before
    assert read(hf=NAME, revision=words).texts == TEXTS
    assert len(hub.asked("train.jsonl")) == 2


def test_a_file_that_a_new_commit_keeps_is_not_fetched_again(hub, words):
    inputs()
    hub.publish(NAME, {"train.jsonl": jsonl(*TEXTS), "README.md": "New."})
    assert read(hf=NAME).texts == TEXTS
    assert len(hub.asked("train.jsonl")) == 1


def test_streaming_gives_the_same_rows_and_fingerprint_and_stores_nothing(hub, words, tmp_path):
    streamed = inputs(download=False)
    assert words in streamed.files[0].url
    assert read(hf=NAME, download=False, size=100_000).texts == TEXTS
    assert not list(tmp_path.glob("cache/*/blobs/*"))
    assert inputs().fingerprint == streamed.fingerprint
    assert Path(inputs(download=False).files[0].url).is_file()


@pytest.mark.parametrize("path", ["/revision/main", "/tree/{}", "train.jsonl"])
def test_a_passing_fault_is_waited_for_as_long_as_the_patience(hub, words, path):
    path = path.format(words)
    hub.faults[path] = [500] * 1000
    with pytest.raises(WdsprepError, match=rf"cannot read {NAME}.*: HTTP 500 \(tried once\)"):
        inputs(patience=0)
    hub.faults[path] = [500, 429, 502, 503, 500, 500, 429, 500]
    assert read(hf=NAME).texts == TEXTS
    assert not hub.faults[path]


@pytest.mark.parametrize("status", [429, 503])
def test_a_fault_after_a_files_headers_is_waited_for_too(hub, words, status):
    hub.faults["train.jsonl"] = [None, *[status] * 7]
    assert read(hf=NAME).texts == TEXTS
    assert not hub.faults["train.jsonl"]


@pytest.mark.parametrize("path", ["/revision/main", "/tree/{}"])
def test_a_stalled_request_is_sent_again(hub, words, path, monkeypatch):
    monkeypatch.setattr("train_io.store.web.ANSWER_SECONDS", 0.3)
    hub.faults[path.format(words)] = ["stall"]
    assert read(hf=NAME).texts == TEXTS


def test_a_download_that_stays_wrong_is_not_left_in_the_cache(hub, words, tmp_path):
    hub.faults["train.jsonl"] = ["garble"]
    with pytest.raises(WdsprepError, match="does not have the Hub's checksum"):
        inputs(patience=0)
    assert not list(tmp_path.glob("cache/*/blobs/*"))
    assert read(hf=NAME).texts == TEXTS


def test_a_failed_download_stops_the_others_and_leaves_no_unfinished_file(hub, tmp_path):
    hub.publish(NAME, {"train-0.jsonl": jsonl("a"), "train-1.jsonl": jsonl("b")})
    hub.faults["train-0.jsonl"] = [403]
    hub.before_sending = lambda path: time.sleep(0.3)
    with pytest.raises(WdsprepError, match=r"403 for .*train-0"):
        inputs()
    assert not list(tmp_path.glob("cache/*/blobs/*"))


@pytest.mark.parametrize("header", [{"Retry-After": "1"}, {"RateLimit": '"api";r=0;t=1'}])
def test_a_rate_limit_is_waited_out(hub, words, header):
    hub.faults["/revision/main"] = [(429, header)]
    inputs()
    first, second = (at for _, at in hub.asked("/revision/main"))
    assert second - first >= 1


def test_a_rate_limit_is_no_reason_to_take_a_stale_commit_from_the_cache(hub, words):
    inputs()
    newer = hub.publish(NAME, {"train.jsonl": jsonl("new")})
    hub.faults["/revision/main"] = [429] * 8
    assert inputs().revision == newer


def test_the_librarys_warnings_and_progress_show_no_signed_link(hub, words, caplog, capsys, monkeypatch):
    monkeypatch.setenv("TQDM_POSITION", "-1")  # Draws the bar without a terminal.
    with FakeHub() as cdn:
        cdn.files["blob"] = jsonl(*TEXTS)
        cdn.faults["/blob"] = [429, "cut"]
        link = f"http://localhost:{cdn.server_port}/files/blob?signature=hunter2"
        digest = hashlib.sha1(b"blob %d\0" % len(cdn.files["blob"]) + cdn.files["blob"]).hexdigest()
        headers = {"X-Repo-Commit": words, "X-Linked-Etag": digest, "X-Linked-Size": len(cdn.files["blob"])}
        hub.faults["train.jsonl"] = [(302, headers | {"Location": link})]
        assert read(hf=NAME).texts == TEXTS
    assert not any(headers["Authorization"] for headers, _ in cdn.asked("/blob"))
    assert caplog.text.count("/files/blob") == 2
    assert "hunter2" not in caplog.text + capsys.readouterr().err


@pytest.fixture
def xet(hub, tmp_path, monkeypatch):
    """Downloads go through the real hf_xet, without attempts of its own."""
    pytest.importorskip("hf_xet")
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setenv("HF_XET_CLIENT_RETRY_MAX_ATTEMPTS", "0")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)
    hub.xet = True
    hub.publish(NAME, {"train.jsonl": jsonl("through Xet")})


@pytest.mark.parametrize("fault", [500, 403, "cut"])
def test_a_fault_of_xet_is_explained_and_waited_for(hub, xet, fault):
    hub.faults["/xorb"] = [fault] * 100
    with pytest.raises(WdsprepError, match=r"train\.jsonl: .* through Xet failed.*HF_HUB_DISABLE_XET=1") as caught:
        inputs(patience=0)
    assert "hunter2" not in str(caught.value)
    hub.faults["/xorb"] = [fault] * 5
    assert read(hf=NAME).texts == ["through Xet"]
    assert not hub.faults["/xorb"]
    assert not hub.asked("train.jsonl")


def test_a_disk_that_cannot_take_a_download_through_xet_is_not_waited_for(hub, xet):
    hub.publish(NAME, {"train.jsonl": jsonl(*TEXTS[:4000])})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(WdsprepError, match=r"cannot store .*train\.jsonl in the cache.*Make room"):
            inputs(patience=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_refusal_by_xet_does_not_get_the_whole_patience(hub, xet, monkeypatch):
    monkeypatch.setattr("train_io.store.client.BRIEF_SECONDS", 0)
    hub.faults["/xorb"] = [403] * 100
    with pytest.raises(WdsprepError, match=r"403 Forbidden.*tried once"):
        inputs()


@pytest.mark.parametrize("status", [401, 403, 404])
@pytest.mark.parametrize("path", ["/revision/main", "train.jsonl"])
def test_a_permanent_error_is_not_retried(hub, words, status, path):
    hub.faults[path] = [status]
    with pytest.raises(WdsprepError, match=str(status)):
        inputs()
    assert len(hub.asked(path) + hub.asked(path, "HEAD")) == 1


def test_a_gated_dataset_needs_the_token(hub, words, monkeypatch):
    hub.token = "hf_right"
    with pytest.raises(WdsprepError, match=r"gated.*HF_TOKEN"):
        inputs()
    monkeypatch.setenv("HF_TOKEN", "hf_right")
    assert read(hf=NAME).texts == TEXTS


def test_a_file_that_is_refused_is_named_before_it_is_streamed(hub, words):
    inputs(download=False)
    hub.token = "hf_right"
    with pytest.raises(WdsprepError, match=r"train\.jsonl, which is gated.*HF_TOKEN"):
        inputs(download=False, revision=words)


@pytest.mark.parametrize("fault", ["cut", "garble"])
def test_a_spoilt_download_is_completed(hub, words, fault, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 1000)
    hub.faults["train.jsonl"] = [fault]
    assert read(hf=NAME).texts == TEXTS
    _, second = (headers["Range"] for headers, _ in hub.asked("train.jsonl"))
    assert (second is None) == (fault == "garble")  # A cut one goes on from where it was.


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data.replace(b"row", b"cow")])
def test_a_damaged_cache_is_fetched_again(hub, words, tmp_path, damage):
    inputs()
    time.sleep(0.02)  # File times tick coarsely.
    for path in (tmp_path / "cache").rglob("*"):
        if path.is_file() and not path.is_symlink() and path.parent.name != ".wdsprep":
            path.write_bytes(damage(path.read_bytes()))
    assert read(hf=NAME).texts == TEXTS
    for path in tmp_path.glob("cache/*/.wdsprep/*"):
        path.write_bytes(damage(path.read_bytes()))
    assert read(hf=NAME).texts == TEXTS
    assert len(hub.asked("train.jsonl")) == 2


def test_the_cache_serves_offline_and_when_the_hub_is_down(hub, words, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(WdsprepError, match="not in the cache"):
        inputs()
    monkeypatch.delenv("HF_HUB_OFFLINE")
    online = inputs()
    hub.faults["/revision/main"] = [503] * 1000
    assert inputs() == online
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.requests.clear()
    assert inputs(download=False) == online
    assert not hub.requests


def test_huggingface_hub_finds_our_download_in_its_cache(hub, words, tmp_path):
    from huggingface_hub import scan_cache_dir, try_to_load_from_cache

    [file] = inputs().files
    assert try_to_load_from_cache(NAME, "train.jsonl", tmp_path / "cache", words, "dataset") == file.url
    assert not scan_cache_dir(tmp_path / "cache").warnings


def test_three_files_download_at_a_time_each_with_its_line(hub, capsys):
    hub.publish(NAME, {f"train-{number}.jsonl": jsonl(str(number)) for number in range(6)})
    together, active, counts = threading.Barrier(3, timeout=30), [], []

    def hold(path):
        active.append(path)
        together.wait()
        time.sleep(0.05)  # Room for a fourth to arrive.
        counts.append(len(active))
        active.remove(path)

    hub.before_sending = hold
    assert read(hf=NAME).texts == list("012345")
    assert max(counts) == 3
    assert capsys.readouterr().err.count(f"downloading {NAME}/train-") == 6


def test_a_saved_folder_is_read_from_disk_and_s3(tmp_path, s3, bucket):
    from datasets import Dataset, DatasetDict

    splits = DatasetDict(train=Dataset.from_dict({"text": TEXTS}), test=Dataset.from_dict({"text": ["held"]}))
    splits.save_to_disk(tmp_path / "all", num_shards={"train": 3, "test": 1})
    s3.put(str(tmp_path / "all"), f"{bucket}/all", recursive=True)
    assert read(hf=tmp_path / "all", size=20_000).texts == read(hf=tmp_path / "all/train").texts == TEXTS
    assert read(hf=f"{bucket}/all", split=["test", "train"]).texts == ["held", *TEXTS]
    with pytest.raises(RecipeError, match="no split validation"):
        read(hf=tmp_path / "all", split="validation")
