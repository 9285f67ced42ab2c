import itertools
import json
import random
import warnings

import numpy as np
import pytest
import torch.distributed.checkpoint

import wdsprep
from tests.support.shards import FIRST_ID, write_counting, write_dataset
from tests.train_io.helpers import Job, check_resuming_at_every_step, epoch_ids, real_ids, take
from train_io import DatasetError, Interleaved, Loader
from train_io.format.manifest import Sequence

SIZES, GLOBAL_BATCHES = [61, 20, 7], [12, 6, 6]
EVERY_ROW = [number * FIRST_ID + row for number, size in enumerate(SIZES) for row in range(size)]


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return [write_counting(tmp_path_factory.mktemp("d"), [size], first=n * FIRST_ID) for n, size in enumerate(SIZES)]


def interleaved(urls, rank=0, ranks=1, micro_batches=1, global_batches=GLOBAL_BATCHES, seed=0, **settings):
    loaders = [
        Loader(url, rows // ranks // micro_batches, global_batch_size=rows, rank=rank, world_size=ranks, **settings)
        for url, rows in zip(urls, global_batches, strict=True)
    ]
    return Interleaved(loaders, seed=seed)


class InterleavedJob(Job):
    def __init__(self, urls, ranks, micro_batches=1, state=None, **settings):
        self.micro_batches, self.ids = micro_batches, real_ids
        self.loaders = [interleaved(urls, rank, ranks, micro_batches, **settings) for rank in range(ranks)]
        for loader in self.loaders if state else ():
            loader.load_state_dict(json.loads(json.dumps(state)))


@pytest.mark.parametrize(("ranks", "micro_batches"), [(1, 1), (3, 2), (6, 1)])
def test_an_epoch_has_every_step_of_each_loader_whole_and_the_same_on_any_ranks(urls, ranks, micro_batches):
    job = InterleavedJob(urls, ranks, micro_batches)
    steps = job.until(2)
    assert steps == InterleavedJob(urls, 2).take(len(steps))
    assert len(steps) * micro_batches == 2 * len(job.loaders[0])
    for number, (url, rows) in enumerate(zip(urls, GLOBAL_BATCHES, strict=True)):
        assert [step for step in steps if step[0] // FIRST_ID == number] == Job(url, rows).until(2)


def test_the_turns_follow_the_seed_and_the_epoch(urls):
    def turns(seed):
        steps = interleaved(urls, seed=seed)
        return [tuple(real_ids(batch)[0] // FIRST_ID for batch in steps) for _ in range(2)]

    assert turns(1) == turns(1)
    assert len({*turns(1), *turns(2)}) == 4


def test_a_resume_at_every_step_goes_on_with_the_same_steps_on_other_ranks(urls):
    check_resuming_at_every_step(lambda: InterleavedJob(urls, 2), lambda state: InterleavedJob(urls, 3, state=state))


@pytest.mark.parametrize("seed", range(5))
def test_resumes_with_other_batch_sizes_lose_and_repeat_no_row(urls, seed):
    rng, seen, state = random.Random(seed), [], None
    for _ in range(3):
        job = InterleavedJob(urls, 1, state=state, global_batches=rng.choices(range(2, 9), k=3))
        seen, state = seen + job.take(rng.randint(1, 3)), job.state()
    seen += InterleavedJob(urls, 2, state=state).steps()
    assert sorted(itertools.chain(*seen)) == EVERY_ROW


def test_a_peek_a_break_a_skip_and_workers_are_as_for_a_loader(urls):
    expected, steps = InterleavedJob(urls, 1).take(30), interleaved(urls, num_workers=1)
    assert real_ids(next(iter(steps))) == expected[0]
    assert take(steps, 3) + epoch_ids(steps) == list(itertools.chain(*expected[: len(steps)]))
    steps.skip(len(steps) + 2)
    assert (steps.epoch, real_ids(next(steps.forever()))) == (2, expected[2 * len(steps) + 2])
    steps.set_epoch(0)
    assert take(steps, 1) == expected[0]


def test_a_distributed_checkpoint_holds_its_state(urls, tmp_path):
    saved, loaded = interleaved(urls), interleaved(urls)
    saved.skip(5)
    with warnings.catch_warnings(action="ignore"):  # That there is no process group.
        torch.distributed.checkpoint.save({"data": saved}, checkpoint_id=tmp_path)
        torch.distributed.checkpoint.load({"data": loaded}, checkpoint_id=tmp_path)
    assert epoch_ids(loaded) == epoch_ids(saved)


def test_a_state_or_loaders_that_do_not_fit_are_refused(urls):
    state = interleaved(urls).state_dict()
    for other, saved, message in (
        (interleaved(urls, seed=1), state, "seed=0"),
        (interleaved(urls[:2], global_batches=[12, 6]), state, "3 loaders"),
        (interleaved(urls[::-1]), state, "saved on other data"),
        (interleaved(urls), state | {"interleaved": 2}, "Upgrade wdsprep"),
        (interleaved(urls), state["loaders"][0], "not an Interleaved's state"),
        (Loader(urls[0], 4), state, "not a Loader's state"),
    ):
        with pytest.raises(DatasetError, match=message):
            other.load_state_dict(saved)
    for loaders, message in (
        ([], "at least one Loader"),
        (Loader(urls[0], 4), "at least one Loader"),
        ([Loader(urls[0], 4), Loader(urls[1], 4, rank=0, world_size=2)], "rank and world_size"),
        ([Loader(urls[0], 4), Loader(urls[1], 4, global_batch_size=8)], "global_batch_size"),
    ):
        with pytest.raises(ValueError, match=message):
            Interleaved(loaders)


def test_four_buckets_by_length_pad_under_a_quarter_with_equal_steps_on_all_ranks(tmp_path):
    lengths = np.random.default_rng(0).lognormal(4.2, 0.53, 6000).astype(int).clip(15, 512)  # 76 on average.
    rows = [np.full(length, number, np.uint16) for number, length in enumerate(lengths)]
    base = write_dataset(tmp_path / "base", {"input_ids": rows}, sequence=Sequence("ragged", 512))
    for number, (least, most) in enumerate([(1, 60), (61, 90), (91, 140), (141, 512)]):
        where = {"__tokens__": {"min": least, "max": most}}
        wdsprep.write({"base": base, "filter": {"where": where}}, tmp_path / str(number), workers=1)

    def padding(batches):
        masks = [batch["attention_mask"] for batch in batches]
        return 1 - sum(mask.sum() for mask in masks) / sum(mask.numel() for mask in masks)

    # Longer rows come in smaller batches, so that steps have about as many tokens.
    by_rank = [
        list(Interleaved([Loader(tmp_path / str(n), 64 >> n, rank=rank, world_size=4) for n in range(4)]))
        for rank in range(4)
    ]
    assert len(set(map(len, by_rank))) == 1
    assert sorted(epoch_ids(itertools.chain(*by_rank))) == list(range(6000))
    assert padding(itertools.chain(*by_rank)) < 0.25 < 0.6 < padding(Loader(base, 32))
