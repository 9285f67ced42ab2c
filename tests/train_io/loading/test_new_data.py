"""load_state_dict(state, allow_new_data=True)"""

import itertools
import json
import shutil
import tempfile
import warnings
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import torch.distributed.checkpoint
from hypothesis import given
from hypothesis import strategies as st

from tests.support.planning import older_state, planned_requests, write_manifest
from tests.support.shards import FIRST_ID, write_counting
from tests.train_io.helpers import Job, check_passes, epoch_ids, take
from tests.train_io.strategies import examples, global_batches, layouts, orders
from train_io import DatasetError, Loader, Mix
from train_io.order import wide_mix_order


@st.composite
def choices(draw, urls, largest):
    """Some of the datasets: alone, in a list or in a Mix."""
    chosen = draw(st.lists(st.sampled_from(urls), min_size=1, unique=True))
    if draw(st.booleans()):
        quotas = {url: draw(st.integers(1, 2 * largest)) for url in chosen}
        return Mix(quotas, sum(quotas.values()))
    return chosen[0] if len(chosen) == 1 and draw(st.booleans()) else chosen


def check_a_run_of_changes(draw, order, batches, largest, group=1):
    """Each job has other data and ranks, and is interrupted once to go on with yet other ranks."""
    shard_lists = st.lists(st.integers(1, largest // group).map(lambda groups: groups * group), min_size=1, max_size=3)
    shards, steps, state = [draw(shard_lists) for _ in range(3)], [], None
    with tempfile.TemporaryDirectory() as folder:
        urls = [
            write_counting(f"{folder}/{number}", rows, first=number * FIRST_ID, group=group)
            for number, rows in enumerate(shards)
        ]
        for _ in range(draw(st.integers(2, 5))):
            data, global_batch = draw(choices(urls, largest)), draw(batches)
            data = [data] if state is None and data in urls else data  # Any change can follow a list of one.
            job = Job(data, *draw(layouts(global_batch)), state=state, allow_new_data=True, **order)
            steps += job.take(draw(st.integers(0, 8)))
            resumed = Job(data, *draw(layouts(global_batch)), state=job.state(), **order)
            expected = job.take(draw(st.integers(0, 4)))
            assert resumed.take(len(expected)) == expected
            steps, state = steps + expected, resumed.state()
        last = Job(urls, draw(batches), state=state, allow_new_data=True, **order)
        steps += last.until(last.loaders[0].epoch + 1)
    counts = check_passes(steps, [sum(rows) for rows in shards])
    assert all(len(set(each.tolist())) == 1 for each in counts), "the epoch of a list ends every pass"


@examples(40)
@given(orders, st.data())
def test_a_run_that_changes_its_data_and_ranks_again_and_again_loses_and_repeats_no_row(order, data):
    check_a_run_of_changes(data.draw, order, global_batches, largest=30)


@pytest.mark.slow
@examples(8)
@given(st.sampled_from([None, 300, 1000]), st.sampled_from([1, 3, 4096]), st.data())
def test_so_does_a_run_with_wide_steps(shuffle_buffer, round_steps, data):
    with patch.object(wide_mix_order, "ROUND_STEPS", round_steps):
        check_a_run_of_changes(data.draw, {"shuffle_buffer": shuffle_buffer}, st.sampled_from([264, 300]), 3000, 100)


def changed(old, steps, new, batch_size=10, **settings):
    """The rows of `steps` steps on `old`, and a loader that goes on with `new`."""
    before, after = Loader(old, batch_size, **settings), Loader(new, batch_size, **settings)
    rows = take(before.forever(), steps)
    after.load_state_dict(json.loads(json.dumps(before.state_dict())), allow_new_data=True)
    return rows, after


@pytest.mark.parametrize("batch_size", [10, 260])
@pytest.mark.parametrize("shuffle", [True, False])
def test_the_epoch_of_one_dataset_goes_on_with_its_rest_and_all_of_a_new_one(three, batch_size, shuffle):
    head, loader = changed(three[0], 7, [three[0], three[2]], batch_size, shuffle=shuffle, shuffle_buffer=800)
    everything = [*range(3000), *range(20_000, 20_400)]
    assert (loader.epoch, loader.data_changes) == (0, 1)
    assert sorted(head + epoch_ids(loader)) == everything == sorted(epoch_ids(loader))


def test_a_finished_epoch_stays_finished(three):
    _, loader = changed(three[2], 40, three[1:])
    assert loader.epoch == 1
    loader.set_epoch(0)
    assert epoch_ids(loader) == []
    assert sorted(epoch_ids(loader)) == [*range(10_000, 10_017), *range(20_000, 20_400)]


def test_a_dataset_that_has_had_its_pass_waits_for_the_next_epoch_of_a_list(three):
    head, loader = changed(three[1:], 5, three, shuffle=False)
    assert Counter(Counter(head + epoch_ids(loader)).values()) == {1: 3417}


def test_new_weights_hold_from_the_first_step_and_the_epoch_keeps_its_length(three):
    _, loader = changed(Mix({three[0]: 9, three[2]: 1}, 1000), 33, Mix({three[0]: 2, three[2]: 8}, 1000))
    for steps in (67, 100):
        assert (np.reshape(epoch_ids(loader), (steps, 10)) >= 20_000).sum(axis=1).tolist() == [8] * steps


def test_a_place_beyond_the_new_epoch_size_starts_the_next_epoch(three):
    head, loader = changed(three[0], 50, Mix({three[0]: 1, three[2]: 1}, 200))
    assert loader.epoch == 1
    assert len(set(head + epoch_ids(loader))) == 700


def test_set_epoch_restarts_at_the_change_and_workers_give_the_same_rows(three):
    _, loader = changed(three[0], 20, Mix({three[0]: 1, three[2]: 1}, 400))
    with_workers = Loader(Mix({three[0]: 1, three[2]: 1}, 400), 10, num_workers=2)
    with_workers.load_state_dict(loader.state_dict())
    head = take(loader, 3)
    loader.set_epoch(0)
    rest = epoch_ids(loader)
    assert (rest[:30], len(rest)) == (head, 200)
    assert epoch_ids(with_workers) == rest


@pytest.mark.parametrize(("epoch_size", "rest"), [(300, 3), (390, 0)])
def test_with_drop_last_the_rest_of_a_pass_comes_in_whole_steps(three, epoch_size, rest):
    head, loader = changed(Mix({three[2]: 1}, epoch_size), epoch_size // 30, three[2], batch_size=30, drop_last=True)
    batches = loader.forever()
    assert len(set(head + take(batches, rest))) == 390
    assert len(set(take(batches, 13))) == 390
    assert (loader.state_dict()["epoch"], loader.epoch) == (2, 3)


def test_the_keyword_changes_nothing_on_the_same_data(uneven):
    head, loader = changed(uneven, 5, uneven)
    assert loader.data_changes == 0
    assert head + epoch_ids(loader) == epoch_ids(Loader(uneven, 10))


def test_copies_of_a_dataset_in_a_mix_each_go_on(three, tmp_path):
    copy = shutil.copytree(three[2], tmp_path / "copy")
    head, loader = changed(Mix({three[2]: 1, copy: 1}, 200), 7, Mix({three[2]: 1, copy: 1}, 800))
    assert Counter(head + epoch_ids(loader)) == dict.fromkeys(range(20_000, 20_400), 2)


def test_an_older_state_of_a_mix_is_refused_until_it_is_saved_again_on_its_own_data(three):
    old, new = Mix({three[0]: 1, three[2]: 1}, 500), [three[0], three[2]]
    first = Loader(old, 10)
    head, state = take(first, 9), older_state(first, 1)
    for other in (new, three[0]):
        with pytest.raises(DatasetError, match="Load it into a Loader of its own data"):
            Loader(other, 10).load_state_dict(state, allow_new_data=True)
    job = Job(new, 5, 2, state=Job(old, 10, state=state).state(), allow_new_data=True)
    assert sorted(itertools.chain(head, *job.steps())) == [*range(3000), *range(20_000, 20_400)]


def test_the_keyword_excuses_no_other_seed_and_no_damage(three):
    state = changed(three[0], 20, three)[1].state_dict()
    edited = json.loads(json.dumps(state).replace("3000", "3001"))
    faults = {"seed=4": state | {"seed": 4}, "checksum": edited, "before its data began": state | {"rows": 199}}
    for message, faulty in faults.items():
        with pytest.raises(DatasetError, match=message):
            Loader(three[:2], 10).load_state_dict(faulty, allow_new_data=True)


def test_a_state_forgets_the_changes_that_no_pass_depends_on(three):
    state, sizes = None, []
    for weight in range(1, 13):
        job = Job(Mix({three[1]: 5, three[2]: 10 + weight}, 10_000), 100, state=state, allow_new_data=True)
        job.take(3)
        state = job.state()
        sizes.append(len(json.dumps(state)))
    assert max(sizes) < 700


def test_a_distributed_checkpoint_restores_a_changed_state_into_a_new_loader(three, tmp_path):
    _, loader = changed(three, 20, three[0])
    restored = Loader(three[0], 10)
    with warnings.catch_warnings(action="ignore"):  # That there is no process group.
        torch.distributed.checkpoint.save({"data": loader}, checkpoint_id=tmp_path)
        torch.distributed.checkpoint.load({"data": restored}, checkpoint_id=tmp_path)
    assert restored.state_dict() == loader.state_dict()


@pytest.mark.parametrize(("ranks", "batch_size"), [(8, 4), (4096, 8)])
def test_after_a_change_in_a_billion_rows_a_rank_still_reads_about_its_share(tmp_path, ranks, batch_size):
    october, november = (write_manifest(tmp_path / str(rows), rows) for rows in (10**9, 10**8))
    state = Loader([october, november], batch_size, rank=0, world_size=ranks).state_dict()
    state["rows"] = 12_345 * ranks * batch_size
    rows = 30_000 * ranks
    sizes = planned_requests(Mix({october: 1, november: 1}, state["rows"] + rows), batch_size, 3, ranks, state)
    assert 1 <= sum(sizes) / (rows * 5120 / ranks) <= 1.3
