"""Derived fields: on the host against a few plain lines, and on a device against the host."""

import numpy as np
import pytest
import torch
import webdataset

import wdsprep
from tests.support.gpu import DEVICES, needs_gpu
from tests.support.shards import write_dataset
from train_io import Loader
from train_io.fields import widening
from train_io.format.manifest import Sequence

X, ROWS = -100, 43
TRAINING = ["input_ids", "labels", "position_ids"]
SEQUENCES = {
    "pack": Sequence("pack", 16),
    "pack-odd": Sequence("pack", 13),
    "pack-targets": Sequence("pack", 16, targets=True),
    "fit": Sequence("fit", 16, pad_id=0),
    "fit-targets": Sequence("fit", 15, targets=True, pad_id=0),
    "pad": Sequence("pad", 9, pad_id=0),
    "pad-left": Sequence("pad", 9, pad_id=0, padding_side="left"),
    "pad-prompt-targets": Sequence("pad", 9, targets=True, prompt_length=3, pad_id=0),
    "ragged": Sequence("ragged", 9, pad_id=7),
    "ragged-left": Sequence("ragged", 9, pad_id=7, padding_side="left"),
}


def random_dataset(folder, sequence, dtype=np.uint16, has_loss_mask=False):
    """Its ids use the type's top bit. Only a `fit` row always has a token."""
    random, width = np.random.default_rng(0), sequence.length + (1 if sequence.targets else 0)
    columns = {"input_ids": random.integers(0, np.iinfo(dtype).max, (ROWS, width), dtype, endpoint=True)}
    if has_loss_mask:
        columns["loss_mask"] = random.integers(0, 2, (ROWS, width), np.uint8)
    lengths = random.integers(1 if sequence.mode == "fit" else 0, width + 1, ROWS)
    real = np.arange(width) < lengths[:, None] if sequence.mode != "pack" else np.ones((ROWS, width), bool)
    if sequence.mode == "ragged":
        columns = {name: [row[:n] for row, n in zip(rows, lengths, strict=True)] for name, rows in columns.items()}
    elif sequence.mode != "pack":
        columns["attention_mask"] = (real[:, ::-1] if sequence.padding_side == "left" else real).astype(np.uint8)
    if sequence.mode in ("pack", "fit"):
        columns["document_starts"] = np.packbits(real & (random.random((ROWS, width)) < 0.3), axis=1)
    columns |= {"clip": random.random((ROWS, 3)).astype(np.float16), "count": np.arange(ROWS, dtype=np.int32)}
    columns["word"] = [f"w{row}" for row in range(ROWS)]
    return write_dataset(folder, columns, [20, ROWS - 20], sequence=sequence), columns


def requests(has_loss_mask):
    tokens = [*TRAINING, "targets", *(["loss_mask"] if has_loss_mask else [])]
    others = ["clip", "count", "word", "valid", "__key__", "__index__"]
    yield {"fields": [*tokens, "attention_mask", *others], "attend_across": True}
    yield {"fields": ["targets", "labels", "valid", "__index__"]}
    yield {"fields": [*tokens, *others], "flatten": True}


def epoch_and_filler(url, **settings):
    """The second of two ranks' batches; and the one that it gets when a single row is left."""
    loader = Loader(url, 3, rank=1, world_size=2, **settings)
    batches = list(loader)
    loader.load_state_dict(loader.state_dict() | {"rows": ROWS - 1})
    return [*batches, *loader]


def plain_row(columns, row, is_valid, sequence, restart):
    """Each slot of a row that has one shape, as a dict of its fields."""
    ids = columns["input_ids"][row].tolist()
    real, learnt = (
        columns[name][row] if name in columns else [1] * len(ids) for name in ("attention_mask", "loss_mask")
    )
    is_packed, slots, position = "document_starts" in columns, [], -1
    for slot, token in enumerate(ids):
        is_start = is_packed and (slot == 0 or np.unpackbits(columns["document_starts"][row])[slot])
        position = 0 if is_start else position + (1 if is_packed or real[slot] else 0)
        has_loss = is_valid and real[slot] and learnt[slot]
        has_label = has_loss and slot >= (sequence.prompt_length or 0) and not (restart and is_start)
        slots.append({"input_ids": token, "attention_mask": int(real[slot]), "loss_mask": int(has_loss)})
        slots[-1] |= {"labels": token if has_label else X, "position_ids": max(position, 0)}
    return with_targets(slots)[: sequence.length]


def with_targets(slots):
    following = [slot["labels"] for slot in slots[1:]] + [X]
    return [slot | {"targets": label} for slot, label in zip(slots, following, strict=False)]


def plain_flattened(rows, sequence):
    slots = [slot for row in rows for slot in row if slot["attention_mask"]]
    slots = [slot | {"labels": X} if slot["position_ids"] == 0 else slot for slot in slots]
    return slots if sequence.targets else with_targets(slots)


@pytest.mark.parametrize("as_if_long", [False, True])
@pytest.mark.parametrize("has_loss_mask", [False, True])
@pytest.mark.parametrize("kind", [kind for kind in SEQUENCES if "ragged" not in kind])
def test_every_token_field_is_what_a_plain_loop_gives(tmp_path, monkeypatch, kind, has_loss_mask, as_if_long):
    monkeypatch.setattr(widening, "WIDENED_AT_ONCE", 1 if as_if_long else 100)  # One batch, or several.
    sequence = SEQUENCES[kind]
    url, columns = random_dataset(tmp_path, sequence, np.uint32 if has_loss_mask else np.uint16, has_loss_mask)
    for request in requests(has_loss_mask):
        batches = epoch_and_filler(url, **request)
        assert len(batches) == 9 and batches[-1]["valid"].tolist() == [False]
        for batch in batches:
            numbers = zip(batch["__index__"].tolist(), batch["valid"].tolist(), strict=True)
            rows = [plain_row(columns, row, is_valid, sequence, "position_ids" in batch) for row, is_valid in numbers]
            names = rows[0][0].keys() & batch.keys()
            if "flatten" in request:
                rows = [plain_flattened(rows, sequence)]
                edges = [number for number, slot in enumerate(rows[0]) if slot["position_ids"] == 0] + [len(rows[0])]
                assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == edges
                assert batch["max_length_q"] == batch["max_length_k"] == max(np.diff(edges), default=0)
            for name in names:
                assert batch[name].tolist() == [[slot[name] for slot in row] for row in rows], name


@pytest.mark.parametrize("length", [16_384, 40_000, 70_000])
def test_positions_count_on_beyond_16_bits(tmp_path, length):
    url = write_dataset(tmp_path, {"input_ids": np.ones((3, length), np.uint16)}, sequence=Sequence("pack", length))
    [batch] = Loader(url, 3, fields=["position_ids"])
    assert torch.equal(batch["position_ids"], torch.arange(length).expand(3, -1))


def assert_same_batches(found, expected, target):
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected, strict=True):
        assert list(ours) == list(theirs)
        for name, value in ours.items():
            if not torch.is_tensor(value):
                assert value == theirs[name]
                continue
            assert (value.device.type, value.dtype, value.shape) == (target, theirs[name].dtype, theirs[name].shape)
            assert value.is_contiguous() and (value.is_meta or torch.equal(value.cpu(), theirs[name])), name


@pytest.mark.parametrize("target", ["meta", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("kind", ["fit", "ragged"])
def test_a_device_gets_the_batches_that_the_host_makes(tmp_path, target, kind):
    url, _ = random_dataset(tmp_path, SEQUENCES[kind], has_loss_mask=True)
    for request in requests(has_loss_mask=True):
        assert_same_batches(epoch_and_filler(url, device=target, **request), epoch_and_filler(url, **request), target)


@pytest.mark.parametrize("target", DEVICES)
def test_another_tools_arrays_reach_the_device_stacked_or_in_lists(tmp_path, target):
    with webdataset.TarWriter(str(tmp_path / "train-0.tar")) as sink:
        for row in range(5):
            arrays = {"even.npy": np.full(2, 60_000 + row, np.uint16), "uneven.npy": np.arange(row + 1.0)}
            sink.write({"__key__": str(row), "txt": f"w{row}", **arrays})
    wdsprep.index(f"{tmp_path}/*.tar", str(tmp_path))
    [batch] = Loader(tmp_path, 5, shuffle=False, device=target)
    assert {value.device.type for value in (batch["even"], *batch["uneven"])} == {target}
    assert batch["even"].tolist() == [[60_000 + row] * 2 for row in range(5)]
    assert [row.tolist() for row in batch["uneven"]] == [list(range(row + 1)) for row in range(5)]


@pytest.fixture
def packed(tmp_path):
    return random_dataset(tmp_path, SEQUENCES["pack"])[0]


@pytest.mark.parametrize("target", [None, *DEVICES])
@pytest.mark.parametrize("flatten", [False, True])
def test_changing_a_field_touches_no_other_field_batch_or_backward_pass(packed, target, flatten):
    expected = list(Loader(packed, 4, fields=TRAINING, flatten=flatten))
    first, second, *_ = Loader(packed, 4, fields=TRAINING, flatten=flatten, device=target)
    weight = torch.ones((), dtype=torch.float64, device=target, requires_grad=True)
    loss = (weight * first["input_ids"]).sum()
    second["input_ids"].zero_()
    loss.backward()
    assert weight.grad.item() == expected[0]["input_ids"].sum().item()
    assert torch.equal(second["labels"].cpu(), expected[1]["labels"])


@pytest.mark.parametrize("keyword", ["transform", "sample_transform"])
def test_a_transform_sees_finished_values_on_the_host_whatever_the_device(packed, keyword):
    seen = []

    def note(values):
        seen.extend((values[name].device.type, values[name].dtype) for name in TRAINING)
        return values

    found = list(Loader(packed, 4, fields=TRAINING, device="meta", **{keyword: note}))
    assert set(seen) == {("cpu", torch.int64)}
    assert_same_batches(found, list(Loader(packed, 4, fields=TRAINING)), "meta")


def test_the_pipeline_gives_batches_on_the_host_whatever_the_device(packed):
    assert_same_batches(list(Loader(packed, 4, device="meta").pipeline()), list(Loader(packed, 4)), "cpu")


@needs_gpu
@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("flatten", [False, True])
def test_behind_a_busy_gpu_the_loader_never_waits_and_reuses_no_pinned_memory_too_soon(packed, flatten):
    settings = {"fields": TRAINING, "flatten": flatten, "shuffle_buffer": 4}
    list(Loader(packed, 4, device="cuda", **settings))  # Loading a kernel may wait for the GPU.
    stream = torch.cuda.Stream()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**9)  # Every copy is still queued when the next block of pinned memory is filled.
            found = list(Loader(packed, 4, device="cuda", **settings))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    assert_same_batches(found, list(Loader(packed, 4, **settings)), "cuda")
