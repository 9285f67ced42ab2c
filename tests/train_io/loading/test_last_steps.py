"""The short steps at an epoch's end, and filler."""

import numpy as np
import pytest

from tests.support.shards import write_counting, write_dataset
from tests.train_io.helpers import Job, real_ids
from train_io import Loader
from train_io.format.manifest import Sequence


def test_a_small_remainder_is_evened_out_with_the_step_before(tmp_path):
    last = [list(loader) for loader in Job(write_counting(tmp_path, [15]), 2, 3, 2, shuffle=False).loaders]
    assert [[real_ids(batch) for batch in rank] for rank in last] == [
        [[0, 1], [2], [8, 9], [10]],
        [[3], [4, 5], [11], [12]],
        [[6], [7], [13], [14]],
    ]


@pytest.mark.parametrize(("batch_size", "ranks", "micro_batches"), [(2, 3, 1), (2, 2, 2), (3, 3, 1), (4, 2, 1)])
def test_no_batch_of_two_or_more_is_empty_whatever_the_remainder(tmp_path, batch_size, ranks, micro_batches):
    global_batch = batch_size * ranks * micro_batches
    for rows in range(global_batch, 2 * global_batch + 2):
        job = Job(write_counting(tmp_path / str(rows), [rows]), batch_size, ranks, micro_batches, fields=["input_ids"])
        found = [row for loader in job.loaders for batch in loader for row in batch["input_ids"][:, 0].tolist()]
        assert sorted(found) == list(range(rows))


def test_a_batch_of_one_gets_filler_that_valid_marks(tmp_path):
    last = [list(loader)[-1] for loader in Job(write_counting(tmp_path, [5]), 1, 3, shuffle=False).loaders]
    assert [real_ids(batch) for batch in last] == [[3], [4], []]
    assert last[2]["input_ids"][:, 0].tolist() == [4] and (last[2]["labels"] == -100).all()


@pytest.fixture
def scored(tmp_path):
    """Five rows with a fraction as their label, which no loss ignores."""
    columns = {"input_ids": np.ones((5, 2), np.uint16), "labels": np.linspace(0, 1, 5, dtype=np.float32)}
    return write_dataset(tmp_path, columns, sequence=Sequence("pad", 2))


@pytest.mark.parametrize("fields", [["input_ids"], ["input_ids", "labels"]])
def test_filler_that_no_field_would_mark_is_refused_on_every_rank_at_the_start(scored, fields):
    for rank in range(3):
        with pytest.raises(ValueError, match=r"has 5 rows to come.* Add 'valid' to fields.* drop_last=True"):
            Loader(scored, 1, fields=fields, rank=rank, world_size=3)
    assert len(list(Loader(scored, 1, fields=[*fields, "valid"], rank=2, world_size=3))) == 2
    assert len(list(Loader(scored, 1, fields=fields, rank=2, world_size=3, drop_last=True))) == 1


def test_so_is_a_state_that_leaves_too_few_rows_for_the_new_ranks(scored):
    first = Loader(scored, 1)
    first.skip(4)
    with pytest.raises(ValueError, match="has 1 rows to come"):
        Loader(scored, 2, fields=["input_ids"], rank=0, world_size=2).load_state_dict(first.state_dict())
