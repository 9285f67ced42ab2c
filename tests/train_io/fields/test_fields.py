import numpy as np
import pytest
import torch

from tests.support.shards import write_counting, write_dataset
from train_io import Loader
from train_io.format.manifest import Sequence

X = -100


def only_batch(url, fields=None, batch_size=8, **settings):
    [batch] = Loader(url, batch_size, fields=fields, shuffle=False, **settings)
    return {name: value.tolist() if torch.is_tensor(value) else value for name, value in batch.items()}


def ids(*rows):
    return np.array(rows, np.uint16)


def bits(*rows):
    return np.array([[int(bit) for bit in row] for row in rows], np.uint8)


@pytest.fixture
def fit(tmp_path):
    """The documents [1, 2, 3], [4, 5] and [6, 7], [8], [9, 10, 11]."""
    columns = {
        "input_ids": ids([1, 2, 3, 4, 5, 0], [6, 7, 8, 9, 10, 11]),
        "attention_mask": bits("111110", "111111"),
        "document_starts": np.packbits(bits("100100", "101100"), axis=1),
        "source": np.array([1, 0], np.uint8),
    }
    return write_dataset(tmp_path, columns, sequence=Sequence("fit", 6, pad_id=0), source_names=["web", "code"])


def test_a_default_batch_holds_the_stored_tensors_labels_and_valid(tmp_path):
    columns = {
        "input_ids": np.array([[70_000, 2], [3, 4]], np.uint32),
        "prompt_token_len": np.array([1, 2], np.int32),
        "clip": np.array([[0.5], [1.5]], np.float16),
        "word": ["é", "b"],
    }
    url = write_dataset(tmp_path, columns, sequence=Sequence("pad", 2))
    [batch] = Loader(url, 2)
    types = {"input_ids": torch.int64, "prompt_token_len": torch.int64, "clip": torch.float16, "valid": torch.bool}
    assert {name: value.dtype for name, value in batch.items()} == types | {"labels": torch.int64}
    assert only_batch(url, [*columns, "__key__", "__index__"]) == {
        **{name: list(column) if name == "word" else column.tolist() for name, column in columns.items()},
        "__key__": ["train_000000000000", "train_000000000001"],
        "__index__": [0, 1],
    }


def test_labels_join_documents_only_while_positions_do_not_restart(fit):
    assert list(only_batch(fit)) == ["input_ids", "position_ids", "labels", "valid", "use_cache"]
    assert only_batch(fit, ["labels"]) == {"labels": [[1, 2, 3, 4, 5, X], [6, 7, 8, 9, 10, 11]]}
    assert only_batch(fit, ["labels", "targets", "position_ids", "source"]) == {
        "labels": [[X, 2, 3, X, 5, X], [X, 7, X, X, 10, 11]],
        "targets": [[2, 3, X, 5, X, X], [7, X, X, 10, 11, X]],
        "position_ids": [[0, 1, 2, 0, 1, 2], [0, 1, 0, 0, 1, 2]],
        "source": ["code", "web"],
        "use_cache": False,
    }


def test_the_flattened_layout_is_that_of_transformers(fit):
    from transformers import DataCollatorWithFlattening

    documents = [{"input_ids": each} for each in ([1, 2, 3], [4, 5], [6, 7], [8], [9, 10, 11])]
    expected = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(documents)
    [batch] = Loader(fit, 2, flatten=True, shuffle=False)
    torch.testing.assert_close(batch, expected | {"use_cache": False})


def test_stored_targets_are_a_shifted_copy_and_leave_input_ids_length_long(tmp_path):
    columns = {"input_ids": ids([1, 2, 3, 4], [4, 5, 6, 7]), "document_starts": np.packbits(bits("1001", "1010"), 1)}
    url = write_dataset(tmp_path, columns, sequence=Sequence("pack", 3, targets=True), source_names=["web"])
    [batch] = Loader(url, 2, shuffle=False)
    assert list(batch) == ["input_ids", "labels", "targets", "valid"] and batch["targets"].is_contiguous()
    assert batch["input_ids"].tolist() == [[1, 2, 3], [4, 5, 6]]
    batch["input_ids"].zero_()
    assert batch["targets"].tolist() == [[2, 3, 4], [5, 6, 7]]
    assert only_batch(url, ["targets", "position_ids", "attention_mask", "source"]) == {
        "targets": [[2, 3, X], [5, X, 7]],
        "position_ids": [[0, 1, 2], [0, 1, 0]],
        "attention_mask": [[1, 1, 1], [1, 1, 1]],
        "source": ["web", "web"],
        "use_cache": False,
    }


@pytest.mark.parametrize("side", ["left", "right"])
def test_ragged_rows_are_padded_to_each_batch_and_masked_by_length_not_by_id(tmp_path, side):
    rows, learn = [[9, 2, 9], [4], [5, 6]], [[0, 1, 1], [1], [0, 1]]
    columns = {"input_ids": [np.array(r, np.uint16) for r in rows], "loss_mask": [np.array(r, np.uint8) for r in learn]}
    url = write_dataset(tmp_path, columns, sequence=Sequence("ragged", 8, pad_id=9, padding_side=side))
    first, second = Loader(url, 2, fields=["input_ids", "attention_mask", "loss_mask", "labels"], shuffle=False)

    def padded(value, pad):
        return [pad, pad, value] if side == "left" else [value, pad, pad]

    assert {name: value.tolist() for name, value in first.items()} == {
        "input_ids": [[9, 2, 9], padded(4, 9)],
        "attention_mask": [[1, 1, 1], padded(1, 0)],
        "loss_mask": [[0, 1, 1], padded(1, 0)],
        "labels": [[X, 2, 9], padded(4, X)],
    }
    assert second["labels"].tolist() == [[X, 6]]
    assert set(only_batch(url)) == {"input_ids", "loss_mask", "attention_mask", "labels", "valid"}
    flat = only_batch(url, flatten=True)
    assert (flat["input_ids"], flat["labels"]) == ([[9, 2, 9, 4, 5, 6]], [[X, 2, 9, X, X, 6]])
    assert flat["cu_seq_lens_q"] == [0, 3, 4, 6]


def test_fixed_prompt_slots_carry_no_loss_and_their_hole_closes_when_flattened(tmp_path):
    columns = {"input_ids": ids([1, 2, 0, 3, 4, 0]), "attention_mask": bits("110110")}
    url = write_dataset(tmp_path, columns, sequence=Sequence("pad", 6, prompt_length=3, pad_id=0))
    assert only_batch(url, ["labels"]) == {"labels": [[X, X, X, 3, 4, X]]}
    flat = only_batch(url, ["input_ids", "targets", "position_ids"], flatten=True)
    assert (flat["input_ids"], flat["targets"], flat["position_ids"]) == (
        [[1, 2, 3, 4]],
        [[X, 3, 4, X]],
        [[0, 1, 2, 3]],
    )


def test_a_filler_row_is_a_real_row_with_nothing_to_learn(tmp_path):
    url = write_counting(tmp_path, [1], length=2, first=7)
    batch = only_batch(url, ["input_ids", "labels", "targets", "valid"], rank=1, world_size=2)
    assert batch == {"input_ids": [[7, 7]], "labels": [[X, X]], "targets": [[X, X]], "valid": [False]}


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize(("mode", "group"), [("ragged", 1), ("pad", 1), ("pad", 7)])
def test_a_shuffled_row_keeps_all_its_fields_together_and_kept_batches_stay_intact(tmp_path, mode, group):
    rows = [np.full(1 + row % 300 if mode == "ragged" else 300, row, np.uint16) for row in range(500)]
    columns = {"input_ids": rows if mode == "ragged" else np.array(rows), "word": [f"w{row}" for row in range(500)]}
    url = write_dataset(tmp_path, columns, [210, 290], group, sequence=Sequence(mode, 300, pad_id=999))
    batches = list(Loader(url, 6, fields=["input_ids", "attention_mask", "word", "__index__"], shuffle_buffer=24))
    seen = [each for batch in batches for each in zip(*batch.values(), strict=True)]
    assert sorted(int(number) for *_, number in seen) == list(range(500))
    for tokens, mask, word, number in seen:
        assert (tokens[mask == 1].tolist(), word) == (rows[number].tolist(), f"w{number}")


def test_the_transform_runs_first_and_its_tensors_go_to_the_device(fit):
    def transform(batch):
        return batch["source"], {"total": batch["input_ids"].sum().item(), "ids": [batch["input_ids"]]}

    [(names, rest)] = Loader(fit, 2, fields=["input_ids", "source"], transform=transform, device="meta")
    assert (sorted(names), rest["total"], rest["ids"][0].device.type) == (["code", "web"], 66, "meta")
