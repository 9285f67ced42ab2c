import json

import pytest

from tests.loader.helpers import torchrun
from tests.support.shards import write_counting
from train_io import Loader

TRAINERS = {"accelerate": 1, "hf_trainer": 2, "lightning": 1}  # And their micro-batches a step.
RESUMED_STEPS = [2, 4, 6]  # Within the first epoch, on its last step, and within the second.


@pytest.fixture(scope="module")
def fed(tmp_path_factory):
    """The dataset, and for each rank and run the batches that the model saw. One job, as the imports are slow."""
    output = tmp_path_factory.mktemp("trainers")
    url = write_counting(output / "data", [20, 5])  # Three steps of 8, and one of a single row.
    torchrun(2, "-m", "tests.loader.jobs.trainers", url, output, *RESUMED_STEPS)
    return url, [json.loads((output / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("trainer", TRAINERS)
def test_two_processes_see_each_row_once_an_epoch(fed, trainer):
    url, ranks = fed
    micro_batches, real = TRAINERS[trainer], []
    for rank, runs in enumerate(ranks):
        loader = Loader(url, 4 // micro_batches, global_batch_size=8, rank=rank, world_size=2)
        batches = [*loader, *loader]
        assert runs[f"{trainer} 0"] == [batch["input_ids"][:, 0].tolist() for batch in batches]
        real += [
            row for rows, batch in zip(runs[f"{trainer} 0"], batches, strict=True) if batch["valid"][0] for row in rows
        ]
    assert sorted(real) == sorted([*range(25)] * 2)


@pytest.mark.parametrize("step", RESUMED_STEPS)
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_run_resumed_from_the_trainers_own_checkpoint_gets_the_same_batches(fed, trainer, step):
    for runs in fed[1]:
        assert runs[f"{trainer} {step}"] == runs[f"{trainer} 0"][step * TRAINERS[trainer] :]
