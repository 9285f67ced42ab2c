"""The kinds of value that a recipe's keys take: sections, counts, names, lists and their short forms."""

import codecs
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

TRAIN, VALIDATION = "train", "validation"
MAX_LENGTH = 1 << 24  # Of a sequence.
RESERVED_FIELDS = {
    *("input_ids", "attention_mask", "loss_mask", "document_starts", "prompt_token_len", "target_token_len"),
    *("targets", "position_ids", "valid", "source"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
}


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True, defer_build=True
    )


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def as_number(value: Any) -> Any:
    """Take 1e6 for a million, and refuse true for 1."""
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return float(value) if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d{1,2}", value) else value


def _split_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_]{1,40}", name) or name == "all":  # datasets reserves "all".
        raise ValueError("a split's name is up to 40 letters, digits and _, and is not 'all'")
    return name


def field_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name):  # WebDataset lower-cases names and splits them at dots.
        raise ValueError("a field's name is up to 40 lower-case letters, digits and _, starting with a letter")
    if name in RESERVED_FIELDS:
        raise ValueError("the loader has a field of that name; choose another")
    return name


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError("it is no encoding that Python knows; try utf-8, utf-16, cp1252 or latin-1") from None
    return codecs.lookup(name).name


def is_shorthand(value: Any) -> bool:
    """Whether it stands for a section's first key: a name, or an object such as a function."""
    return not (value is None or isinstance(value, dict | list | int | float | Section))


def shorthand_for(key: str) -> BeforeValidator:
    return BeforeValidator(lambda value: {key: value} if is_shorthand(value) else value)


Count = Annotated[int, Field(ge=0, lt=1 << 62), BeforeValidator(as_number)]
Positive = Annotated[int, Field(ge=1, lt=1 << 62), BeforeValidator(as_number)]
Length = Annotated[Positive, Field(le=MAX_LENGTH)]
Strings = Annotated[list[str], Field(min_length=1), BeforeValidator(as_list)]
SplitName = Annotated[str, AfterValidator(_split_name)]
FieldName = Annotated[str, AfterValidator(field_name)]
Encoding = Annotated[str, AfterValidator(_encoding)]
Overflow = Literal["truncate", "drop"]
OnError = Literal["fail", "skip"]
StorageOptions = Annotated[dict[str, Any], Field(exclude=True, repr=False)]  # They can hold keys.
