"""A real Ray cluster of two nodes. `make test-cluster` runs this in a network namespace that has only loopback."""

import os
import threading

import numpy as np
import psutil
import pytest

import wdsprep
from tests.support.processes import wait_until
from tests.writer.killing import recipe_with_every_phase
from tests.writer.support import column, files_of, jsonl, recipe_for, sentences

pytestmark = pytest.mark.cluster

MAP = """\
import os, pathlib, time

def note_node(row, folder):
    import ray

    if ray.is_initialized() and ray.get_runtime_context().get_task_id():
        node = ray.get_runtime_context().get_node_id()
        pathlib.Path(folder, f"at-{node}").touch()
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


def test_embeddings_on_ray_agree_with_local_ones(cluster, tmp_path, bucket):
    recipe = recipe_for(tmp_path, sentences(20), embed={"vector": "sentence-transformers/all-MiniLM-L6-v2"})
    wdsprep.write(recipe, tmp_path / "local")
    wdsprep.write(recipe, bucket, engine="ray")
    np.testing.assert_allclose(column(bucket, "vector"), column(tmp_path / "local", "vector"), atol=1e-5)


@pytest.mark.parametrize("kill", [False, True])
def test_two_nodes_give_the_local_engines_bytes(cluster, tmp_path, bucket, small_units, monkeypatch, kill):
    # Ray's workers do not see patched sizes, so only those that the driver alone uses are small.
    monkeypatch.setattr("wdsprep.execution.exchange.SPILL_BYTES", 64 << 20)
    monkeypatch.setattr("wdsprep.storage.spill.GRID_BITS", 6)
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
