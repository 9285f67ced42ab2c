import json
import shutil

import pytest

from tests.support.shards import write_counting
from tests.train_io.helpers import epoch_ids, take
from train_io import DatasetError, Loader


def state_after(url, batches, **settings):
    loader = Loader(url, 100, **settings)
    take(loader.forever(), batches)
    return loader.state_dict()


@pytest.fixture(scope="module")
def epochs(uneven):
    loader = Loader(uneven, 100)
    return [epoch_ids(loader) for _ in range(3)]


def test_the_last_batch_finishes_the_epoch_even_if_nobody_asks_for_more(uneven, epochs):
    loader = Loader(uneven, 100)
    take(loader, len(loader))
    assert loader.epoch == 1
    assert epoch_ids(loader) == epochs[1]


def test_set_epoch_moves_to_an_epoch_but_keeps_a_state_loaded_from_it(uneven, epochs):
    loader = Loader(uneven, 100)
    loader.set_epoch(2)
    assert epoch_ids(loader) == epochs[2]
    for done, epoch, expected in [(4, 0, epochs[0][400:]), (4, 1, epochs[1]), (11, 0, []), (11, 1, epochs[1])]:
        loader.load_state_dict(state_after(uneven, done))
        loader.set_epoch(epoch)
        assert epoch_ids(loader) == expected
        assert loader.epoch == epoch + 1


@pytest.mark.parametrize("done", [0, 5, 11, 12, 22, 25])
def test_forever_runs_epoch_after_epoch_and_resumes_in_any(uneven, epochs, done):
    loader, resumed = Loader(uneven, 100), Loader(uneven, 100)
    head = take(loader.forever(), done)
    assert loader.epoch == done // 11
    resumed.load_state_dict(loader.state_dict())
    assert head + take(resumed.forever(), 33 - done) == epochs[0] + epochs[1] + epochs[2]


def test_a_state_counts_only_whole_steps(uneven, epochs):
    loader = Loader(uneven, 25, global_batch_size=100)
    take(loader, 7)
    assert loader.state_dict() == state_after(uneven, 1)


def test_a_batch_whose_transform_failed_is_not_counted(uneven):
    loader = Loader(uneven, 100, transform=lambda batch: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        next(iter(loader))
    assert loader.state_dict() == state_after(uneven, 0)


def test_drop_last_drops_only_the_short_step_and_another_each_epoch(uneven, epochs):
    loader = Loader(uneven, 100, drop_last=True)
    assert (len(loader), epoch_ids(loader), epoch_ids(loader)) == (10, epochs[0][:1000], epochs[1][:1000])
    assert epochs[0][1000:] != epochs[1][1000:]


def test_with_drop_last_a_remainder_too_small_for_a_new_batch_size_ends_the_epoch(uneven):
    loader = Loader(uneven, 500, drop_last=True)
    loader.load_state_dict(state_after(uneven, 9))
    assert (loader.epoch, len(list(loader)), loader.epoch) == (1, 2, 2)


def test_a_state_is_small_names_no_place_and_follows_a_moved_dataset(uneven, epochs, tmp_path):
    text = json.dumps(state_after(uneven, 3, storage_options={"secret": "hunter2"}))
    assert len(text) < 1000 and "hunter2" not in text and uneven.name not in text
    loader = Loader(shutil.copytree(uneven, tmp_path / "moved"), 100)
    loader.load_state_dict(json.loads(text))
    assert epoch_ids(loader) == epochs[0][300:]


def test_a_state_from_other_data_is_refused(uneven, tmp_path):
    same_shape = write_counting(tmp_path, [400, 3, 250, 1, 349], first=1)
    with pytest.raises(DatasetError, match=r"saved on other data.*allow_new_data=True"):
        Loader(same_shape, 100).load_state_dict(state_after(uneven, 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 5}, "version 5, newer than the 4 .* Upgrade"),
        ({"version": 2}, "damaged: its data is"),
        ({"version": True}, "no valid version"),
        ({"seed": 4}, "seed=4, and this loader has seed=0"),
        ({"shuffle": False}, "shuffle=False, and this loader has shuffle=True"),
        ({"rows": 1004}, "past the epoch's 1,003 rows"),
        ({"rows": -1}, "damaged.*rows"),
        ({"rows": "100"}, "damaged.*rows"),
        ({"buffer_steps": 1 << 60}, "damaged"),
        ({"global_batch_size": 0}, "damaged.*global_batch_size"),
    ],
)
def test_a_wrong_state_is_refused_with_its_value(uneven, change, message):
    with pytest.raises(DatasetError, match=message):
        Loader(uneven, 100).load_state_dict(state_after(uneven, 1) | change)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 0}, "batch_size is 0"),
        ({"batch_size": 2.5}, "batch_size is 2.5"),
        ({"global_batch_size": 12}, r"multiple of batch_size x world_size \(8 x 1 = 8\)"),
        ({"rank": 1}, "give both"),
        ({"rank": 2, "world_size": 2}, "rank is 2"),
        ({"batch_size": 2000, "drop_last": True}, "has no steps"),
        ({"fields": ["lables"]}, "no field 'lables'.*Did you mean labels"),
        ({"fields": "labels"}, "Give a list"),
        ({"fields": ["attention_mask"], "flatten": True}, "Remove it from fields"),
    ],
)
def test_a_wrong_argument_is_named(uneven, settings, message):
    with pytest.raises(ValueError, match=message):
        Loader(uneven, **{"batch_size": 8} | settings)


def test_the_rank_comes_from_the_environment_and_may_not_change_unnoticed(uneven, monkeypatch):
    early = Loader(uneven, 4)
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(ValueError, match="WORLD_SIZE=3 and RANK=None"):
        Loader(uneven, 4)
    monkeypatch.setenv("RANK", "2")
    assert take(Loader(uneven, 4, shuffle=False), 1) == [8, 9, 10, 11]
    assert take(Loader(uneven, 4, shuffle=False, rank=0, world_size=1), 1) == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match=r"built as rank 0 of 1.*now rank 2 of 3"):
        iter(early)
