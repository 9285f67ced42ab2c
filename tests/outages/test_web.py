"""The loader on http(s):// and hf://."""

import pytest

import wdsprep
from tests.support.fake_hub import FakeHub
from tests.train_io.helpers import epoch_ids
from tests.wdsprep.sources.conftest import point_at
from train_io import DatasetError, Loader, pipeline

SHARD = "train-000001.tar"


@pytest.fixture
def hub(counting, tmp_path, monkeypatch):
    files = {str(path.relative_to(counting)): path.read_bytes() for path in counting.rglob("*") if path.is_file()}
    with FakeHub() as hub:
        point_at(hub, tmp_path, monkeypatch)
        hub.files = files
        hub.publish("acme/rows", {f"data/{name}": data for name, data in files.items()}, revision="v1")
        yield hub


@pytest.fixture(params=["http", "hf"])
def url(request, hub):
    return f"{hub.url}/files" if request.param == "http" else "hf://datasets/acme/rows@v1/data"


def test_busy_answers_cuts_and_a_token_refused_for_a_while_leave_the_epoch_exact(counting, hub, url):
    hub.faults = {"manifest.json": [503, 429, 500, "cut"], SHARD: [401, "cut", 502, 401], ".idx": ["cut", 503]}
    assert epoch_ids(Loader(url, 8)) == epoch_ids(Loader(counting, 8))
    assert not any(hub.faults.values())


@pytest.mark.parametrize(
    ("status", "message"), [(401, "HTTP 401. It needs a valid token"), (403, "HTTP 403"), (404, "has no manifest")]
)
def test_a_refusal_at_the_start_is_named_after_one_request(hub, url, status, message):
    hub.faults["manifest.json"] = [status]
    with pytest.raises(DatasetError, match=message):
        Loader(url, 8, storage_options={"headers": {"X-Test": hub.url}})
    assert len(hub.requests) == 1


def test_a_server_that_stays_busy_is_not_said_to_lack_the_manifest(hub, url):
    hub.faults["manifest.json"] = [503] * 1000
    with pytest.raises(DatasetError, match=r"cannot read .*manifest\.json: HTTP 503 \(tried"):
        Loader(url, 8, patience=0.05)


def test_a_rank_asks_for_little_more_than_its_share_and_only_for_files(counting, hub, url):
    epoch_ids(Loader(url, 8, rank=0, world_size=2, shuffle_buffer=600))
    ranges = [headers["Range"].removeprefix("bytes=").split("-") for headers, _ in hub.asked(".tar")]
    tar_bytes = sum(path.stat().st_size for path in counting.glob("*.tar"))
    assert 0.45 < sum(int(last) + 1 - int(first) for first, last in ranges) / tar_bytes < 0.65
    assert not [path for _, path, _, _ in hub.requests if path.startswith("/api")]


def test_the_hub_token_is_looked_up_anew_when_it_is_refused(hub, monkeypatch):
    loader = Loader("hf://datasets/acme/rows@v1/data", 8, patience=5)
    hub.token = "hf_rotated"
    monkeypatch.setenv("HF_TOKEN", "hf_rotated")
    assert len(epoch_ids(loader)) == 600


def test_a_server_that_ignores_ranges_is_named(hub):
    hub.ranges = False
    with pytest.raises(DatasetError, match="must support Range"):
        epoch_ids(Loader(f"{hub.url}/files", 8, rank=1, world_size=2))


def test_headers_are_sent_from_either_place_where_fsspec_takes_them(hub):
    for options in ({"headers": {"X-Key": "a"}}, {"client_kwargs": {"headers": {"X-Key": "a"}}}):
        Loader(f"{hub.url}/files", 8, storage_options=options)
    assert [headers["X-Key"] for headers, _ in hub.asked("manifest.json")] == ["a", "a"]


@pytest.mark.parametrize("ranges", [True, False])
def test_tars_without_a_manifest_go_on_after_a_cut(hub, url, ranges):
    hub.ranges, hub.faults[SHARD] = ranges, [None, "cut", 503, "cut"]
    samples = pipeline(url + "/train-00000{0..2}.tar", shuffle=False)
    assert [int(sample["__key__"][-9:]) for sample in samples] == list(range(600))
    assert not hub.faults[SHARD]


def test_verify_reads_over_http(hub, url):
    assert wdsprep.verify(url).splits["train"].samples == 600
