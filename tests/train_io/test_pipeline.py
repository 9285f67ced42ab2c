import numpy as np
import pytest
import webdataset

from tests.support.shards import write_counting, write_dataset
from train_io import DatasetError, Loader, pipeline
from train_io.format.manifest import Sequence

COLUMNS = {
    "input_ids": np.arange(60, dtype=np.uint16).reshape(20, 3),
    "source": np.arange(20, dtype=np.uint8) % 2,
    "word": [f"é{row}" for row in range(20)],
}


def keys(samples):
    return [sample["__key__"] for sample in samples]


def members(samples):
    return [{name: value for name, value in each.items() if name == "__key__" or name[0] != "_"} for each in samples]


@pytest.mark.parametrize(("mode", "group"), [("pad", 1), ("pad", 6), ("ragged", 1)])
def test_samples_are_what_stock_webdataset_reads_from_ungrouped_shards(tmp_path, mode, group):
    columns = COLUMNS | (
        {"input_ids": [row[: 1 + row[0] % 2] for row in COLUMNS["input_ids"]]} if mode == "ragged" else {}
    )
    plain = write_dataset(tmp_path / "plain", columns, sequence=Sequence(mode, 3))
    ours = write_dataset(tmp_path / "ours", columns, [12, 8], group, sequence=Sequence(mode, 3))
    stock = webdataset.WebDataset(str(plain / "train-000000.tar"), shardshuffle=False)
    assert members(pipeline(ours, shuffle=False)) == members(stock)


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize(("rows", "workers"), [(96, 0), (97, 0), (97, 2), (107, 2), (2, 0)])
def test_batched_ranks_get_each_sample_once_in_equal_steps(tmp_path, rows, workers):
    url, seen = write_counting(tmp_path, [rows]), []
    for rank in range(3):
        samples = pipeline(url, 4, shuffle_buffer=24, rank=rank, world_size=3)
        assert isinstance(samples, webdataset.DataPipeline)
        batched = samples.decode().to_tuple("input_ids.npy", "__valid__").batched(4)
        batches = list(webdataset.WebLoader(batched, batch_size=None, num_workers=workers))
        assert len(batches) == -(-rows // 12)
        seen += [row for ids, valid in batches for row in ids.long()[valid.bool(), 0].tolist()]
    assert sorted(seen) == list(range(rows))


def test_the_stages_compose_into_the_loaders_batches(uneven):
    from train_io import stages

    loader = Loader(uneven, 8)
    pipe = loader.pipeline()
    assert isinstance(pipe, webdataset.DataPipeline)
    order = [stages.Windows, stages.SplitByNode, stages.SplitByWorker, stages.Read, stages.Shuffle, stages.Batch]
    assert [type(stage) for stage in pipe.pipeline] == order
    assert [batch["input_ids"].tolist() for batch in pipe] == [batch["input_ids"].tolist() for batch in loader]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_loaders_pipeline_has_the_fluid_methods(uneven, workers):
    loader = Loader(uneven, 100, fields=["__index__"], shuffle=False, num_workers=workers)
    firsts = loader.pipeline().map(lambda batch: {"first": int(batch["__index__"][0])}).to_tuple("first").slice(3)
    assert list(firsts) == [(0,), (100,), (200,)]


def test_a_pattern_on_s3_is_split_by_whole_shards_and_reshuffled_each_epoch(tmp_path, upload):
    write_counting(tmp_path, [5] * 6)
    (tmp_path / "manifest.json").unlink()
    url = upload(tmp_path)
    everything = [f"train_{row:012d}" for row in range(30)]
    assert keys(pipeline(f"{url}/*.tar", shuffle=False)) == everything
    ranks = [pipeline(url + "/train-{000000..000005}.tar", rank=rank, world_size=2) for rank in range(2)]
    epochs = []
    for epoch in (0, 1, 0):
        for samples in ranks:
            samples.set_epoch(epoch)
        epochs.append([keys(samples) for samples in ranks])
        assert sorted(epochs[-1][0] + epochs[-1][1]) == everything
        assert len({int(key[6:]) // 5 for key in epochs[-1][0]}) == 3
    assert epochs[0] == epochs[2] != epochs[1]


def test_a_pattern_that_cannot_work_says_why(uneven):
    with pytest.raises(DatasetError, match=r"train-000005\.tar: it does not exist"):
        list(pipeline(f"{uneven}/train-{{000004..000005}}.tar"))
    with pytest.raises(DatasetError, match="no file matches"):
        pipeline(f"{uneven}/test-*.tar")
    with pytest.raises(DatasetError, match="5 shards cannot feed 6 ranks"):
        pipeline(f"{uneven}/*.tar", rank=0, world_size=6)
