"""Records in their final order to the stored fields of rows."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from train_io.format.manifest import Sequence
from wdsprep.arrays import Ragged, Table


def packed_rows(records: Table, skip: int, count: int, sequence: Sequence) -> Table:
    """`count` rows of the records' stream of tokens, from its token `skip`."""
    ids, length = records["ids"], sequence.length
    end = skip + count * length + sequence.targets

    def windows(values: np.ndarray) -> np.ndarray:
        return sliding_window_view(values[skip:end], length + sequence.targets)[::length]

    starts = np.zeros(len(ids.values), bool)
    starts[ids.offsets[:-1][records["first"]]] = True
    owners = np.searchsorted(ids.offsets, skip + length * np.arange(count), "right") - 1
    rows = Table(input_ids=windows(ids.values), document_starts=np.packbits(windows(starts), axis=1))
    rows["source"] = records["source"][owners]
    if "loss" in records:
        rows["loss_mask"] = windows(records["loss"].values)
    return rows


def single_rows(records: Table, sequence: Sequence) -> Table:
    """A row for each record."""
    rows = Table({name.rpartition(".")[2]: column for name, column in records.items() if "." in name})
    rows["source"] = records["source"]
    per_token = {"input_ids": "ids", "loss_mask": "loss", "document_starts": "starts"}
    columns: dict[str, Ragged] = {field: records[name] for field, name in per_token.items() if name in records}
    if sequence.mode == "ragged":
        rows.update(columns)
        return rows

    sizes = records["ids"].lengths
    if slots := sequence.prompt_length:
        prompt = rows["prompt_token_len"] = records["prompt_size"]
        target = rows["target_token_len"] = sizes - prompt
        mask = np.hstack([_mask(prompt, slots, sequence), _mask(target, sequence.length - slots, sequence)])
    else:
        mask = _mask(sizes, sequence.length, sequence)
    rows["attention_mask"] = mask.view(np.uint8)
    for field, column in columns.items():
        rows[field] = np.full(mask.shape, sequence.pad_id if field == "input_ids" else 0, column.values.dtype)
        rows[field][mask] = column.values
    if "document_starts" in rows:
        rows["document_starts"] = np.packbits(rows["document_starts"], axis=1)
    return rows


def _mask(sizes: np.ndarray, width: int, sequence: Sequence) -> np.ndarray:
    slots = np.arange(width, dtype=np.int32)
    return (slots[::-1] if sequence.padding_side == "left" else slots) < sizes.astype(np.int32)[:, None]
