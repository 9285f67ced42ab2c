"""A real Ray cluster of two nodes. `make test-cluster` runs this in a network namespace that has only loopback."""

import gzip
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import wdsprep
from tests.support.encoders import save_clip
from tests.support.images import recipe_over_tars, with_image_processor
from tests.support.media import recipe_without_tokens
from tests.support.processes import wait_until
from tests.wdsprep.killing import recipe_of_a_growing_corpus, recipe_with_every_phase
from tests.wdsprep.layers.support import ROWS, checked_numbers, of_number, write_base
from tests.wdsprep.support import GPT2, auto, column, files_of, ids_of, jsonl, recipe_for, samples_of, sentences
from train_io import Loader
from wdsprep.execution.ray_engine import RayEngine

pytestmark = pytest.mark.cluster

MAP = """\
import os, pathlib, time

def note_node(row, folder):
    import ray

    if ray.is_initialized() and ray.get_runtime_context().get_task_id():
        node = ray.get_runtime_context().get_node_id()
        pathlib.Path(folder, f"at-{node}").touch()
        pathlib.Path(folder, f"task-{ray.get_runtime_context().get_task_id()}").touch()
        while os.path.exists(f"{folder}/hold"):
            time.sleep(0.05)
    return row
"""


@pytest.fixture(scope="module")
def cluster(s3_server):
    assert [name for name, card in psutil.net_if_stats().items() if card.isup] == ["lo"], "use make test-cluster"
    import ray
    from ray.cluster_utils import Cluster

    small = {"num_cpus": 1, "object_store_memory": 200 << 20}
    cluster = Cluster(initialize_head=True, head_node_args={**small, "include_dashboard": False})
    try:
        second = cluster.add_node(**small)
        cluster.wait_for_nodes()
        ray.init(address=cluster.address)
        yield cluster, second
    finally:
        ray.shutdown()
        cluster.shutdown()


def test_an_error_in_a_task_reaches_the_user_as_it_does_locally(cluster, tmp_path, bucket):
    recipe = recipe_with_every_phase(tmp_path)
    with open(tmp_path / "b.jsonl", "a") as file:
        file.write("{oops\n")
    with pytest.raises(wdsprep.WdsprepError, match=r"^\S*b\.jsonl:31"):
        wdsprep.write(recipe, f"{bucket}/out", engine="ray")
    assert "out/manifest.json" not in files_of(bucket)


def test_workers_that_ray_keeps_run_the_edited_code_of_a_map(cluster, tmp_path, bucket):
    recipe = recipe_for(tmp_path, sentences(20), source={"map": f"{tmp_path}/m.py:edit"}, keep={"word": "{word}"})
    for word in ("one", "two", "six"):  # Three writes on two workers, so that one is used again.
        (tmp_path / "m.py").write_text(f"def edit(row):\n    return row | {{'word': {word!r}}}\n")
        wdsprep.write(recipe, f"{bucket}/{word}", engine="ray")
        assert set(column(f"{bucket}/{word}", "word")) == {word}


def test_rows_a_closure_and_a_tokenizer_object_give_the_local_engines_shards(cluster, bucket):
    suffix, tokenizer = " more", auto(GPT2)
    for engine in ("ray", "local"):
        source = {"rows": iter(sentences(20)), "map": lambda row: {"text": row["text"] + suffix}}
        recipe = {"tokenizer": tokenizer, "sources": {"a": source}, "sequence": {"mode": "ragged", "length": 128}}
        wdsprep.write(recipe, f"{bucket}/{engine}", engine=engine)
    assert files_of(f"{bucket}/ray") == files_of(f"{bucket}/local")
    assert sorted(column(f"{bucket}/ray")) == sorted(ids_of(text + suffix) for text in sentences(20))


def test_a_function_on_a_base_gives_the_local_engines_shards_and_runs_its_edited_code(cluster, tmp_path, bucket):
    where = {"animal": ["cat", "owl"], "new_score": {"min": 0.1}}
    recipe = {"base": write_base(tmp_path, f"{bucket}/base"), "embed": {"new": of_number()}, "filter": {"where": where}}
    for engine in ("ray", "local"):
        wdsprep.write(recipe, f"{bucket}/{engine}", engine=engine)
    assert files_of(f"{bucket}/ray") == files_of(f"{bucket}/local")
    assert len([row for batch in Loader(f"{bucket}/ray", 8) for row in checked_numbers(batch)]) == 54

    recipe = {"base": recipe["base"], "embed": {"new": f"{tmp_path}/f.py:load"}}
    for factor in (2, 3, 4):  # Three writes on two workers, so that one is used again.
        (tmp_path / "f.py").write_text(f"def load(device):\n    return lambda batch: batch['number'] * {factor}\n")
        wdsprep.write(recipe, f"{bucket}/edited", engine="ray", overwrite=True)
        assert column(f"{bucket}/edited", "new") == list(range(0, factor * ROWS, factor))


def test_embeddings_on_ray_agree_with_local_ones(cluster, tmp_path, bucket):
    recipe = recipe_for(tmp_path, sentences(20), embed={"vector": "sentence-transformers/all-MiniLM-L6-v2"})
    wdsprep.write(recipe, tmp_path / "local")
    wdsprep.write(recipe, bucket, engine="ray")
    np.testing.assert_allclose(column(bucket, "vector"), column(tmp_path / "local", "vector"), atol=1e-5)


def test_images_with_embeddings_and_a_filter_give_the_local_engines_shards(cluster, tmp_path, bucket, monkeypatch):
    recipe = recipe_over_tars(tmp_path, with_image_processor(save_clip(tmp_path / "clip")))
    manifest = wdsprep.write(recipe, bucket, engine="ray")
    assert manifest.sources["a"].dropped == {"bad_row": 3, "duplicate": 6, "similarity": 30}
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    local = wdsprep.write(recipe, tmp_path / "local")
    assert [shard.rows for shard in manifest.all_shards] == [shard.rows for shard in local.all_shards]
    for on_ray, expected in zip(samples_of(bucket), samples_of(tmp_path / "local"), strict=True):
        for name in recipe["embed"]:  # Their last bits depend on the number of threads.
            np.testing.assert_allclose(on_ray.pop(name), expected.pop(name), atol=1e-5)
        np.testing.assert_equal(on_ray, expected)


def test_rows_without_tokens_on_ray_give_the_local_engines_bytes(cluster, tmp_path, bucket, monkeypatch):
    recipe = recipe_without_tokens(tmp_path)
    manifest = wdsprep.write(recipe, f"{bucket}/out", engine="ray")
    assert list(manifest.summaries["cls"].classes) == ["ant", "owl", "yak"]
    assert set(column(f"{bucket}/out", "number") + column(f"{bucket}/out", "number", "validation")) == set(range(60))
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    wdsprep.write(recipe, tmp_path / "local")
    assert files_of(f"{bucket}/out") == files_of(tmp_path / "local")


def test_comparing_documents_on_ray_gives_the_local_engines_bytes(cluster, tmp_path, bucket, s3, monkeypatch):
    monkeypatch.setattr("wdsprep.stages.units.MIN_UNIT_BYTES", 4000)
    recipe = recipe_of_a_growing_corpus(tmp_path)
    s3.put(str(tmp_path / "earlier"), f"{bucket}/earlier", recursive=True)
    recipe["dedup"]["against"] = f"{bucket}/earlier"
    (tmp_path / "book.txt").write_text(" ".join(sentences(100)))
    recipe["sources"]["book"] = {"files": str(tmp_path / "book.txt"), "document": "file", "repeat": 2}
    manifest = wdsprep.write(recipe, f"{bucket}/out", engine="ray")
    assert manifest.sources["a"].dropped == {"against": 3, "contaminated": 3, "near_duplicate": 6}
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    wdsprep.write(recipe, tmp_path / "local")
    assert files_of(f"{bucket}/out") == files_of(tmp_path / "local")


def test_the_parts_of_one_gzip_file_are_tasks_on_both_nodes(cluster, tmp_path, bucket, monkeypatch):
    (tmp_path / "m.py").write_text(MAP)
    recipe = recipe_for(tmp_path, [], "fit", shuffle=True)
    lines = [json.dumps({"text": text}) for text in sentences(30_000)]  # Ray's workers do not see patched sizes.
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode(), compresslevel=1))
    noting = {"fn": f"{tmp_path}/m.py:note_node", "args": {"folder": str(tmp_path)}}
    recipe["sources"]["a"] = {"files": str(tmp_path / "a.jsonl.gz"), "map": noting}
    (tmp_path / "hold").touch()
    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(wdsprep.write, recipe, f"{bucket}/out", engine="ray", scratch=f"{bucket}/scratch")
        try:
            wait_until(lambda: len(list(tmp_path.glob("at-*"))) == 2, "a task on each node")
        finally:
            (tmp_path / "hold").unlink()
    assert writing.result().sources["a"].documents == len(lines)
    assert len(list(tmp_path.glob("task-*"))) > 4
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    wdsprep.write(recipe, tmp_path / "local")
    assert files_of(f"{bucket}/out") == files_of(tmp_path / "local")
    assert not files_of(f"{bucket}/scratch")


def test_a_node_that_joins_during_a_stage_gets_as_many_tasks_as_it_has_cores(cluster, tmp_path, bucket, small_units):
    (tmp_path / "m.py").write_text(MAP)
    recipe = recipe_for(tmp_path, sentences(600), source={"map": {"fn": f"{tmp_path}/m.py:note_node"}})
    recipe["sources"]["a"]["map"]["args"] = {"folder": str(tmp_path)}
    (tmp_path / "hold").touch()
    with ThreadPoolExecutor(1) as thread:  # Only the main thread can add a node.
        writing = thread.submit(wdsprep.write, recipe, bucket, engine="ray")
        try:
            wait_until(lambda: len(list(tmp_path.glob("task-*"))) == 2, "a task on each node")
            joined = cluster[0].add_node(num_cpus=3, object_store_memory=200 << 20)
            wait_until(lambda: len(list(tmp_path.glob("task-*"))) == 5, "three tasks on the new node")
        finally:
            (tmp_path / "hold").unlink()
    cluster[0].remove_node(joined)
    assert writing.result().splits["train"].samples == 600


def test_each_gpu_has_one_worker_and_a_lost_nodes_tasks_go_to_the_others(cluster, tmp_path):
    def report(job, device):
        (tmp_path / f"at-{os.getpid()}").touch()
        while (tmp_path / "hold").exists():
            time.sleep(0.05)
        return f"{device} {os.environ['CUDA_VISIBLE_DEVICES']} {os.getpid()}".encode()

    def running_workers():
        started = {int(path.name.removeprefix("at-")) for path in tmp_path.glob("at-*")}
        processes = psutil.process_iter(["status"])
        return sum(each.pid in started and each.info["status"] != psutil.STATUS_ZOMBIE for each in processes)

    # Ray takes a node's word for its GPUs.
    nodes = [cluster[0].add_node(num_cpus=0, num_gpus=gpus, object_store_memory=200 << 20) for gpus in (2, 1)]
    engine = RayEngine(SimpleNamespace(uses_devices=True, user_functions=[]), None, None)
    (tmp_path / "hold").touch()
    try:
        futures = [engine.submit(report, "device") for _ in range(12)]
        wait_until(lambda: running_workers() == 3, "a worker on each GPU")
        cluster[0].remove_node(nodes.pop(), allow_graceful=False)
        wait_until(lambda: running_workers() == 2, "the end of the lost node's worker")
        (tmp_path / "hold").unlink()
        workers = {tuple(engine.result(future).decode().split()) for future in futures}
    finally:
        engine.close()
        for node in nodes:
            cluster[0].remove_node(node)
    assert sorted(worker[:2] for worker in workers) == [("cuda", "0"), ("cuda", "1")]


@pytest.mark.parametrize("kill", [False, True])
def test_two_nodes_give_the_local_engines_bytes(cluster, tmp_path, bucket, small_units, monkeypatch, kill):
    # Ray's workers do not see patched sizes, so only those that the driver alone uses are small.
    monkeypatch.setattr("wdsprep.execution.exchange.SPILL_BYTES", 64 << 20)
    monkeypatch.setattr("wdsprep.storage.spill.GRID_BITS", 6)
    monkeypatch.setattr("wdsprep.sources.limits.READ_BYTES", 1 << 19)
    (tmp_path / "m.py").write_text(MAP)
    recipe = recipe_with_every_phase(tmp_path)
    recipe["sources"]["a"]["map"] = {"fn": f"{tmp_path}/m.py:note_node", "args": {"folder": str(tmp_path)}}
    recipe["sources"]["c"] = {"files": jsonl(tmp_path / "c.jsonl", sentences(50, 3))}

    def release_once_both_nodes_work():
        try:
            wait_until(lambda: len(list(tmp_path.glob("at-*"))) == 2, "a task on each node")
            if kill:
                cluster[0].remove_node(cluster[1], allow_graceful=False)
        finally:
            os.unlink(tmp_path / "hold")

    (tmp_path / "hold").touch()
    releasing = threading.Thread(target=release_once_both_nodes_work)
    releasing.start()
    wdsprep.write(recipe, f"{bucket}/out", engine="ray", scratch=f"{bucket}/scratch")
    releasing.join()
    assert len(list(tmp_path.glob("at-*"))) == 2
    assert cluster[1].any_processes_alive() != kill

    monkeypatch.setattr("ray.is_initialized", lambda: False)
    wdsprep.write(recipe, tmp_path / "local")
    assert files_of(f"{bucket}/out") == files_of(tmp_path / "local")
    assert not files_of(f"{bucket}/scratch")
