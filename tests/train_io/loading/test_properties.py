"""The five guarantees, over random shards and layouts, for one dataset, a list and a Mix."""

import itertools
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.shards import FIRST_ID, write_counting
from tests.train_io.helpers import Job, check_passes, check_resuming_at_every_step
from tests.train_io.strategies import examples, global_batches, layouts, orders
from train_io import Mix
from train_io.loading import schedule
from train_io.order import wide_mix_order


@dataclass
class Data:
    shards: list[list[int]]
    group: int
    quotas: list[int] | None  # For a Mix.
    window_rows: int

    @property
    def epoch_quotas(self):
        return self.quotas or [sum(shards) for shards in self.shards]

    @property
    def size(self):
        return sum(self.epoch_quotas)

    @contextmanager
    def written(self):
        with tempfile.TemporaryDirectory() as folder, patch.object(schedule, "WINDOW_BYTES", self.window_rows << 10):
            urls = [
                write_counting(f"{folder}/{number}", shards, first=number * FIRST_ID, group=self.group)
                for number, shards in enumerate(self.shards)
            ]
            if self.quotas:
                yield Mix(dict(zip(urls, self.quotas, strict=True)), self.size)
            else:
                yield urls if len(urls) > 1 else urls[0]


@st.composite
def datasets(draw, largest=40):
    group, count = draw(st.sampled_from([1, 1, 3])), draw(st.sampled_from([1, 2, 3]))
    whole = st.lists(st.integers(0, largest // group).map(lambda groups: groups * group), max_size=4)
    shards = [[*draw(whole), draw(st.integers(1, largest))] for _ in range(count)]
    quotas = [draw(st.integers(1, 2 * largest)) for _ in range(count)] if count > 1 and draw(st.booleans()) else None
    return Data(shards, group, quotas, draw(st.sampled_from([1, 7, 30, 1000])))


def step_sizes(rows, global_batch):
    sizes = [min(global_batch, rows - start) for start in range(0, rows, global_batch)]
    if len(sizes) > 1 and sizes[-1] < global_batch / 2:
        both = sizes.pop() + sizes.pop()
        sizes += [both - both // 2, both // 2]
    return sizes


def with_last_two_steps_joined(steps, epochs):
    length = len(steps) // epochs
    by_epoch = [steps[start : start + length] for start in range(0, len(steps), length)]
    return [step for epoch in by_epoch for step in [*epoch[:-2], list(itertools.chain(*epoch[-2:]))]]


def check_exact(data, steps, epochs=1):
    if any(len(step) > 128 for step in steps):  # Passes are in no order within a wide step, which evening may cut.
        steps = with_last_two_steps_joined(steps, epochs)
    counts = check_passes(steps, [sum(shards) for shards in data.shards])
    assert [each.sum() for each in counts] == [quota * epochs for quota in data.epoch_quotas]


@examples(120)
@given(datasets(), global_batches | st.sampled_from([264, 300]), orders, st.data())
def test_every_layout_gives_each_row_once_in_the_same_global_batches(data, global_batch, order, draw):
    with data.written() as url:
        expected = Job(url, global_batch, **order).until(2)
        job = Job(url, *draw.draw(layouts(global_batch)), **order)
        assert job.until(2) == expected
    check_exact(data, expected, epochs=2)
    assert [len(step) for step in expected] == step_sizes(data.size, global_batch) * 2
    assert {len(loader) for loader in job.loaders} == {len(expected) // 2 * job.micro_batches}
    if not order["shuffle"] and not data.quotas:
        stored = [number * FIRST_ID + row for number, size in enumerate(data.epoch_quotas) for row in range(size)]
        assert [row for step in expected for row in step] == stored * 2


@pytest.mark.slow
@examples(12)
@given(datasets(), st.sampled_from([2, 6]), orders, st.integers(1, 3), st.integers(0, 9))
def test_workers_change_no_batch_before_or_after_a_resume(data, global_batch, order, workers, stop):
    with data.written() as url:
        expected = Job(url, global_batch, **order).until(1)
        job = Job(url, global_batch // 2, 2, num_workers=workers, **order)
        head = job.take(min(stop, len(expected)))
        assert head + Job(url, global_batch, state=job.state(), num_workers=4 - workers, **order).until(1) == expected


@examples(30)
@given(datasets(largest=12), st.sampled_from([6, 12]), orders, st.booleans(), st.data())
def test_a_state_from_any_step_resumes_on_any_layout(data, global_batch, order, drop_last, draw):
    before, after = draw.draw(layouts(global_batch)), draw.draw(layouts(global_batch))
    order["drop_last"] = drop_last and data.size >= global_batch
    with data.written() as url:
        check_resuming_at_every_step(
            lambda: Job(url, *before, **order), lambda state: Job(url, *after, state=state, **order)
        )


@examples(15)
@given(datasets(largest=1500), st.sampled_from([264, 300]), orders, st.sampled_from([1, 3, 4096]), st.data())
def test_wide_steps_are_exact_and_resume_on_any_layout(data, global_batch, order, round_steps, draw):
    data.window_rows *= 20
    order |= {"shuffle": True, "shuffle_buffer": draw.draw(st.none() | st.integers(1, 2000))}
    with data.written() as url, patch.object(wide_mix_order, "ROUND_STEPS", round_steps):
        expected = Job(url, global_batch, **order).until(2)
        job = Job(url, *draw.draw(layouts(global_batch)), **order)
        head = job.take(min(draw.draw(st.integers(0, 5)), len(expected)))
        assert head + Job(url, *draw.draw(layouts(global_batch)), state=job.state(), **order).until(2) == expected
    check_exact(data, expected, epochs=2)


@examples(80)
@given(datasets(), orders, st.lists(st.tuples(global_batches, st.integers(1, 6)), min_size=2, max_size=4), st.data())
def test_changing_the_global_batch_and_buffer_again_and_again_loses_and_repeats_nothing(data, order, legs, draw):
    steps, state = [], None
    with data.written() as url:
        for global_batch, count in legs:
            order["shuffle_buffer"] = draw.draw(st.none() | st.integers(1, 90))
            job = Job(url, *draw.draw(layouts(global_batch)), state=state, **order)
            for _ in range(count):
                steps += job.take(1) if job.loaders[0].epoch == 0 else []
            state = job.state()
        steps += Job(url, 4, 2, state=state, **order).until(2)
    check_exact(data, steps, epochs=2)
