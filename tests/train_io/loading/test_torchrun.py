import json
import shutil
import subprocess
from collections import Counter

import pytest
import torch
from torch.nn import functional

from tests.support.gpu import needs_gpu
from tests.support.shards import write_counting
from tests.train_io.chats import CHAT_TOKENS, ids_of_chats, sensitive_model, write_chats
from tests.train_io.helpers import ROOT, Job, check_passes, load_example, torchrun, torchrun_command

FOR_ONE_PROCESS = {"train_clip_conditioned", "train_prior"}


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_real_ranks_see_each_row_once_on_uneven_shards_on_one_shard_and_from_s3(uneven, upload, tmp_path, ranks):
    one_shard = write_counting(tmp_path, [49])
    epochs = json.loads(torchrun(ranks, "-m", "tests.train_io.jobs.epochs", uneven, one_shard, upload(uneven)))
    for steps, url, rows in zip(epochs, [uneven, one_shard, uneven], [1003, 49, 1003], strict=True):
        assert sorted(row for step in steps for row in step) == list(range(rows))
        assert steps == [sorted(step) for step in Job(url, 24).steps()]


@pytest.mark.slow
def test_a_job_killed_on_two_ranks_and_resumed_on_three_trains_as_one_process_would(tmp_path):
    # Each epoch ends with steps of 4 and 3 rows, so the ranks hold unequal shares.
    url, checkpoint = write_counting(tmp_path / "data", [20, 3, 8], length=8), tmp_path / "checkpoint.pt"
    arguments = [url, "--steps", 18, "--every", 4, "--vocabulary", 31, "--checkpoint", checkpoint]

    def logged(name, ranks):
        logs = [json.loads((tmp_path / f"{name}-{rank}").read_text()) for rank in range(ranks)]
        return [[row for rows in step for row in rows] for step in zip(*logs, strict=True)]

    command = torchrun_command(2, "-m", "tests.train_io.jobs.train", tmp_path / "killed", 11, *arguments)
    assert "SIGKILL" in subprocess.run(**command, capture_output=True, timeout=600).stderr
    assert "resuming after step 8" in torchrun(
        3, "-m", "tests.train_io.jobs.train", tmp_path / "resumed", 0, *arguments
    )
    steps = Job(url, 6).until(3)
    assert (logged("killed", 2), logged("resumed", 3)) == (steps[:10], steps[8:])

    torch.manual_seed(0)
    model = load_example("train_ddp").GPT(31, 8)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-6)
    for rows in steps:
        ids = torch.tensor(rows)[:, None].repeat(1, 8)
        optimizer.zero_grad()
        (model(ids, functional.pad(ids[:, 1:], (0, 1), value=-100)) / ids[:, 1:].numel()).backward()
        optimizer.step()
    torch.testing.assert_close(torch.load(checkpoint)["model"], model.state_dict(), atol=2e-3, rtol=0)


@pytest.mark.slow
def test_a_job_that_changes_its_mix_twice_on_other_ranks_each_time_loses_and_repeats_no_row(three, tmp_path):
    checkpoint = tmp_path / "checkpoint.json"
    for ranks, weights in [(2, {0: 3, 2: 1}), (3, {1: 1, 2: 4}), (1, {0: 1, 1: 1, 2: 2})]:
        mix = [f"{three[number]}={weight}" for number, weight in weights.items()]
        torchrun(ranks, "-m", "tests.train_io.jobs.changes", checkpoint, 15, *mix)
    saved = json.loads(checkpoint.read_text())
    rest = Job(three, 100, state=saved["data"], allow_new_data=True).steps()
    large, _, small = check_passes([*saved["steps"], *rest], [3000, 17, 400])
    assert (len(saved["steps"]), set(large), set(small)) == (45, {1}, {1})


@pytest.mark.slow
def test_each_ranks_batches_on_its_device_equal_those_on_the_host(uneven):
    printed = torchrun(2, "-m", "benchmarks.loader_ranks", uneven, "cpu")
    assert 'RESULT {"backend": "gloo", "batches": 96}' in printed  # Two ranks, three epochs, 16 steps.


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_the_readmes_loop_has_finite_losses_and_keeps_packed_chats_apart(tmp_path, ranks):
    count = 3 * 193 - 1  # Three fit in a row, and 193 rows leave a single one after the whole steps of 64 or 96.
    shutil.copytree(write_chats(tmp_path, count), tmp_path / "out/demo")
    torchrun(ranks, "-m", "tests.train_io.jobs.readme", tmp_path)
    calls = [call for rank in range(ranks) for call in torch.load(tmp_path / f"{rank}.pt")]
    assert all(loss.isfinite() for *_, loss in calls)

    ids = torch.tensor(ids_of_chats(tmp_path, count))
    with torch.no_grad():
        alone = dict(zip(map(tuple, ids.tolist()), sensitive_model()(ids).logits, strict=True))
    seen = Counter()
    for input_ids, logits, _ in calls:
        in_chats = (each[:, : 3 * CHAT_TOKENS].unflatten(1, (3, -1)).flatten(0, 1) for each in (input_ids, logits))
        for chat, found in zip(*in_chats, strict=True):
            if chat.any():
                seen[key := tuple(chat.tolist())] += 1
                torch.testing.assert_close(found, alone[key], atol=1e-3, rtol=0)
    assert seen == dict.fromkeys(alone, 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({path.stem for path in ROOT.glob("examples/train_*.py")} - FOR_ONE_PROCESS))
def test_an_example_takes_gpus_only_if_each_process_can_have_one(monkeypatch, name):
    for gpus, processes, expected in [(0, 1, False), (1, 2, False), (1, 1, True), (8, 2, True)]:
        monkeypatch.setattr(torch.cuda, "device_count", lambda gpus=gpus: gpus)
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
        assert expected == load_example(name).USES_GPUS


@needs_gpu
@pytest.mark.parametrize("spare_processes", [0, 1])
@pytest.mark.parametrize("name", ["ddp", "accelerate", "hf_trainer", "lightning"])
def test_the_examples_run_with_as_many_processes_as_gpus_and_with_more(tmp_path, name, spare_processes):
    url, processes = write_counting(tmp_path / "data", [25], length=8), torch.cuda.device_count() + spare_processes
    arguments = ["--global-batch-size", 2 * processes] if name == "ddp" else [tmp_path / "run"]
    command = torchrun_command(processes, f"examples/train_{name}.py", url, *arguments)
    del command["env"]["CUDA_VISIBLE_DEVICES"]
    job = subprocess.run(**command, capture_output=True, timeout=600)
    assert job.returncode == 0, job.stderr[-5000:]
