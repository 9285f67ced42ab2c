"""Under torchrun: the README's loop, as printed, in the given folder. Each rank saves what its model got and gave."""

import os
import re
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.train_io.chats import sensitive_model
from tests.train_io.helpers import ROOT

if __name__ == "__main__":
    os.chdir(sys.argv[1])
    dist.init_process_group("gloo")
    model, calls = sensitive_model(), []

    def record(module, _, inputs, outputs):
        calls.append((inputs["input_ids"].clone(), outputs.logits.detach(), outputs.loss.detach()))

    model.register_forward_hook(record, with_kwargs=True)
    [loop] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(loop, {"model": DistributedDataParallel(model), "checkpoint": None})
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    torch.save(calls, f"{dist.get_rank()}.pt")
    dist.destroy_process_group()
