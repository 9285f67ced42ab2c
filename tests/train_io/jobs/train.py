"""Under torchrun: examples/train_ddp.py, logging each step's rows to LOG-RANK and killed before step KILL_AT.

train.py LOG KILL_AT ARGUMENT...
"""

import json
import os
import signal
import sys

import torch.distributed as dist

from tests.train_io.helpers import load_example

if __name__ == "__main__":
    log, kill_at = sys.argv.pop(1), int(sys.argv.pop(1))
    train_ddp = load_example("train_ddp")
    train_step, steps = train_ddp.train_step, []

    def logged_step(model, optimizer, batch):
        if len(steps) + 1 == kill_at:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        steps.append(batch["input_ids"][batch["targets"][:, 0] != train_ddp.IGNORED, 0].tolist())
        with open(f"{log}-{dist.get_rank()}", "w") as file:
            json.dump(steps, file)
        return train_step(model, optimizer, batch)

    train_ddp.train_step = logged_step
    train_ddp.main()
