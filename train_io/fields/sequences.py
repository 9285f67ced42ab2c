"""Which fields belong to which of a row's sequences of tokens: the main one, or a kept one."""

from collections.abc import Collection
from typing import NamedTuple

from train_io.fields.tokens import DERIVED_FIELDS
from train_io.format.manifest import Sequence, kept_member
from train_io.reading.codecs import Codec

MAIN = "input_ids"  # A sequence is known by the field of its ids.


class PerTokenField(NamedTuple):
    """For `rejected_labels`: it is what `labels` is to the main sequence, for the sequence `rejected`."""

    main_name: str
    sequence_name: str
    sequence: Sequence


def token_fields_of(codec: Codec) -> dict[str, PerTokenField]:
    """Of every field that has a value for each token."""
    token_fields = {}
    if codec.sequence is not None:
        own = [MAIN, *DERIVED_FIELDS, *(name for name in codec.per_token_fields if name in codec.stored)]
        token_fields = {name: PerTokenField(name, MAIN, codec.sequence) for name in own}
    if "labels" in codec.stored:  # A kept field replaces the derived one.
        token_fields.pop("labels", None)
    for name, sequence in codec.kept_sequences.items():
        masks = ["loss_mask"] if kept_member(name, "loss_mask") in codec.stored else []
        for main_name in (MAIN, "attention_mask", "labels", *masks):
            token_fields[kept_member(name, main_name)] = PerTokenField(main_name, name, sequence)
    if "labels" in codec.kept_sequences:
        token_fields["labels"] = token_fields.pop(kept_member("labels", "labels"))
    return token_fields


def default_kept_fields(kept_sequences: Collection[str]) -> list[str]:
    """Kept labels come alone, so that a model can take the whole batch."""
    return [
        kept_member(name, main_name)
        for name in kept_sequences
        for main_name in ((MAIN,) if name == "labels" else (MAIN, "attention_mask", "labels"))
    ]


def stored_name(sequence_name: str, main_name: str) -> str:
    return main_name if sequence_name == MAIN else kept_member(sequence_name, main_name)
