import importlib.util
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.support.processes import free_port
from tests.support.shards import FIRST_ID
from train_io import Loader

ROOT = Path(__file__).parents[2]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}  # TRL reports each trainer to the Hub.


def load_example(name):
    """By path, since some installed packages take the name `examples`."""
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def take(batches, count):
    return [row for batch in itertools.islice(batches, count) for row in real_ids(batch)]


def real_ids(batch):
    """The rows of a counting dataset in a batch, told by their content."""
    return batch["input_ids"][batch["valid"], 0].tolist()


def epoch_ids(loader):
    return [row for batch in loader for row in real_ids(batch)]


class Job:
    """The loaders of all ranks, stepped together in this process."""

    def __init__(
        self, url, batch_size, world_size=1, micro_batches=1, state=None, ids=real_ids, allow_new_data=False, **settings
    ):
        self.micro_batches, self.ids = micro_batches, ids
        self.global_batch = settings["global_batch_size"] = batch_size * world_size * micro_batches
        self.loaders = [
            Loader(url, batch_size, rank=rank, world_size=world_size, **settings) for rank in range(world_size)
        ]
        for loader in self.loaders if state else ():
            loader.load_state_dict(json.loads(json.dumps(state)), allow_new_data=allow_new_data)

    def state(self):
        states = [loader.state_dict() for loader in self.loaders]
        assert all(state == states[0] for state in states)
        return states[0]

    def steps(self):
        """The global batches of the rest of the epoch. It fails unless all ranks have as many batches."""
        ranks = [zip(*[iter(loader)] * self.micro_batches, strict=True) for loader in self.loaders]
        for step in zip(*ranks, strict=True):
            yield [row for batches in step for batch in batches for row in self.ids(batch)]

    def take(self, steps):
        """The next global batches, from epoch to epoch."""
        ranks = [zip(*[loader.forever()] * self.micro_batches, strict=True) for loader in self.loaders]
        return [[row for rank in ranks for batch in next(rank) for row in self.ids(batch)] for _ in range(steps)]

    def until(self, epoch):
        return [step for _ in range(self.loaders[0].epoch, epoch) for step in self.steps()]


def check_passes(steps, sizes):
    """After no step is a row more than one pass ahead of another of its dataset. Returns each dataset's counts."""
    counts = [np.zeros(size, int) for size in sizes]
    for step in steps:
        for row in step:
            counts[row // FIRST_ID][row % FIRST_ID] += 1
        assert all(np.ptp(each) <= 1 for each in counts)
    return counts


def check_resuming_at_every_step(make_job, make_resumed):
    """From before the first step to after the last, a resumed job gives the remainder and the next two epochs."""
    job = make_job()
    states, steps = [job.state()], []
    for step in job.steps():
        steps.append(step)
        states.append(job.state())
    steps += job.until(3)
    for done, state in enumerate(states):
        assert make_resumed(state).until(3) == steps[done:], f"resumed after step {done}"


def torchrun_command(processes, *arguments):
    address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(processes), *address]
    return {
        "args": [*launcher, "-m", "tests.support.rank", *map(str, arguments)],
        "cwd": ROOT,
        "env": os.environ | LOOPBACK | OFFLINE,
        "text": True,
    }


def torchrun(processes, *arguments):
    result = subprocess.run(**torchrun_command(processes, *arguments), capture_output=True, timeout=600)
    assert result.returncode == 0, result.stderr[-5000:]
    return result.stdout
