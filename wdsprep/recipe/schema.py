"""The keys of a recipe, with their types and defaults. docs/recipe.md explains them, and source.py has a source's."""

from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BeforeValidator, ByteSize, Discriminator, Field, Tag, model_validator

from wdsprep.recipe import checks
from wdsprep.recipe.allow import AllowWord
from wdsprep.recipe.objects import TokenizerName
from wdsprep.recipe.source import Source
from wdsprep.recipe.values import (
    MAX_LENGTH,
    TRAIN,
    VALIDATION,
    Count,
    FieldName,
    Length,
    Overflow,
    Positive,
    Section,
    SplitName,
    StorageOptions,
    as_list,
    as_number,
    shorthand_for,
)

_CAPTION_NAMES = ("txt", "text", "caption", "prompt", "question", "answer", "messages", "conversations")


def is_caption(name: str, template: str) -> bool:
    """Whether a kept text, by its name or its column's, is what a row says, and not where it is from."""
    return name in _CAPTION_NAMES or any(f"{{{column}}}" in template for column in _CAPTION_NAMES)


class Tokenizer(Section):
    name: TokenizerName
    revision: str | None = None
    pad_token: str | None = None
    special_tokens: Literal["text", "parse"] = "text"
    chat_template: str | None = None  # The path of a Jinja file.

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.revision and not isinstance(self.name, str):
            raise ValueError("an object has no revision; give that to from_pretrained")
        return self


class Similarity(Section):
    of: Annotated[list[str], Field(min_length=2, max_length=2)]  # Two names in `embed`, or a base's.
    min: Annotated[float, Field(ge=-1, le=1)]


class Filter(Section):
    min_chars: Count = 0
    vocab_size: Positive | None = None
    similarity: Similarity | None = None


class Dedup(Section):
    near: Annotated[float, Field(ge=0.5, le=1), BeforeValidator(as_number)] | None = None  # A Jaccard similarity.
    against: Annotated[list[str], Field(max_length=10_000), BeforeValidator(as_list)] = []  # Finished datasets.


def _form_of(value: Any) -> str:
    return "[keys]" if isinstance(value, dict | Dedup) else "[flag]"


FlagOrDedup = Annotated[Annotated[bool, Tag("[flag]")] | Annotated[Dedup, Tag("[keys]")], Discriminator(_form_of)]


class SequenceSection(Section):
    mode: Literal["pad", "ragged", "pack", "fit"]
    length: Length
    overflow: Overflow = "truncate"
    targets: bool = False
    eos: bool | None = None
    prompt_length: Positive | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.targets and self.mode != "pack":
            raise ValueError("targets: true needs mode: pack. In other modes, ask the loader for the field targets")
        if self.overflow == "drop" and self.mode == "pack":
            raise ValueError("nothing overflows in mode: pack; remove overflow")
        if self.prompt_length and (self.mode != "pad" or self.prompt_length >= self.length):
            raise ValueError("prompt_length needs mode: pad and a greater length, which also holds the target")
        return self


class Embed(Section):
    model: str
    revision: str | None = None
    text: str | None = None  # Default: the document itself.
    image: str | None = None  # In place of a text.
    overflow: Overflow = "truncate"
    normalize: bool = False
    dtype: Literal["float32", "float16"] = "float32"  # Of the stored vectors.
    precision: Literal["float32", "half"] = "float32"  # Of the model's arithmetic.

    @property
    def template(self) -> str | None:
        return self.text if self.image is None else self.image

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.image is not None and (self.text is not None or self.overflow == "drop"):
            raise ValueError(f"an image has no {'overflow' if self.text is None else 'text'}; remove one of the two")
        return self


class KeptSection(Section):
    """An entry of `keep`. Each kind of field has a subclass, whose first key names the kind and holds the template."""

    may_be_blank: ClassVar[bool] = True  # Otherwise a row without a value is dropped, as one without a text is.
    may_be_labels: ClassVar[bool] = False
    is_cleaned: ClassVar[bool] = True  # Whether the source's `clean` applies to its values.
    may_be_grouped: ClassVar[bool] = True  # Whether one member can hold the values of several rows.
    holds_blobs: ClassVar[bool] = False
    holds_images: ClassVar[bool] = False
    holds_numbers: ClassVar[bool] = False  # For blobs.
    copies_members: ClassVar[bool] = False  # Whether a tar's text member is itself the blob, and holds no path.
    holds_tokens: ClassVar[bool] = False

    @classmethod
    def kind(cls) -> str:
        return next(iter(cls.model_fields))

    @property
    def template(self) -> str:
        return getattr(self, self.kind())

    def templates(self, key: str) -> dict[str, str]:
        """By their own keys, which start with the field's."""
        return {key: self.template}

    @property
    def message_columns(self) -> list[str]:
        """Those of its chat, if it is one."""
        return []


class KeptText(KeptSection):
    text: str

    @pydantic.model_serializer
    def _as_template(self) -> str:
        return self.text


def _kept(entry: Any, info: pydantic.ValidationInfo) -> KeptSection:
    """The context lists the sections of all kinds."""
    if not isinstance(entry, dict):
        return KeptText(text=entry)
    sections = {section.kind(): section for section in info.context or [KeptText]}
    kind = next((key for key in entry if key in sections), None)
    if kind is None:
        raise ValueError(f"it must be a template, or have one of the keys {', '.join(sections)}")
    if strays := [key for key in entry if key not in sections[kind].model_fields]:
        raise ValueError(f"{strays[0]} is not a key. The keys are {', '.join(sections[kind].model_fields)}")
    return sections[kind].model_validate(entry)


class OutputSection(Section):
    url: str | None = None
    shard_size: Annotated[ByteSize, Field(ge=1, le=5 * 10**9), BeforeValidator(as_number)] = ByteSize(256 * 10**6)
    group: Positive = 1
    storage_options: StorageOptions = {}


class Recipe(Section):
    tokenizer: Annotated[Tokenizer, shorthand_for("name")] | None = None
    sources: Annotated[dict[str, Source], Field(min_length=1, max_length=1 << 16)]
    filter: Filter = Filter()
    dedup: FlagOrDedup = False
    decontaminate: Annotated[list[SplitName], BeforeValidator(as_list)] = []
    holdout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    limit: dict[SplitName, Positive] = {}
    sequence: SequenceSection | None = None
    embed: dict[FieldName, Annotated[Embed, shorthand_for("model")]] = {}
    keep: dict[FieldName, Annotated[pydantic.SerializeAsAny[KeptSection], BeforeValidator(_kept)]] = {}
    shuffle: bool | list[SplitName] = True  # Or the splits to shuffle.
    seed: Count = 0
    allow: Annotated[list[AllowWord], BeforeValidator(as_list)] = []
    output: Annotated[OutputSection, shorthand_for("url")] = OutputSection()

    def splits_of(self, source: Source) -> list[str]:
        return [TRAIN, VALIDATION] if self.holdout and source.into == TRAIN else [source.into]

    @property
    def splits(self) -> list[str]:
        return list(dict.fromkeys(split for source in self.sources.values() for split in self.splits_of(source)))

    @property
    def sequence_settings(self) -> SequenceSection:
        """Without a main sequence, a record is a row, and any kept sequences are stored at their own lengths."""
        return self.sequence or SequenceSection(mode="ragged", length=MAX_LENGTH)

    @property
    def parses_specials(self) -> bool:
        return self.tokenizer is not None and self.tokenizer.special_tokens == "parse"

    @property
    def needs_digests(self) -> bool:
        return bool(self.dedup) or self.holdout > 0

    @property
    def near(self) -> float | None:
        return self.dedup.near if isinstance(self.dedup, Dedup) else None

    @property
    def against(self) -> list[str]:
        return self.dedup.against if isinstance(self.dedup, Dedup) else []

    def removes_from_train(self, split: str) -> bool:
        """Whether any document of that split can make one be dropped from training."""
        return split != TRAIN and (bool(self.dedup) or split in self.decontaminate)

    def shuffles(self, split: str) -> bool:
        return self.shuffle if isinstance(self.shuffle, bool) else split in self.shuffle

    def templates_of(self, source: Source) -> dict[str, str]:
        """Every template that a source's rows fill: its own, "embed.NAME", and those that start with "keep.NAME"."""
        templates = source.templates
        for name, embed in self.embed.items():
            templates |= {} if embed.template is None else {f"embed.{name}": embed.template}
        for name, entry in self.keep.items():
            templates |= entry.templates(f"keep.{name}")
        return templates

    @property
    def blob_templates(self) -> dict[str, str]:
        """Those of them that give images, arrays or bytes."""
        templates = {f"keep.{name}": entry.template for name, entry in self.keep.items() if entry.holds_blobs}
        return templates | {f"embed.{name}": each.image for name, each in self.embed.items() if each.image is not None}

    @property
    def image_keys(self) -> list[str]:
        """The keys of those that give images. The first is the row's own."""
        others = {f"keep.{name}" for name, entry in self.keep.items() if not entry.holds_images}
        return [key for key in self.blob_templates if key not in others]

    @property
    def caption_keys(self) -> list[str]:
        texts = {name: entry.text for name, entry in self.keep.items() if isinstance(entry, KeptText)}
        return [f"keep.{name}" for name in sorted(texts) if is_caption(name, texts[name])]

    @property
    def kept_chats(self) -> dict[str, list[str]]:
        """The columns of each, by its key."""
        return {f"keep.{name}": entry.message_columns for name, entry in self.keep.items() if entry.message_columns}

    @property
    def has_kept_tokens(self) -> bool:
        return any(entry.holds_tokens for entry in self.keep.values())

    @property
    def has_maps(self) -> bool:
        return any(source.map for source in self.sources.values())

    @property
    def has_pairs(self) -> bool:
        return any(source.pair is not None for source in self.sources.values())

    @property
    def has_chats(self) -> bool:
        return bool(self.kept_chats) or any(source.messages for source in self.sources.values())

    @model_validator(mode="after")
    def _inform_sources_and_check(self) -> Self:
        for source in self.sources.values():
            source._blob_templates = tuple(self.blob_templates.values())
            source._copied_templates = tuple(entry.template for entry in self.keep.values() if entry.copies_members)
            source._has_sequence, source._allow = self.sequence is not None, tuple(self.allow)
        checks.check_sections_agree(self)
        return self
