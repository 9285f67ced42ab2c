"""Under torchrun: each trainer, whole and then from checkpoints. Each rank records what its model was fed."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.train_io.helpers import load_example
from tests.train_io.jobs import data_loaders, mean_losses, mixin_trainers

if __name__ == "__main__":
    url, output, *resumed_steps = sys.argv[1:]
    fed, rates, runs = [], [], {}

    def record(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            fed.append(inputs[0][:, 0].tolist())

    def keep_finite(module, inputs, result):
        assert all(parameter.isfinite().all() for parameter in module.parameters(recurse=False))

    register_optimizer_step_pre_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"]))
    recording = torch.nn.modules.module.register_module_forward_pre_hook(record)
    torch.nn.modules.module.register_module_forward_hook(keep_finite)
    for name in ("accelerate", "hf_trainer", "lightning"):
        train = load_example(f"train_{name}").train
        for step in ["0", *resumed_steps]:
            checkpoint = next(map(str, Path(output, name, "0").glob(f"checkpoint-{step}*")), None)
            assert (checkpoint is None) == (step == "0")
            fed = runs[f"{name} {step}"] = []
            rates = runs[f"{name} {step} rates"] = []
            train(url, f"{output}/{name}/{step}", checkpoint, vocabulary=64)
            dist.barrier()
    recording.remove()
    rates = []
    runs |= mixin_trainers.run_all(url, output, resumed_steps) | data_loaders.run_all(url)
    runs |= mean_losses.run_all(output)
    Path(output, f"{os.environ['RANK']}.json").write_text(json.dumps(runs))
    dist.destroy_process_group()
