"""No call takes training back without being asked to. A place is counted here in batches from the run's start."""

import itertools
import pickle
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.shards import write_counting
from tests.train_io.helpers import epoch_ids, real_ids, take
from train_io import DatasetError, Loader


class Outage:
    """A transform that fails as a store does, on the next batch after `begin`."""

    due = False

    def begin(self):
        self.due = True

    def __call__(self, batch):
        if self.due:
            self.due = False
            raise DatasetError("the store is down")
        return batch


@pytest.fixture(scope="module")
def rows(uneven):
    """Three epochs."""
    loader = Loader(uneven, 50)
    return [row for _ in range(3) for row in epoch_ids(loader)]


@pytest.fixture
def loader(uneven):
    return Loader(uneven, 50)


def at_row(loader, row):
    return loader.state_dict() | {"epoch": 0, "rows": row}


@pytest.mark.parametrize("workers", [0, 2])
def test_after_a_break_the_next_loop_goes_on_and_the_epochs_follow_each_other(uneven, rows, workers):
    loader, seen = Loader(uneven, 50, num_workers=workers), []
    for _ in range(6):
        for step, batch in enumerate(loader, 1):
            seen += real_ids(batch)
            if step == 7:
                break
    assert (seen, loader.epoch) == (rows[:2006], 2)


def test_a_new_loop_starts_again_a_step_that_a_break_left_unfinished(uneven, rows):
    loader = Loader(uneven, 25, global_batch_size=50)
    assert (take(loader, 5), take(loader, 2)) == (rows[:125], rows[100:150])


def test_a_held_out_split_starts_again_unless_a_state_was_just_loaded(tmp_path):
    loader = Loader(write_counting(tmp_path, [20], split="validation"), 2, split="validation", shuffle=False)
    assert take(loader, 3) == take(loader, 3) == list(range(6))
    loader.load_state_dict(loader.state_dict())
    assert take(loader, 2) == list(range(6, 10))
    assert epoch_ids(loader) == list(range(20))


def test_set_epoch_starts_an_epoch_again(loader, rows):
    take(loader, 4)
    loader.set_epoch(0)
    assert epoch_ids(loader) == rows[:1003]


def test_a_peek_costs_nothing_and_a_loop_of_peeks_is_an_error(loader, rows):
    start = loader.state_dict()
    assert real_ids(next(iter(loader))) == rows[:50]
    assert (loader.state_dict(), take(loader, 2)) == (start, rows[:100])
    with pytest.raises(RuntimeError, match=r"100 iterators in a row have started at row 100 .* loader\.forever\(\)"):
        for _ in range(101):
            next(iter(loader))


def test_a_state_that_is_saved_after_a_loops_first_step_counts_that_step(loader):
    assert next(loader.state_dict()["rows"] for _ in loader) == 50


@pytest.mark.parametrize("workers", [0, 2])
def test_a_skip_passes_over_steps_and_the_open_loop_and_the_state_follow(uneven, rows, workers):
    loader = Loader(uneven, 25, global_batch_size=50, num_workers=workers)
    batches = iter(loader)
    take(batches, 4)
    loader.skip(3)
    assert (loader.state_dict()["rows"], take(batches, 2)) == (250, rows[250:300])
    loader.skip(17)
    assert (list(batches), loader.epoch) == ([], 1)
    loader.set_epoch(1)
    assert epoch_ids(loader) == rows[1103:2006]


def test_a_skip_reads_nothing(tmp_path):
    loader = Loader(write_counting(tmp_path, [90, 90]), 10, shuffle=False)
    (tmp_path / "train-000000.tar").unlink()
    loader.skip(9)
    assert epoch_ids(loader) == list(range(90, 180))
    with pytest.raises(ValueError, match="steps is -1"):
        loader.skip(-1)


@pytest.mark.parametrize("loop", [iter, Loader.forever])
def test_a_peek_after_a_load_leaves_the_loop_at_the_loaded_place(loader, rows, loop):
    loader.load_state_dict(at_row(loader, 600))
    assert take(loader, 1) == take(loader, 1) == rows[600:650]
    assert take(loop(loader), 3) == rows[600:750]


def test_a_peek_does_not_take_the_state_from_the_training_iterator(loader, rows):
    training = iter(loader)
    take(training, 5)
    assert take(loader, 1) == rows[250:300]
    assert loader.state_dict()["rows"] == 250
    assert take(training, 1) == rows[250:300]


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_forever_goes_on_even_within_a_step_and_past_a_peek(uneven, micro_batches):
    loader, whole = (Loader(uneven, 50, global_batch_size=50 * micro_batches) for _ in range(2))
    seen = []
    for _ in range(5):
        seen += take(loader.forever(), 7)
        next(iter(loader))
    assert seen == take(whole.forever(), 35)
    assert loader.state_dict() == whole.state_dict()


@pytest.mark.usefixtures("small_windows", "forked_workers")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("same_iterator", [False, True])
def test_after_a_missing_shard_is_back_the_loop_goes_on(tmp_path, same_iterator, workers):
    loader, seen = Loader(write_counting(tmp_path, [90, 90]), 4, shuffle=False, num_workers=workers), []
    batches = iter(loader) if same_iterator else loader
    (tmp_path / "train-000001.tar").rename(tmp_path / "away")
    for _ in range(2):
        loader.set_epoch(0)
        with pytest.raises(DatasetError, match="does not exist"):
            seen += itertools.chain.from_iterable(map(real_ids, batches))
    (tmp_path / "away").rename(tmp_path / "train-000001.tar")
    assert seen and seen + epoch_ids(batches) == list(range(180))
    assert loader.epoch == 1


def test_after_an_error_a_new_loop_starts_the_broken_step_again(uneven):
    outage = Outage()
    loader = Loader(uneven, 25, global_batch_size=50, transform=outage)
    batches = iter(loader)
    seen = take(batches, 5)
    outage.begin()
    with pytest.raises(DatasetError):
        next(batches)
    assert take(loader, 1) == seen[100:]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_iterator_follows_a_rollback(uneven, rows, workers):
    loader = Loader(uneven, 50, num_workers=workers)
    batches = iter(loader)
    take(batches, 9)
    loader.load_state_dict(at_row(loader, 100))
    assert epoch_ids(batches) == rows[100:1003]


def test_an_epoch_of_one_batch_advances_beside_an_open_iterator_and_obeys_set_epoch(uneven):
    loader = Loader(uneven, 2000)
    training = loader.forever()
    next(training)
    assert (len(list(loader)), loader.epoch) == (1, 2)
    for _ in loader:
        loader.set_epoch(7)
    assert loader.epoch == 7


def test_a_loader_pickles_in_mid_epoch(uneven, rows):
    loader = Loader(uneven, 50, num_workers=1)
    epoch_ids(loader)
    batches = iter(loader)
    take(batches, 2)
    assert take(pickle.loads(pickle.dumps(loader)).forever(), 1) == rows[1103:1153]


STEPS = 4


@dataclass(eq=False)
class Walker:
    place: int
    end: int | None  # None for forever().
    is_new: bool = True
    is_open: bool = True
    target: int | None = None  # Of a jump that it has yet to follow.


class Model:
    """The rule of docs/loader.md. An epoch has STEPS batches."""

    def __init__(self):
        self.place, self.peek, self.walkers = 0, None, []

    @property
    def state(self):
        return self.peek.place if self.peek and self.peek.is_open else self.place

    def start(self, forever):
        if not forever and self.state % STEPS == 0:  # An open loop has had the epoch's last batch.
            self.move(self.state)
        self.walkers.append(Walker(self.place, None if forever else self.end_after(self.place)))

    def jump(self, place):
        self.move(place)
        for walker in self.walkers:
            walker.target = place

    def follow(self, walker):
        """An iterator learns of a jump when it is next asked. A loop under way ends at one past its epoch."""
        place, walker.target = walker.target, None
        if place is not None:
            walker.is_open = walker.is_new or not walker.end or place < walker.end
            walker.place, walker.end = place, walker.end and self.end_after(place)

    def next(self, walker):
        walker.place += 1
        if walker.is_new and walker.end:
            self.peek = walker
        else:
            self.move(walker.place)
        walker.is_new = False

    def move(self, place):
        self.place, self.peek = place, None

    def end_after(self, place):
        return (place // STEPS + 1) * STEPS


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A dataset, and the batches and states of an undisturbed run on it."""
    url = write_counting(tmp_path_factory.mktemp("tiny"), [3 * STEPS - 1])
    loader = Loader(url, 3)
    batches, states = [], [loader.state_dict()]
    for batch in itertools.islice(loader.forever(), 400):
        batches.append(real_ids(batch))
        states.append(loader.state_dict())
    return url, batches, states


CALLS = ["iter", "forever", "peek", "load", "skip", "fail", "close", *["next"] * 5]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(CALLS), st.integers(0, 9)), min_size=15, max_size=40))
def test_any_sequence_of_calls_follows_the_rule(tiny, calls):
    url, batches, states = tiny
    outage, model, iterators = Outage(), Model(), []
    loader = Loader(url, 3, transform=outage)
    for call, number in calls:
        if call in ("iter", "forever", "peek"):
            model.start(forever=call == "forever")
            iterators.append(loader.forever() if call == "forever" else iter(loader))
            number = -1
        elif call == "load":
            model.jump(number)
            loader.load_state_dict(states[number])
        elif call == "skip":
            model.jump(model.state + number)
            loader.skip(number)
        usable = [pair for pair in zip(model.walkers, iterators, strict=True) if pair[0].is_open]
        walker, iterator = usable[number % len(usable)] if usable else (None, None)
        if walker and call in ("next", "peek", "fail"):
            check_next_batch(model, walker, iterator, batches, outage if call == "fail" else None)
        if walker and call in ("close", "peek"):
            walker.is_open = False
            iterator.close()
        state = loader.state_dict()
        assert state["epoch"] * STEPS + (state["rows"] + 2) // 3 == model.state
        assert loader.epoch == model.state // STEPS


def check_next_batch(model, walker, iterator, batches, outage):
    model.follow(walker)
    if not walker.is_open or walker.place == walker.end:
        assert next(iterator, None) is None
        if walker is model.peek:
            model.move(walker.place)
        walker.is_open = False
    elif outage:
        model.move(walker.place)
        outage.begin()
        with pytest.raises(DatasetError):
            next(iterator)
    else:
        assert real_ids(next(iterator)) == batches[walker.place]
        model.next(walker)
