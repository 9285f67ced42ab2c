import pickle
import subprocess
import sys

import numpy as np
import pytest

from tests.support.shards import tar_member, write_counting, write_dataset
from train_io import Loader
from train_io.dataset import Dataset
from train_io.errors import DatasetError
from train_io.format.manifest import Sequence

ROWS = 300
random = np.random.default_rng(0)
IDS = random.integers(0, 1 << 16, (ROWS, 300), dtype=np.uint16)
FIXED = {
    "input_ids": IDS,
    "prompt_token_len": random.integers(0, 99, ROWS, dtype=np.int32),
    "embedding": random.random((ROWS, 5)).astype(np.float16),
}
# One text in ten begins with a valid tar header.
TEXTS = [f"né {row} " * (row % 150) if row % 10 else tar_member("a.txt", b"x" * 600).decode() for row in range(ROWS)]
LAYOUTS = {
    "fixed": (FIXED, 1),
    "grouped": (FIXED, 7),
    "text": (FIXED | {"word": TEXTS}, 1),
    "grouped text": (FIXED | {"word": TEXTS}, 7),
    "ragged": ({"input_ids": [row[:length] for length, row in enumerate(IDS)], "word": TEXTS}, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_row_comes_back_as_it_was_stored(tmp_path, layout):
    columns, group = LAYOUTS[layout]
    sequence = Sequence("ragged" if layout == "ragged" else "pad", 300)
    dataset = Dataset(write_dataset(tmp_path, columns, [7, 0, 280, 13], group, sequence=sequence))
    assert len(dataset) == ROWS
    for number in range(ROWS):
        row = dataset.row(number)
        assert list(row) == list(columns)
        for name, value in row.items():
            np.testing.assert_array_equal(value, columns[name][number], strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_item_is_the_row_as_a_loader_gives_it(tmp_path, layout):
    columns, group = LAYOUTS[layout]
    sequence = Sequence("ragged" if layout == "ragged" else "pad", 300, prompt_length=2)
    url = write_dataset(tmp_path, columns, [7, 293], group, sequence=sequence, source_names=["web"])
    fields = [*columns, "labels", "attention_mask", "source", "__key__", "__index__"]
    dataset = pickle.loads(pickle.dumps(Dataset(url, fields=fields)))
    assert dataset.fields == fields and "valid" not in Dataset(url).fields
    assert dataset[-1]["labels"].tolist() == [-100, -100, *columns["input_ids"][-1][2:]]
    for row, batch in zip(dataset, Loader(url, 1, fields=fields, shuffle=False), strict=True):
        for name in fields:
            np.testing.assert_array_equal(row[name], np.asarray(batch[name][0]), strict=True)


def test_a_missing_row_or_split_is_named(tmp_path):
    write_counting(tmp_path, [3])
    with pytest.raises(IndexError, match="has 3 rows, and no row 3"):
        Dataset(tmp_path).row(3)
    with pytest.raises(IndexError, match="no row -4"):
        Dataset(tmp_path)[-4]
    with pytest.raises(ValueError, match="Did you mean labels"):
        Dataset(tmp_path, fields=["lables"])
    with pytest.raises(DatasetError, match=r"no split 'test'\. Its splits: train"):
        Dataset(tmp_path, "test")


def test_reading_a_row_from_s3_imports_neither_torch_nor_webdataset(tmp_path, s3, bucket):
    s3.put(f"{write_counting(tmp_path, [3, 4])}/", bucket, recursive=True)
    script = f"""
import sys
from train_io.dataset import Dataset
assert Dataset({bucket!r}).row(5)["input_ids"].tolist() == [5] * 4
assert Dataset({bucket!r}, fields=["labels"])[5]["labels"].tolist() == [5] * 4
assert not {{"torch", "webdataset"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
