import itertools
import json

import numpy as np
import pytest
import torch

from tests.support.shards import write_counting, write_dataset
from tests.train_io.helpers import Job, real_ids, torchrun
from tests.train_io.jobs import mean_losses, mixin_trainers
from train_io import Loader
from train_io.format.manifest import Sequence

TRAINERS = {"accelerate": 1, "hf_trainer": 2, "lightning": 1}  # And their micro-batches a step.
RESUMED_STEPS = [2, 4, 6]  # Within the first epoch, on its last step, and within the second.
# In batches of 3 on two ranks, the last two steps are short.
HELD_OUT = [np.arange(row, row + 2 + row % 5, dtype=np.uint16) for row in range(1, 14)]


@pytest.fixture(scope="module")
def fed(tmp_path_factory):
    """The dataset, and for each rank and run the batches that the model saw. One job, as the imports are slow."""
    output = tmp_path_factory.mktemp("trainers")
    url = write_counting(output / "data", [20, 5])  # Steps of 8, 8, 5 and 4 rows.
    ragged = Sequence("ragged", 8, pad_id=0)
    write_dataset(output / "held-out", {"input_ids": HELD_OUT}, sequence=ragged)
    # In batches of one row, each step has filler.
    inputs = {"input_ids": HELD_OUT[:11]}
    write_dataset(output / "uncounted", inputs, sequence=ragged)
    write_dataset(output / "classifier", inputs | {"labels": np.arange(11) % 3}, sequence=ragged)
    write_dataset(output / "regression", inputs | {"labels": np.linspace(0, 1, 11, dtype=np.float32)}, sequence=ragged)
    write_dataset(output / "T5", inputs | {"labels": HELD_OUT[2:]}, kept_sequences={"labels": ragged}, sequence=ragged)
    torchrun(2, "-m", "tests.train_io.jobs.trainers", url, output, *RESUMED_STEPS)
    return url, [json.loads((output / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.slow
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
@pytest.mark.slow
def test_a_run_resumed_from_the_trainers_own_checkpoint_gets_the_same_batches(fed, trainer, step):
    for runs in fed[1]:
        assert runs[f"{trainer} {step}"] == runs[f"{trainer} 0"][step * TRAINERS[trainer] :]


@pytest.mark.parametrize("kind", mixin_trainers.KINDS)
@pytest.mark.slow
def test_a_trainer_with_the_mixin_trains_on_the_loaders_batches_and_resumes_to_the_same_weights(fed, kind):
    url, ranks = fed
    for loader, runs in zip(Job(url, 2, 2, 2).loaders, ranks, strict=True):
        whole = runs[f"{kind} 0"]
        assert whole["fed"] == [batch["input_ids"][:, 0].tolist() for batch in [*loader, *loader]]
        for step in RESUMED_STEPS:
            assert runs[f"{kind} {step}"]["fed"] == whole["fed"][2 * step :]
            assert runs[f"{kind} {step}"]["weights"] == pytest.approx(whole["weights"], abs=1e-6)
            assert runs[f"{kind} {step}"]["eval_loss"] == pytest.approx(whole["eval_loss"])


@pytest.mark.parametrize("kind", mixin_trainers.KINDS)
@pytest.mark.slow
def test_evaluation_counts_each_row_once_and_no_filler(fed, kind):
    url, ranks = fed
    model = type(mixin_trainers.new_model(kind)).from_pretrained(url.parent / kind / "0" / "checkpoint-8").eval()
    rows = [torch.tensor(row.tolist())[None] for row in HELD_OUT]
    labels = [row.shape[1] - (0 if kind == "Seq2SeqTrainer" else 1) for row in rows]
    with torch.no_grad():
        loss = np.average([model(input_ids=row, labels=row).loss for row in rows], weights=labels)
    expected = [row.tolist() for row in HELD_OUT]
    for runs in ranks:
        whole = runs[f"{kind} 0"]
        assert whole["eval_loss"] == pytest.approx(loss, rel=1e-5)
        assert [sorted(labels) for labels in whole["evaluated"]] == [expected] * 2
        assert whole["predicted"] == expected


@pytest.mark.parametrize("kind", mean_losses.KINDS)
@pytest.mark.slow
def test_mean_losses_train_and_evaluate_as_in_one_process_with_whole_steps_and_no_filler(fed, kind):
    url, model = fed[0].parent / kind, mean_losses.new_model(kind)
    fields = ["input_ids", "attention_mask", "labels"]
    optimizer, losses = torch.optim.SGD(model.parameters(), mean_losses.LEARNING_RATE), []
    for batch in Loader(url, 8, fields=fields):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    (all_rows,) = Loader(url, 11, fields=fields)
    for runs in fed[1]:
        run = runs[kind]
        assert run["losses"] == pytest.approx(losses, rel=1e-3)
        assert run["weights"] == pytest.approx(mean_losses.weights_of(model), abs=1e-5)
        assert run["test_loss"] == pytest.approx(model(**all_rows).loss.item(), rel=1e-4)
        assert run["predictions"] == 11


@pytest.mark.slow
def test_the_accelerate_examples_learning_rate_falls_over_the_whole_run_and_resumes(fed):
    expected = [1e-3 * (8 - step) / 8 for step in range(8)]
    for runs, step in itertools.product(fed[1], [0, *RESUMED_STEPS]):
        assert runs[f"accelerate {step} rates"] == pytest.approx(expected[step:])


@pytest.mark.parametrize("wrapper", ["DataLoader", "StatefulDataLoader"])
@pytest.mark.slow
def test_a_data_loader_without_a_batch_size_passes_the_batches_on_and_resumes(fed, wrapper):
    url, ranks = fed
    for loader, runs in zip(Job(url, 4, 2).loaders, ranks, strict=True):
        batches = [real_ids(batch) for batch in [*loader, *loader]]
        assert runs[wrapper] == [batches[done:] for done in range(len(batches))]


@pytest.mark.slow
def test_accelerates_prepare_is_refused_on_every_rank_in_both_its_modes(fed):
    for runs in fed[1]:
        assert len(runs["prepared"]) == 2
        assert all("Leave the loader out of `prepare`" in message for message in runs["prepared"])


def test_a_data_loader_that_would_batch_or_copy_again_names_the_fix(uneven):
    from torchdata.stateful_dataloader import StatefulDataLoader

    for wrapper in (torch.utils.data.DataLoader, StatefulDataLoader):
        with pytest.raises(ValueError, match="give the DataLoader batch_size=None"):
            next(iter(wrapper(Loader(uneven, 4))))
    batches = iter(torch.utils.data.DataLoader(Loader(uneven, 4), batch_size=None, num_workers=1))
    with pytest.raises(ValueError, match="Give num_workers to the Loader"):
        next(batches)
    batches._shutdown_workers()


def test_a_users_own_dataset_may_still_take_batches_apart_for_a_data_loader(uneven):
    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (row for batch in Loader(uneven, 4, shuffle=False) for row in real_ids(batch))

    assert next(iter(torch.utils.data.DataLoader(Rows(), batch_size=6))).tolist() == list(range(6))
