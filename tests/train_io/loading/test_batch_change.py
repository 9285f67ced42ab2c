"""A run whose global batch changes within an epoch. test_properties.py checks that it loses and repeats no row."""

import itertools

import pytest

from tests.support.planning import planned_requests, write_manifest
from tests.support.shards import write_counting
from tests.train_io.helpers import Job, check_passes, epoch_ids, take
from train_io import Loader, Mix

ROWS, ROW_BYTES = 2_000_000, 5120


@pytest.mark.parametrize("kind", ["dataset", "list", "mix"])
@pytest.mark.parametrize(("ranks", "before", "after"), [(8, 1, 8), (8, 8, 2), (64, 1, 16), (64, 8, 32)])
def test_a_rank_reads_about_its_share_of_the_rest(tmp_path, kind, ranks, before, after):
    sizes = [ROWS] if kind == "dataset" else [ROWS // 4 * 3, ROWS // 4]
    urls = [write_manifest(tmp_path / str(rows), rows) for rows in sizes]
    data = Mix(dict(zip(urls, sizes, strict=True)), ROWS) if kind == "mix" else urls
    warm_up = Loader(data, before, rank=0, world_size=ranks)
    warm_up.skip(5)
    read = sum(planned_requests(data, after, ranks - 3, ranks, warm_up.state_dict()))
    assert 1 <= read / ((ROWS - 5 * before * ranks) * ROW_BYTES / ranks) <= 1.3


def test_a_run_that_warms_up_with_one_row_a_step_then_draws_on_the_whole_dataset(tmp_path):
    url = write_counting(tmp_path, [33_000], group=100)
    warm_up = Job(url, 1, shuffle_buffer=600)
    warm_up.take(5)
    for step in Job(url, 64, state=warm_up.state(), shuffle_buffer=600).take(3):
        assert len({row // 3300 for row in step}) == 10


@pytest.mark.parametrize("sizes", [[6, 12, 264], [300, 12, 264], [264, 300]])
@pytest.mark.parametrize("kind", ["dataset", "list", "mix"])
def test_the_epoch_keeps_its_rows_and_any_ranks_resume_the_same_steps(three, kind, sizes):
    data = {"dataset": three[0], "list": three, "mix": Mix(dict.fromkeys(three, 1), 3000)}[kind]
    steps, state = [], None
    for size in sizes:
        job = Job(data, size, state=state)
        steps += job.take(3)
        state = job.state()
    rest = job.until(1)
    assert Job(data, sizes[-1] // 6, 3, 2, state=state).until(1) == rest
    counts = check_passes([itertools.chain(*steps, *rest)], [3000, 17, 400])
    expected = {"dataset": [3000, 0, 0], "list": [3000, 17, 400], "mix": [1000] * 3}
    assert [each.sum() for each in counts] == expected[kind]
    assert job.loaders[0].data_changes == 0


def test_set_epoch_goes_back_before_the_change_and_later_epochs_are_those_of_a_run_without_one(uneven):
    first, second, plain = Loader(uneven, 2), Loader(uneven, 50), Loader(uneven, 50)
    take(first, 5)
    second.load_state_dict(first.state_dict())
    assert len(epoch_ids(second)) == 993
    epochs = [epoch_ids(plain), epoch_ids(plain)]
    assert epoch_ids(second) == epochs[1]
    second.set_epoch(0)
    assert epoch_ids(second) == epochs[0]


def test_set_epoch_undoes_a_change_of_the_batch_and_no_earlier_change(three):
    def loader_after(state, batch_size):
        loader = Loader(Mix({three[0]: 1, three[2]: 1}, 200), batch_size)
        loader.load_state_dict(state, allow_new_data=True)
        return loader

    first = Loader(three[0], 4)
    take(first, 3)
    new_data = loader_after(first.state_dict(), 4)
    take(new_data, 3)
    larger = loader_after(new_data.state_dict(), 8)
    larger.skip(22 + 25)
    expected = epoch_ids(loader_after(larger.state_dict(), 20))
    take(larger, 5)
    largest = loader_after(larger.state_dict(), 20)
    take(largest, 2)
    largest.set_epoch(2)
    assert (epoch_ids(largest), largest.data_changes) == (expected, 1)


def test_a_state_from_within_a_step_of_its_order_keeps_that_order(three):
    """An earlier release saved such states after a change of the batch."""
    mix = Mix({three[0]: 1, three[2]: 1}, 3000)
    whole = Loader(mix, 288)
    state = whole.state_dict() | {"rows": 288 + 3 * 360}
    assert list(itertools.chain(*Job(mix, 360, state=state).steps())) == epoch_ids(whole)[state["rows"] :]
