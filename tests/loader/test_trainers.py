import functools
import itertools
import json

import numpy as np
import pytest
import torch

from tests.loader.chats import write_chats
from tests.loader.helpers import Job, real_ids, torchrun
from tests.loader.jobs import mean_losses, mixin_trainers
from tests.support.shards import write_counting, write_dataset
from train_io import DatasetError, Loader
from train_io.dataset import Dataset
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
    inputs, version_2 = {"input_ids": HELD_OUT[:11]}, {"sequence": ragged, "format_version": 2}
    write_dataset(output / "uncounted", inputs, **version_2)
    write_dataset(output / "classifier", inputs | {"labels": np.arange(11) % 3}, **version_2)
    write_dataset(output / "regression", inputs | {"labels": np.linspace(0, 1, 11, dtype=np.float32)}, **version_2)
    write_dataset(output / "T5", inputs | {"labels": HELD_OUT[2:]}, kept_sequences={"labels": ragged}, **version_2)
    torchrun(2, "-m", "tests.loader.jobs.trainers", url, output, *RESUMED_STEPS)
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


@pytest.fixture
def small(tmp_path):
    return write_counting(tmp_path / "data", [9])


def test_the_stock_trainer_names_the_mixin_for_a_loader_and_takes_a_dataset(small, tmp_path):
    from transformers import Trainer

    model, arguments = mixin_trainers.new_model("Trainer"), mixin_trainers.arguments_for("Trainer", tmp_path)
    with pytest.raises(ValueError, match="LoaderMixin"):
        Trainer(model, arguments, train_dataset=Loader(small, 2)).train()
    fed = mixin_trainers.watch(model)
    Trainer(model, arguments, train_dataset=Dataset(small, fields=["input_ids", "labels", "__index__"])).train()
    assert sorted(row for batch in fed for row in batch) == sorted([*range(9)] * 2)


@pytest.mark.parametrize(
    ("kind", "loader", "settings", "message"),
    [
        ("Trainer", {"rank": 0, "world_size": 2}, {}, "rank 0 of 2, and the trainer has this process as .* 0 of 1"),
        ("Trainer", {"global_batch_size": 6}, {}, "Give the Loader global_batch_size=4"),
        ("SFTTrainer", {}, {"packing": True}, "the mode pack or fit"),
    ],
)
def test_settings_that_contradict_the_loader_are_refused(small, tmp_path, kind, loader, settings, message):
    with pytest.raises(ValueError, match=message):
        mixin_trainers.new_trainer(kind, tmp_path, Loader(small, 2, **loader), **settings).train()


def test_a_resume_that_would_lose_or_repeat_rows_is_refused(small, tmp_path):
    def train(dataset, checkpoint=None):
        mixin_trainers.new_trainer("Trainer", tmp_path, dataset).train(checkpoint and str(tmp_path / checkpoint))

    fields = ["input_ids", "labels"]
    train(Loader(small, 2, fields=fields))
    with pytest.raises(ValueError, match="saved with 4 rows a step, and this run has 6"):
        train(Loader(small, 3, fields=fields), "checkpoint-2")
    train(Dataset(small, fields=fields))
    with pytest.raises(ValueError, match="has no Loader's place"):
        train(Loader(small, 2, fields=fields), "checkpoint-2")


def test_a_trainer_resumes_on_new_data_when_told_and_again_later_without_the_keyword(tmp_path):
    def train(data, output, checkpoint=None, **settings):
        loader = Loader(data, 2, global_batch_size=4, fields=["input_ids", "labels"], drop_last=True)
        trainer = mixin_trainers.new_trainer("Trainer", tmp_path / output, loader)
        fed = mixin_trainers.watch(trainer.model)
        trainer.train(checkpoint and str(tmp_path / checkpoint), **settings)
        return [row for batch in fed for row in batch]

    old, new = write_counting(tmp_path / "old", [12]), write_counting(tmp_path / "new", [8], first=12)
    before = train(old, "first")[12:16]  # The first step of epoch 1. On 20 rows, the trainer takes it for epoch 0.
    with pytest.raises(DatasetError, match="allow_new_data=True"):
        train([old, new], "second", "first/checkpoint-4")
    after = train([old, new], "second", "first/checkpoint-4", allow_new_data=True)
    assert (sorted(before + after[:16]), len(set(after[16:]))) == (list(range(20)), 8)
    assert train([old, new], "third", "second/checkpoint-6") == after[8:]


def test_evaluating_the_training_loader_batch_by_batch_leaves_its_place_alone(small, tmp_path):
    loader, rows = Loader(small, 2, fields=["input_ids", "labels", "valid"]), []

    def count_rows(prediction, compute_result):
        rows.extend(prediction.label_ids[:, 0].tolist())
        return {"rows": len(rows)} if compute_result else None

    trainer = mixin_trainers.new_trainer("Trainer", tmp_path, loader, None, count_rows, batch_eval_metrics=True)
    next(iter(loader))
    before = loader.state_dict()
    assert trainer.evaluate({"own": loader})["eval_own_rows"] == 9
    assert (sorted(rows), loader.state_dict()) == (list(range(9)), before)


@pytest.mark.parametrize("kind", ["pack", "fit", "pad", "ragged"])
def test_sft_trainer_has_the_models_own_loss_on_the_default_fields(tmp_path, kind):
    url = write_chats(tmp_path, 8, kind) if kind != "pack" else write_counting(tmp_path / "data", [4])
    trainer = mixin_trainers.new_trainer("SFTTrainer", tmp_path, Loader(url, 8), max_steps=1)
    expected = trainer.model(**next(iter(Loader(url, 8)))).loss.item()
    trainer.args.gradient_accumulation_steps = 1
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)


def test_flash_attention_on_several_packed_rows_is_refused(tmp_path):
    trainer = mixin_trainers.new_trainer("Trainer", tmp_path, Loader(write_chats(tmp_path, 8), 2))
    trainer.model.config._attn_implementation_internal = "flash_attention_2"
    with pytest.raises(ValueError, match=r"only in a batch of one row\. Give the Loader flatten=True"):
        trainer.train()


def test_a_trainer_goes_on_after_a_skip_and_repeats_no_row(tmp_path):
    from transformers import TrainerCallback

    class SkipOnce(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                loader.skip(1)

    url = write_counting(tmp_path / "data", [12])
    loader = Loader(url, 2, global_batch_size=4)
    trainer = mixin_trainers.new_trainer("Trainer", tmp_path, loader)
    trainer.add_callback(SkipOnce())
    fed = mixin_trainers.watch(trainer.model)
    trainer.train()
    first, _, *later = Job(url, 4).take(7)
    assert list(itertools.chain(*fed)) == list(itertools.chain(first, *later))


def test_a_new_trainer_goes_on_from_where_the_loader_stands(uneven, tmp_path):
    loader, rows = Loader(uneven, 2, global_batch_size=4, fields=["input_ids", "labels"]), []
    loader.set_epoch(1)
    expected = Job(uneven, 4, state=loader.state_dict()).take(2)
    for _ in range(2):
        trainer = mixin_trainers.new_trainer("Trainer", tmp_path, loader, max_steps=1)
        trainer.model.resize_token_embeddings(1003)
        fed = mixin_trainers.watch(trainer.model)
        trainer.train()
        rows.append(list(itertools.chain(*fed)))
    assert rows == expected


@pytest.mark.parametrize("way", ["compute_loss_func", "subclass"])
def test_filler_has_no_part_in_a_users_own_loss(tmp_path, way):
    import transformers

    from train_io.trainers import LoaderMixin

    def squared_error(outputs, labels, num_items_in_batch):
        return ((outputs.logits[:, 0] - labels) ** 2).sum() / num_items_in_batch

    class Plain(LoaderMixin, transformers.Trainer): ...

    class Subclass(Plain):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return squared_error(model(**inputs), inputs["labels"], num_items_in_batch)

    columns = {"input_ids": np.array([[3, 4]], np.uint16), "labels": np.array([2.5], np.float32)}
    url = write_dataset(tmp_path, columns, sequence=Sequence("pad", 2), format_version=2)
    model, loader = mean_losses.new_model("regression"), Loader(url, 1, global_batch_size=2)
    calls, expected = [], model(**next(iter(loader))).loss.item()
    model.register_forward_hook(lambda _, __, outputs: outputs.logits.register_hook(calls.append) and None)
    arguments = mixin_trainers.arguments_for("Trainer", tmp_path, max_steps=1)
    make = Subclass if way == "subclass" else functools.partial(Plain, compute_loss_func=squared_error)
    assert make(model, arguments, train_dataset=loader).train().training_loss == pytest.approx(expected)
    assert [bool(gradient.any()) for gradient in calls] == [True, False]


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("bloom", {}, "takes no position_ids"),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2}, "has layers of the type conv"),
    ],
)
def test_a_model_that_would_ignore_the_restarts_is_refused_unless_that_is_meant(tmp_path, family, settings, reason):
    from transformers import AutoConfig, AutoModelForCausalLM

    def train(**keywords):
        trainer = mixin_trainers.new_trainer("Trainer", tmp_path, Loader(url, 1, **keywords), model=model, max_steps=1)
        return trainer.train().training_loss

    sizes = {"vocab_size": 14, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, **settings))
    url = write_chats(tmp_path, 6)
    for flatten in (False, True):
        with pytest.raises(ValueError, match=f"{reason}, so .* mode ragged.* attend_across=True"):
            train(flatten=flatten)
        assert train(flatten=flatten, attend_across=True) > 0


def test_so_is_an_encoder_which_would_also_attend_to_the_padding_of_fit(tmp_path):
    loader, model = Loader(write_chats(tmp_path, 6), 2), mean_losses.new_model("classifier")
    with pytest.raises(ValueError, match=r"is no causal language model.* attend_across=True"):
        mixin_trainers.new_trainer("Trainer", tmp_path, loader, model=model).train()


def test_flattened_batches_are_refused_where_one_process_has_several_gpus(small, tmp_path):
    trainer = mixin_trainers.new_trainer("Trainer", tmp_path, Loader(small, 2, flatten=True))
    trainer.args._n_gpu = 2
    with pytest.raises(ValueError, match=r"DataParallel would cut up .* torchrun"):
        trainer.training_step(trainer.model, next(iter(trainer.train_dataset)))


def test_a_checkpoint_between_the_two_short_steps_needs_the_same_global_batch(small, tmp_path):
    mixin_trainers.new_trainer("Trainer", tmp_path, Loader(small, 2, global_batch_size=4)).train()
    with pytest.raises(ValueError, match=r"between an epoch's two short steps.* global_batch_size=4"):
        mixin_trainers.new_trainer("Trainer", tmp_path, Loader(small, 2)).train(str(tmp_path / "checkpoint-2"))
