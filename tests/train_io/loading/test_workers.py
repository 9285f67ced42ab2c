import contextlib
import errno
import functools
import gc
import multiprocessing
import multiprocessing.reduction
import os
import signal
import subprocess
import sys
import threading
import time
from subprocess import PIPE

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.processes import wait_until
from tests.support.proxy import Proxy
from tests.support.shards import write_counting
from tests.train_io.helpers import ROOT, epoch_ids, take
from train_io import DatasetError, Loader, pipeline
from train_io.loading import shared_memory

pytestmark = pytest.mark.usefixtures("small_windows")


def resources():
    gc.collect()
    threads = {thread for thread in threading.enumerate() if thread.name != "QueueFeederThread"}
    return threads, set(multiprocessing.active_children()), psutil.Process().num_fds()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_leaving_early_leaves_no_thread_process_or_descriptor(uneven, workers, capfd):
    loader = Loader(uneven, 4, shuffle_buffer=8, num_workers=workers, transform=lambda batch: batch["valid"])
    next(iter(loader))  # torch keeps a few descriptors from its first workers on.
    threads, processes, descriptors = resources()
    for _ in range(3):
        for _ in loader.forever():
            assert resources()[:2] != (threads, processes)
            break
    assert resources()[:2] == (threads, processes)
    wait_until(lambda: resources()[2] <= descriptors, "the descriptors to close", seconds=10)
    assert capfd.readouterr() == ("", "")


def test_a_dead_worker_is_an_error(uneven):
    others = set(multiprocessing.active_children())
    batches = Loader(uneven, 4, shuffle_buffer=8, num_workers=2).forever()
    next(batches)
    with pytest.raises(RuntimeError, match="worker"):
        os.kill((set(multiprocessing.active_children()) - others).pop().pid, signal.SIGKILL)
        for _ in zip(range(100_000), batches, strict=False):  # Past all that it had sent.
            pass
    batches.close()
    assert set(multiprocessing.active_children()) == others


def test_workers_last_across_epochs_and_end_with_their_loader(uneven):
    others, loader, plain = (
        set(multiprocessing.active_children()),
        Loader(uneven, 64, num_workers=2),
        Loader(uneven, 64),
    )
    assert epoch_ids(loader) == epoch_ids(plain)
    workers = set(multiprocessing.active_children()) - others
    assert take(loader, len(loader)) == epoch_ids(plain)  # As trainers do, with no call after the last batch.
    assert len(workers) == 2 and set(multiprocessing.active_children()) - others == workers
    killed = workers.pop()
    killed.kill()
    killed.join()
    assert epoch_ids(loader) == epoch_ids(plain)
    del loader
    assert set(multiprocessing.active_children()) == others


@pytest.mark.usefixtures("forked_workers")
def test_with_no_room_in_shared_memory_workers_say_so_and_go_on(tmp_path, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    url = write_counting(tmp_path, [40], length=5000)
    monkeypatch.setattr(os, "pwrite", no_room)
    with pytest.warns(UserWarning, match=f"no room .* {shared_memory.SHARED_FOLDER} .*No space left.*--shm-size"):
        assert epoch_ids(Loader(url, 8, num_workers=2)) == epoch_ids(Loader(url, 8))


def has_ended(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.slow
def test_closing_and_exiting_do_not_wait_for_a_stalled_store(uneven, upload, s3_server):
    def stall_the_last_shard(request):
        return "stall" if request.path.endswith("train-000004.tar") else None

    with Proxy(s3_server, stall_the_last_shard) as proxy:
        command = [sys.executable, "-m", "tests.train_io.jobs.stalled", upload(uneven), proxy.url]
        with subprocess.Popen(command, cwd=ROOT, text=True, stdin=PIPE, stdout=PIPE, stderr=PIPE) as job:
            workers = [int(pid) for pid in job.stdout.readline().split()]
            wait_until(lambda: len(proxy.requests("GET", "train-000004.tar")) >= 4, "all four iterators to stall")
            start = time.monotonic()
            assert job.communicate("\n", timeout=120) == ("", "") and job.returncode == 0
            assert time.monotonic() - start < 30  # A stalled request would hold it for its timeout of 100 s.
    assert len(workers) == 2 and all(map(has_ended, workers))


@pytest.mark.usefixtures("forked_workers")
def test_workers_end_when_the_training_process_is_killed(uneven):
    def train(connection):
        batches = Loader(uneven, 4, num_workers=2).forever()
        next(batches)
        connection.send([worker.pid for worker in multiprocessing.active_children()])
        signal.pause()

    ours, theirs = multiprocessing.Pipe()
    trainer = multiprocessing.get_context("fork").Process(target=train, args=(theirs,))
    trainer.start()
    theirs.close()
    workers = ours.recv()
    trainer.kill()
    trainer.join()
    assert len(workers) == 2
    wait_until(lambda: all(map(has_ended, workers)), "the workers to end", seconds=30)


def test_damage_that_a_worker_finds_arrives_as_a_plain_message(tmp_path):
    (write_counting(tmp_path, [50]) / "train-000000.tar").unlink()
    with pytest.raises(DatasetError, match=r"\Acannot read \S+train-000000\.tar: it does not exist\Z"):
        list(Loader(tmp_path, 4, num_workers=1))


def test_workers_leave_the_random_numbers_of_the_model_alone(uneven):
    before = torch.get_rng_state()
    assert len(epoch_ids(Loader(uneven, 64, num_workers=1))) == 1003
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
def test_every_start_method_reads_s3_after_the_parent_has_and_the_job_ends_quietly(uneven, upload):
    command = [sys.executable, "-m", "tests.train_io.jobs.start_methods", upload(uneven)]
    job = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert (job.returncode, job.stderr, job.stdout.split()) == (0, "", ["fork", "spawn", "forkserver"])


def collect_garbage(sample):
    gc.collect()
    return sample


@pytest.mark.slow
def test_a_forked_worker_leaves_the_parents_connections_working(tmp_path, upload):
    url, options = upload(write_counting(tmp_path, [2])), {"config_kwargs": {"read_timeout": 10}}
    samples = pipeline(url, storage_options=options).map(collect_garbage)
    assert len(list(DataLoader(samples, batch_size=None, num_workers=1, multiprocessing_context="fork"))) == 2
    assert sorted(epoch_ids(Loader(url, 2, storage_options=options, patience=0))) == [0, 1]


def note_row(row, folder):
    (folder / str(int(row["__index__"]))).touch()
    return {"pixels": np.zeros(100_000, np.uint8)}


def test_workers_read_ahead_while_the_trainer_is_busy(uneven, tmp_path, monkeypatch):
    # From Python 3.14 on, this is set, and multiprocessing's send_handle then waits for the receiver.
    monkeypatch.setattr(multiprocessing.reduction, "ACKNOWLEDGE", True, raising=False)
    noting = functools.partial(note_row, folder=tmp_path)
    batches = iter(Loader(uneven, 16, fields=["__index__"], num_workers=4, sample_transform=noting))
    next(batches)
    wait_until(lambda: len(list(tmp_path.iterdir())) >= 8 * 16, "eight batches to be ready", seconds=30)


class Garbage:
    """Only the collector frees it, and it notes the process that does."""

    def __init__(self, folder):
        self.folder, self.itself = folder, self

    def __del__(self):
        (self.folder / str(os.getpid())).touch()


@pytest.mark.usefixtures("forked_workers")
def test_a_forked_worker_does_not_free_the_trainers_garbage(three, tmp_path):
    batches = iter(Loader(three[1], 17, num_workers=1, sample_transform=collect_garbage))
    gc.disable()
    try:
        Garbage(tmp_path)
        next(batches)
    finally:
        gc.enable()
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == [str(os.getpid())]
