"""`embed-host` drives the embed stage's own classes, so a change to them can break it. Its speed is not judged."""

from benchmarks import embed_gpu
from benchmarks.bench import Bench
from wdsprep.embedding.embedders import Embedder


def test_a_timed_run_of_the_device_tasks_embeds_every_row(tmp_path, clip, monkeypatch):
    monkeypatch.setattr("wdsprep.stages.arrange.EMBEDDED_ROWS_A_SEGMENT", 4)
    monkeypatch.setattr("wdsprep.execution.models._embedders", {})
    monkeypatch.setattr("wdsprep.execution.resources.keep_freed_memory", lambda: None)
    timed_run = embed_gpu._device_task_rate(Bench(tmp_path, tmp_path, tmp_path), clip)
    rows, embed = [], Embedder.embed
    monkeypatch.setattr(Embedder, "embed", lambda self, ids, *more: rows.append(len(ids)) or embed(self, ids, *more))
    timed_run()
    assert rows == [4] * 17
