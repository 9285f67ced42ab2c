"""Samples in tars that another tool wrote, as the loader reads them: by their offsets."""

import io
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from train_io.errors import DatasetError
from train_io.format.tars import TarMember, TarReader


def whole_members(tar: TarReader, place: str, *, hidden: bool = False) -> Iterator[TarMember]:
    """The tar's members, each of which must have its bytes in one piece after its header."""
    for member in tar.members():
        name = member.header.name
        if member.is_hidden and not hidden:
            continue
        if not member.header.isreg():
            raise DatasetError(
                f"{place}: {name!r} is a link, so its sample has no data. "
                "Make the tar again with `tar --dereference --hard-dereference`."
            )
        if member.header.issparse():
            raise DatasetError(f"{place}: {name!r} is stored sparse. Make the tar again without --sparse.")
        yield member


def parse_samples(data: bytes, place: str, *, hidden: bool = False) -> list[dict[str, Any]]:
    """The samples in a range of a tar: each has its `__key__`, and the bytes of its members by suffix."""
    samples: list[dict[str, Any]] = []
    for key, suffix, header in whole_members(TarReader(io.BytesIO(data), place), place, hidden=hidden):
        if not samples or samples[-1]["__key__"] != key:
            samples.append({"__key__": key})
        samples[-1].setdefault(suffix, data[header.offset_data : header.offset_data + header.size])
    return samples


def field_names(suffixes: Collection[str]) -> dict[str, str]:
    """Each suffix under its field's name. KEY.ids.npy is the field ids, as in our own shards, unless that is taken."""
    taken = {"valid", *suffixes}
    return {suffix if (short := suffix.removesuffix(".npy")) in taken else short: suffix for suffix in suffixes}


def is_array_member(suffix: str) -> bool:
    return suffix == "npy" or suffix.endswith(".npy")


def decode_member(sample: dict[str, Any], suffix: str) -> np.ndarray | bytes:
    """An array for a .npy member, and the bytes of any other."""
    if not is_array_member(suffix):
        return sample[suffix]
    try:
        return np.lib.format.read_array(io.BytesIO(sample[suffix]), allow_pickle=False)
    except Exception as error:  # NumPy parses the header as Python, which can fail in many ways.
        raise DatasetError(
            f"{sample['__key__']}.{suffix} in {sample['__url__']} is not a plain NumPy array: {error}. "
            "Leave it out of `fields`, or store it again without pickling."
        ) from error
