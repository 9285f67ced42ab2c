"""Loader([a, b]). test_properties.py checks its guarantees over random shards and layouts."""

import json
import shutil

import numpy as np
import pytest

from tests.support.planning import planned_requests, write_manifest
from tests.support.shards import write_counting
from tests.train_io.helpers import Job, epoch_ids, real_ids, take
from train_io import DatasetError, Loader, Mix


@pytest.mark.parametrize("batch_size", [1, 20])
def test_every_stretch_of_steps_holds_both_datasets_by_their_sizes(three, batch_size):
    loader = Loader([three[0], three[2]], batch_size)
    epochs = [epoch_ids(loader) for _ in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == [*range(3000), *range(20_000, 20_400)]
    assert epochs[0] != epochs[1]
    assert set((np.reshape(epochs, (-1, 340)) >= 20_000).sum(axis=1).tolist()) <= {39, 40, 41}


def test_the_order_of_the_urls_matters_only_without_a_shuffle(three):
    loader, swapped = Loader(three[1:], 10), Loader((three[2], str(three[1])), 10)
    head = take(loader, 3)
    swapped.load_state_dict(loader.state_dict())
    assert len(json.dumps(loader.state_dict())) < 1000
    assert head + epoch_ids(swapped) == epoch_ids(Loader(three[1:], 10))
    loader, swapped = Loader(three[1:], 10, shuffle=False), Loader(three[:0:-1], 10, shuffle=False)
    assert epoch_ids(swapped) == [*range(20_000, 20_400), *range(10_000, 10_017)]
    with pytest.raises(DatasetError, match="other data"):
        loader.load_state_dict(swapped.state_dict())


@pytest.mark.parametrize("step", [1, -1])
def test_a_trainer_predicts_in_the_order_of_the_list(three, step):
    urls = three[1:][::step]
    predicted = [row for batch, _ in Loader(urls, 50).evaluation_batches(True) for row in real_ids(batch)]
    assert predicted == [row for url in urls for row in epoch_ids(Loader(url, 50, shuffle=False))]


def test_a_list_of_one_is_that_dataset(uneven):
    expected = Job(uneven, 100).until(2)
    for first, second in [(uneven, [uneven]), ([uneven], uneven)]:
        job = Job(first, 100)
        assert job.take(4) + Job(second, 100, state=job.state()).until(2) == expected


def test_one_of_64_ranks_reads_about_its_share_of_both(tmp_path):
    urls = [write_manifest(tmp_path / str(rows), rows) for rows in (1_500_000, 500_000)]
    for batch_size in (4, 32):
        assert 1 <= sum(planned_requests(urls, batch_size, 5, 64)) / (2_000_000 * 5120 / 64) <= 1.25


def test_damage_in_either_dataset_names_its_shard(three, tmp_path):
    shard = shutil.copytree(three[1], tmp_path / "copy") / "train-000000.tar"
    shard.write_bytes(shard.read_bytes().replace(b"\x15\x27\0\0", b"\x16\x27\0\0"))
    with pytest.raises(DatasetError, match=r"copy/train-000000\.tar"):
        epoch_ids(Loader([three[2], shard.parent], 50))


def test_datasets_that_cannot_share_a_batch_and_copies_are_refused(three, tmp_path):
    with pytest.raises(DatasetError, match=r"sequence\.length is [48] in one and [48] in the other"):
        Loader([three[1], write_counting(tmp_path / "long", [5], length=8)], 2)
    with pytest.raises(ValueError, match="hold the same rows"):
        Loader([three[1], three[2], shutil.copytree(three[1], tmp_path / "copy")], 2)


@pytest.mark.parametrize("data", [[], {"a": 1.0}, ["a", Mix({"b": 1}, 1)], None])
def test_what_is_no_url_list_or_mix_is_refused(data):
    with pytest.raises(ValueError, match="Give a dataset's URL, a list of at least one, or Mix"):
        Loader(data, 2)
