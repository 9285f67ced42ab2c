"""LoaderMixin in one process. test_trainers.py runs it on two."""

import functools
import itertools

import numpy as np
import pytest

from tests.support.shards import write_counting, write_dataset
from tests.train_io.chats import write_chats
from tests.train_io.helpers import Job
from tests.train_io.jobs import mean_losses, mixin_trainers
from train_io import DatasetError, Interleaved, Loader
from train_io.dataset import Dataset
from train_io.format.manifest import Sequence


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


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_a_trainer_trains_and_resumes_on_interleaved_loaders(tmp_path, kind):
    urls = write_counting(tmp_path / "a", [12]), write_counting(tmp_path / "b", [8], first=12)

    def train(output, checkpoint=None, batch_sizes=(3, 2)):
        loaders = [Loader(*each, fields=["input_ids", "labels"]) for each in zip(urls, batch_sizes, strict=True)]
        trainer = mixin_trainers.new_trainer(kind, tmp_path / output, Interleaved(loaders))
        fed = mixin_trainers.watch(trainer.model)
        trainer.train(checkpoint and str(tmp_path / checkpoint))
        with pytest.raises(ValueError, match="evaluates one Loader at a time"):
            trainer.get_eval_dataloader(trainer.train_dataset)
        return fed

    fed = train("first")
    assert sorted(itertools.chain(*fed)) == sorted([*range(20)] * 2)
    assert train("second", "first/checkpoint-2") == fed[4:]
    with pytest.raises(ValueError, match=r"had the global batches \[3, 2\]"):
        train("third", "first/checkpoint-2", batch_sizes=(2, 3))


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
    url = write_dataset(tmp_path, columns, sequence=Sequence("pad", 2))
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
