"""No call takes a loader back without being asked to. A place is counted here in batches from the run's start."""

import itertools
import pickle
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.loader.helpers import epoch_ids, real_ids, take
from tests.support.shards import write_counting
from train_io import DatasetError, Loader, pipeline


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


@pytest.mark.parametrize("loop", [iter, Loader.forever])
def test_a_peek_after_a_load_leaves_the_loop_at_the_loaded_place(loader, rows, loop):
    loader.load_state_dict(at_row(loader, 600))
    assert take(loader, 1) == take(loader, 1) == rows[600:650]
    assert take(loop(loader), 3) == rows[600:750]


def test_a_peek_does_not_take_the_state_from_the_training_iterator(loader, rows):
    training = iter(loader)
    take(training, 5)
    assert take(loader, 1) == rows[:50]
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


@pytest.mark.usefixtures("small_windows")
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


class Model:
    """The rule of docs/loader.md. An epoch has STEPS batches."""

    def __init__(self):
        self.state = self.without_peek = 0
        self.bookmark = self.owner = None
        self.walkers = []

    def start(self, place, forever):
        self.walkers.append(Walker(place, None if forever else (place // STEPS + 1) * STEPS))

    def iter(self):
        self.start(self.state // STEPS * STEPS if self.bookmark is None else self.bookmark, forever=False)

    def forever(self):
        self.start(self.without_peek, forever=True)

    def load(self, place):
        self.state = self.without_peek = self.bookmark = place
        self.owner = self.owner if self.owner and self.owner.is_open else None
        for walker in self.walkers:
            walker.place, walker.end = place, walker.end and (place // STEPS + 1) * STEPS

    def fail(self, walker):
        self.bookmark = walker.place
        if not (walker.is_new and walker.end):
            self.state, self.without_peek, self.owner = walker.place, walker.place, None

    def next(self, walker):
        is_peek, walker.is_new = walker.is_new and walker.end, False
        walker.place += 1
        is_last, owner = walker.place % STEPS == 0, self.owner
        if is_peek and owner and (owner.place != owner.end if owner.is_open else not (owner.end or is_last)):
            return
        self.state, self.owner = walker.place, walker
        if is_last or not is_peek:
            self.without_peek = walker.place
        if is_last or self.bookmark != walker.place - 1:
            self.bookmark = None


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A dataset, and the batches and states of an undisturbed run on it."""
    url = write_counting(tmp_path_factory.mktemp("tiny"), [3 * STEPS - 1])
    loader = Loader(url, 3)
    batches, states = [], [loader.state_dict()]
    for batch in itertools.islice(loader.forever(), 80):
        batches.append(real_ids(batch))
        states.append(loader.state_dict())
    return url, batches, states


CALLS = ["iter", "forever", "peek", "load", "fail", "close", *["next"] * 5]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(CALLS), st.integers(0, 9)), min_size=15, max_size=40))
def test_any_sequence_of_calls_follows_the_rule(tiny, calls):
    url, batches, states = tiny
    outage, model, iterators = Outage(), Model(), []
    loader = Loader(url, 3, transform=outage)
    for call, number in calls:
        if call in ("iter", "forever", "peek"):
            model.forever() if call == "forever" else model.iter()
            iterators.append(loader.forever() if call == "forever" else iter(loader))
            number = -1
        elif call == "load":
            model.load(number)
            loader.load_state_dict(states[number])
        usable = [pair for pair in zip(model.walkers, iterators, strict=True) if pair[0].is_open]
        walker, iterator = usable[number % len(usable)] if usable else (None, None)
        if walker and walker.place != walker.end and call == "fail":
            model.fail(walker)
            outage.begin()
            with pytest.raises(DatasetError):
                next(iterator)
        elif walker and walker.place != walker.end and call in ("next", "peek"):
            assert real_ids(next(iterator)) == batches[walker.place]
            model.next(walker)
        if walker and call in ("close", "peek"):
            walker.is_open = False
            iterator.close()
        state = loader.state_dict()
        assert state["epoch"] * STEPS + (state["rows"] + 2) // 3 == model.state
        assert loader.epoch == model.state // STEPS


@pytest.mark.parametrize("name", ["SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_several_tasks_without_a_process_group_are_warned_of(uneven, monkeypatch, recwarn, name):
    monkeypatch.setenv(name, "8")
    for read in (Loader, pipeline):
        with pytest.warns(UserWarning, match=f"{name} is 8, but there is no process group"):
            read(uneven, 4)
    Loader(uneven, 4, rank=0, world_size=1)
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("RANK", "0")
    Loader(uneven, 4)
    assert not recwarn
