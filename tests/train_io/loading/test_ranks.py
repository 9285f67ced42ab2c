"""Launchers and parallel layouts under which a loader's rank would be the wrong one."""

import json
import sys
from types import SimpleNamespace

import pytest

from tests.train_io.helpers import take, torchrun
from tests.train_io.jobs import mixin_trainers
from train_io import Loader, pipeline


@pytest.mark.parametrize("name", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_several_tasks_without_a_process_group_are_refused(uneven, monkeypatch, name):
    monkeypatch.setenv(name, "8")
    for read in (Loader, pipeline):
        with pytest.raises(ValueError, match=f"{name} is 8, but there is no process group.* init_process_group"):
            read(uneven, 4)
    assert take(Loader(uneven, 4, shuffle=False, rank=0, world_size=1), 1) == [0, 1, 2, 3]
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("RANK", "1")
    assert take(Loader(uneven, 4, shuffle=False), 1) == [4, 5, 6, 7]


def test_a_batch_script_that_runs_one_process_is_not(uneven, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert Loader(uneven, 4).world_size == 1


@pytest.mark.slow
@pytest.mark.parametrize("size_name", ["tp_size", "cp_size"])
def test_under_accelerates_tensor_or_context_parallelism_peers_must_share_a_rank(uneven, size_name):
    outcomes = json.loads(torchrun(4, "-m", "tests.train_io.jobs.layouts", uneven, size_name).splitlines()[-1])
    assert len(outcomes) == 4
    for process, (refusal, rows) in enumerate(outcomes):
        assert f"give it rank={process // 2} and world_size=2" in refusal
        assert rows == [[0, 1], [2, 3]][process // 2]


def test_deepspeeds_model_parallel_ranks_are_checked_and_its_sequence_parallelism_refused(uneven, monkeypatch):
    groups = SimpleNamespace(mpu=object(), mesh_device=None, _get_data_parallel_rank=lambda: 1)
    monkeypatch.setitem(sys.modules, "deepspeed.utils.groups", groups)
    groups._get_data_parallel_world_size = lambda: 2
    with pytest.raises(ValueError, match=r"rank 3 of 4, and DeepSpeed .* give it rank=1 and world_size=2"):
        iter(Loader(uneven, 2, rank=3, world_size=4))
    assert take(Loader(uneven, 2, shuffle=False, rank=1, world_size=2), 1) == [2, 3]
    groups._get_data_parallel_world_size = lambda: None
    with pytest.raises(ValueError, match="sequence parallelism holds back batches"):
        iter(Loader(uneven, 2, rank=1, world_size=2))


def test_a_trainer_refuses_sequence_parallelism(uneven, tmp_path):
    trainer = mixin_trainers.new_trainer("Trainer", tmp_path, Loader(uneven, 2))
    trainer.get_sp_size = lambda: 2
    with pytest.raises(ValueError, match=r"sequence parallelism .* Use context parallelism"):
        trainer.train()
