"""Where the bytes of a sample lie in a shard that wdsprep wrote.

A sample is one USTAR member for each of the manifest's fields, in their order: a header, the content, and zeros up to
a multiple of 512. An array's content is a .npy header of exactly 128 bytes and then its little-endian values.
"""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from train_io.format.manifest import Field

TAR_BLOCK = 512
TAR_END = 2 * TAR_BLOCK
NPY_HEADER = 128
KEY_DIGITS = 12
# Decoders go by an image's content.
_EXTENSIONS = {"text": "txt", "image": "jpg", "images": "tar", "bfloat16": "bfloat16.npy"}
_STOCK_NAMES = {"text": ("txt", "json"), "image": ("jpg", "jpeg", "png", "webp")}


def row_key(split: str, row: int) -> str:
    """The key of a row. A group is stored under the key of its first row."""
    return f"{split}_{row:0{KEY_DIGITS}d}"


def with_stock_name(field: Field) -> Field:
    """The same field, marked if its name is a suffix under which stock webdataset expects such a value."""
    if field.is_array:
        is_class = field.name == "cls" and "int" in field.dtype and not field.shape
        return replace(field, has_stock_name=is_class or (field.name == "npy" and field.dtype != "bfloat16"))
    return replace(field, has_stock_name=field.dtype == "bytes" or field.name in _STOCK_NAMES.get(field.dtype, ()))


def member_suffix(field: Field, group: int) -> str:
    """What follows "KEY." in a member's name. A group of texts is a JSON list."""
    if field.has_stock_name:
        return field.name
    extension = "json" if field.dtype == "text" and group > 1 else _EXTENSIONS.get(field.dtype, "npy")
    return f"{field.name}.{extension}"


def member_size(content_size: Any) -> Any:
    """The bytes that a member takes in the tar, for one size or an array of them."""
    return TAR_BLOCK + (content_size + TAR_BLOCK - 1) // TAR_BLOCK * TAR_BLOCK


def fixed_layout(fields: Sequence[Field], rows: int) -> tuple[list[int], int]:
    """For a sample of `rows` rows of fixed fields: the offset of each member's tar header, and the sample's size."""
    offsets, size = [], 0
    for field in fields:
        offsets.append(size)
        size += member_size(NPY_HEADER + rows * field.row_bytes)
    return offsets, size
