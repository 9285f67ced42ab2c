"""The loader's five guarantees, on a dataset that has no tokens."""

import shutil

import numpy as np
import pytest

import wdsprep
from tests.support import media
from tests.train_io.helpers import Job, check_resuming_at_every_step
from train_io import DatasetError, Loader
from train_io.store.files import Store

ROWS = 203


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("without_tokens")
    source = media.in_a_parquet_file(folder / "in", list(range(ROWS)))
    wdsprep.write({"sources": {"a": source}, "keep": media.KEEP, "output": {"shard_size": 400_000}}, folder / "out")
    return folder / "out"


def numbers_in(batch):
    return batch["number"][batch["valid"]].tolist()


def checked_numbers_in(batch):
    for row, number in enumerate(batch["number"].tolist()):
        expected = media.row_of(number)
        assert (batch["wav"][row], batch["pages"][row]) == (expected["wav"], expected["pages"])
        assert np.array_equal(batch["mel"][row], expected["mel"]) and batch["cls"][row] == expected["cls"]
    return numbers_in(batch)


@pytest.mark.parametrize(("ranks", "workers"), [(1, 2), (4, 0)])
def test_every_row_comes_once_and_whole_and_the_steps_do_not_depend_on_ranks_or_workers(url, ranks, workers):
    steps = list(Job(url, 12 // ranks, ranks, ids=checked_numbers_in, num_workers=workers).steps())
    assert sorted(row for step in steps for row in step) == list(range(ROWS))
    assert steps == list(Job(url, 4, 3, ids=numbers_in).steps())


def test_a_state_resumes_at_every_step_on_other_ranks(url):
    check_resuming_at_every_step(
        lambda: Job(url, 30, 2, ids=numbers_in), lambda state: Job(url, 20, 3, state=state, ids=numbers_in)
    )


def test_a_rank_reads_about_its_own_share_from_s3(url, upload, monkeypatch):
    remote, read, sizes = upload(url), Store.read, []

    def counted_read(store, name, *arguments):
        data = read(store, name, *arguments)
        sizes.extend([len(data)] if name.endswith(".tar") else [])
        return data

    monkeypatch.setattr(Store, "read", counted_read)
    loader = Loader(remote, 2, rank=1, world_size=4)
    assert len([row for batch in loader for row in checked_numbers_in(batch)]) in (50, 51)
    assert 0.2 < sum(sizes) / sum(shard.filesize for shard in loader.manifest.shardlist) < 0.35


def test_a_damaged_sound_never_reaches_the_model(url, tmp_path):
    shard = shutil.copytree(url, tmp_path / "out") / "train-000001.tar"
    data = bytearray(shard.read_bytes())
    data[600] ^= 1  # In the first member.
    shard.write_bytes(data)
    with pytest.raises(DatasetError, match=r"train-000001\.tar is damaged"):
        list(map(checked_numbers_in, Loader(tmp_path / "out", 8)))
