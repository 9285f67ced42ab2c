import io
import itertools
import random

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image

from tests.support.shards import write_counting, write_dataset
from tests.train_io.helpers import Job
from train_io import Loader, Mix
from train_io.format.manifest import Sequence
from wdsprep.commands.index import index


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, noise = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    with webdataset.ShardWriter(f"{folder}/%d.tar", maxcount=20, verbose=0) as sink:
        for row in range(49):
            sink.write({"__key__": str(row), "jpg": noise.integers(0, 256, (80, 60 + row, 3), dtype=np.uint8)})
    index(f"{folder}/*.tar", folder)
    return folder


def decode_and_crop(row):
    """It draws on all three generators."""
    pixels = np.array(Image.open(io.BytesIO(row["jpg"])))
    top, left, flip = random.randrange(30), np.random.randint(10), bool(torch.rand(()) < 0.5)
    crop = pixels[top : top + 48, left : left + 48][:, :: -1 if flip else 1]
    return {"pixels": crop, "key": row["__key__"], "valid": row["valid"], "whole": torch.from_numpy(pixels)}


def crops(batch):
    assert batch["pixels"].dtype == torch.uint8 and batch["pixels"].shape[1:] == (48, 48, 3)
    assert [whole.shape[1] for whole in batch["whole"]] == [60 + int(key) for key in batch["key"]]
    rows = zip(batch["key"], batch["pixels"], batch["valid"], strict=True)
    return [(key, pixels.numpy().tobytes()) for key, pixels, valid in rows if valid]


def test_a_resume_on_other_ranks_and_workers_gives_the_same_pixels(photos):
    settings = {"fields": ["jpg", "__key__", "valid"], "sample_transform": decode_and_crop, "ids": crops}
    expected = Job(photos, 12, **settings).until(2)
    first = Job(photos, 6, 2, num_workers=2, **settings)
    head = list(itertools.islice(first.steps(), 2))
    assert head + Job(photos, 2, 3, 2, state=first.state(), num_workers=3, **settings).until(2) == expected
    epochs = [dict(itertools.chain(*steps)) for steps in (expected[:5], expected[5:])]
    assert len(epochs[0]) == len(epochs[1]) == 49
    assert sum(epochs[0][key] == epochs[1][key] for key in epochs[0]) < 3


def draws(_):
    return {"draws": np.array([random.random(), np.random.random(), torch.rand((), dtype=torch.float64)])}


def test_every_row_seed_and_generator_has_its_own_numbers_and_the_trainers_are_untouched(uneven):
    def seed_all():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    seed_all()
    expected = draws(None)["draws"]
    seed_all()
    found = [batch["draws"] for seed in (0, 1) for batch in Loader(uneven, 64, seed=seed, sample_transform=draws)]
    assert (draws(None)["draws"] == expected).all()
    assert len(torch.cat(found).unique()) == 2 * 1003 * 3


def with_length(row):
    return row | {"length": len(row["input_ids"])}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("side", ["left", "right"])
def test_ragged_rows_come_unpadded_and_are_padded_as_without_a_transform(tmp_path, side, workers):
    ids = [np.arange(1, 2 + row % 5, dtype=np.uint16) for row in range(11)]
    columns = {"input_ids": ids, "loss_mask": [(row > 1).astype(np.uint8) for row in ids], "word": list("abcdefghijk")}
    url = write_dataset(tmp_path, columns, sequence=Sequence("ragged", 8, pad_id=9, padding_side=side))
    fields = [*columns, "attention_mask", "labels", "position_ids", "__index__", "valid"]

    transformed = Loader(url, 4, fields=fields, sample_transform=with_length, num_workers=workers)
    for batch, plain in zip(transformed, Loader(url, 4, fields=fields), strict=True):
        assert batch.pop("word") == plain.pop("word")
        torch.testing.assert_close(batch, plain | {"length": plain["attention_mask"].sum(1)})


def results(row):
    number, matrix = int(row["__index__"]), torch.arange(6).reshape(2, 3)
    halves = {"half": matrix.bfloat16().T, "column": matrix[:1, 1], "empty": torch.zeros(0)}
    return halves | {"int": number, "float": number / 2, "small": np.uint8(number), "maybe": number or None}


@pytest.mark.parametrize("workers", [0, 1])
def test_results_keep_their_types(tmp_path, workers):
    url = write_counting(tmp_path, [2])
    [batch] = Loader(url, 2, fields=["__index__"], shuffle=False, sample_transform=results, num_workers=workers)
    assert batch.pop("maybe") == [None, 1]
    expected = {
        "half": torch.tensor([[[0, 3], [1, 4], [2, 5]]] * 2, dtype=torch.bfloat16),
        "column": torch.tensor([[1], [1]]),
        "empty": torch.zeros(2, 0),
        "int": torch.tensor([0, 1]),
        "float": torch.tensor([0, 0.5]),
        "small": torch.tensor([0, 1], dtype=torch.uint8),
    }
    torch.testing.assert_close(batch, expected)


@pytest.mark.usefixtures("forked_workers")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda row: {"x": 1 / (int(row["__index__"]) - 3)}, ZeroDivisionError, "row whose __index__ is 3"),
        (lambda row: None, TypeError, "returned NoneType for row .* Return a dict"),
        (lambda row: {int(row["__index__"]): 0}, ValueError, "Return the same keys"),
    ],
)
def test_a_faulty_transform_is_explained(tmp_path, workers, function, error, message):
    loader = Loader(
        write_counting(tmp_path, [5]), 5, fields=["__index__"], sample_transform=function, num_workers=workers
    )
    with pytest.raises(error, match=message):
        list(loader)
    assert loader.state_dict()["rows"] == 0


@pytest.mark.usefixtures("forked_workers")
def test_what_cannot_be_transformed_or_leave_a_worker_is_explained(uneven):
    with pytest.raises(ValueError, match=r"flatten=True joins .* Use transform"):
        Loader(uneven, 4, flatten=True, sample_transform=dict)
    with pytest.raises(Exception, match="must pickle, to leave a worker"):
        list(Loader(uneven, 4, num_workers=1, sample_transform=lambda row: {"function": lambda: 0}))


def test_each_copy_of_a_row_in_a_mix_gets_its_own_numbers_on_any_ranks(three):
    def first_draws(batch):
        return batch["draws"][:, 0].tolist()

    mix, settings = Mix({three[1]: 1}, 120), {"sample_transform": draws, "ids": first_draws}
    steps = Job(mix, 12, **settings).until(1)
    assert len(set(itertools.chain(*steps))) == 120
    assert Job(mix, 4, 3, num_workers=2, **settings).until(1) == steps


def worker_info(_):
    info = torch.utils.data.get_worker_info()
    return {"worker": (info.id, info.num_workers), "seed": info.seed}


def test_each_worker_of_each_rank_knows_its_number_and_has_a_seed_of_its_own(three):
    loaders = Job(three[2], 8, 2, num_workers=2, sample_transform=worker_info).loaders
    batches = [batch for loader in loaders for batch in loader]
    assert {worker for batch in batches for worker in batch["worker"]} == {(0, 2), (1, 2)}
    assert len({seed for batch in batches for seed in batch["seed"].tolist()}) == 4
