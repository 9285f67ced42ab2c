"""DPOTrainer on tiny models. Under torchrun: with LoaderMixin, whole and then from checkpoints."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
import trl

from train_io import Loader
from train_io.trainers import LoaderMixin

RESUMED_STEPS = [1, 3]


class Trainer(LoaderMixin, trl.DPOTrainer): ...


def new_model(seed, vocabulary):
    """GPT-2's positions are absolute, so padding on the left would show."""
    torch.manual_seed(seed)
    config = transformers.GPT2Config(vocab_size=vocabulary, n_embd=8, n_layer=1, n_head=2, initializer_range=0.3)
    return transformers.GPT2LMHeadModel(config)


def new_trainer(kind, output, tokenizer, train, held_out=None, **settings):
    """The reference differs from the model, so that the first loss is not just log 2."""
    fixed = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "disable_tqdm": True}
    plain_steps = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
    arguments = trl.DPOConfig(str(output), logging_steps=1, **fixed, **plain_steps, **settings)
    return kind(new_model(0, len(tokenizer)), new_model(1, len(tokenizer)), arguments, None, train, held_out, tokenizer)


def weights_of(trainer):
    return torch.cat([weights.detach().flatten() for weights in trainer.model.parameters()])


if __name__ == "__main__":
    url, output = sys.argv[1:]
    tokenizer, runs = transformers.AutoTokenizer.from_pretrained(f"{url}/.wdsprep/tokenizer"), {}
    settings = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "save_steps": 1}
    dist.init_process_group("gloo")
    for batch_size, step in [(1, 0), (2, 0), *((2, step) for step in RESUMED_STEPS)]:
        loaders = Loader(url, batch_size, global_batch_size=4 * batch_size), Loader(url, batch_size, split="test")
        trainer = new_trainer(Trainer, f"{output}/{batch_size}-{step}", tokenizer, *loaders, **settings)
        trainer.train(f"{output}/{batch_size}-0/checkpoint-{step}" if step else None)
        dist.barrier()
        logged = [entry for entry in trainer.state.log_history if "rewards/chosen" in entry]
        evaluated = trainer.evaluate()
        runs[f"{batch_size} {step}"] = {"weights": weights_of(trainer).tolist(), "logged": logged, **evaluated}
    Path(output, f"{os.environ['RANK']}.json").write_text(json.dumps(runs))
    dist.destroy_process_group()
