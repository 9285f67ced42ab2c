"""Fields: how a document's values become what a row stores. CONTRIBUTING.md says how to add a kind."""

from wdsprep.fields.array import ArrayField
from wdsprep.fields.bytes import BytesField
from wdsprep.fields.image import ImageField
from wdsprep.fields.images import ImagesField
from wdsprep.fields.kind import KeptField
from wdsprep.fields.number import NumberField
from wdsprep.fields.sequence import SequenceField
from wdsprep.fields.text import TextField

KEPT_KINDS: list[type[KeptField]] = [
    TextField,
    NumberField,
    SequenceField,
    ImageField,
    ImagesField,
    ArrayField,
    BytesField,
]


def kept_kind(entry: object) -> type[KeptField]:
    """The kind that an entry of `keep` asks for, as a manifest records it. A template alone is text."""
    keys = entry if isinstance(entry, dict) else {}
    return next((kind for kind in KEPT_KINDS if kind.Settings.kind() in keys), TextField)
