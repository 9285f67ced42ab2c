"""Every key of a recipe, with its type and default. docs/recipe.md explains them."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Discriminator, Field, Tag, model_validator

from train_io.store.client import Client
from wdsprep.recipe import checks
from wdsprep.recipe.allow import AllowWord
from wdsprep.recipe.values import (
    MAX_LENGTH,
    TRAIN,
    VALIDATION,
    Count,
    Encoding,
    FieldName,
    Length,
    Overflow,
    Positive,
    SplitName,
    StorageOptions,
    Strings,
    as_list,
    as_number,
    shorthand_for,
)

MAX_REPEAT = 1000
SYSTEM_COLUMNS = ("system", "system_prompt")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True, defer_build=True
    )


class Tokenizer(Section):
    name: str
    revision: str | None = None
    pad_token: str | None = None
    special_tokens: Literal["text", "parse"] = "text"
    chat_template: str | None = None  # The path of a Jinja file.


class Map(Section):
    fn: str  # "file.py:function" or "package.module:function"
    args: dict[str, Any] = {}


class Source(Section):
    files: Strings | None = None
    hf: str | None = None
    shards: Strings | None = None
    tokens: Strings | None = None
    storage_options: StorageOptions = {}

    config: str | None = None
    revision: str | None = None
    split: Strings | None = None

    format: Literal["jsonl", "json", "csv", "tsv", "parquet", "arrow", "text", "file"] | None = None
    encoding: Encoding | None = None
    delimiter: str | None = None
    columns: Strings | None = None  # For a table without a header.
    quoted: bool | None = None  # Whether a table's " marks wrap cells, or are text.
    document: Literal["line", "paragraph", "file"] | None = None  # Default: by the file's name.
    dtype: str | None = None

    map: Annotated[Map, shorthand_for("fn")] | None = None
    clean: Annotated[list[Literal["html", "punctuation_spaces"]], BeforeValidator(as_list)] = []
    text: str | None = None
    pair: str | None = None  # A second text, which the tokenizer joins to the first.
    prompt: str | None = None
    target: str | None = None
    messages: str | Strings | None = None  # The name of the chat column, or of several that are joined.
    system: str | None = None  # The name of the column that holds a chat's system message.
    tools: str | None = None  # The name of the column that lists a chat's tools.
    max_chars: Positive | None = None
    on_error: Literal["fail", "skip"] = "fail"
    into: SplitName = TRAIN
    repeat: Annotated[float, Field(gt=0, le=MAX_REPEAT), BeforeValidator(as_number)] = 1.0

    _patience: float | None = None  # The run's, and no key: it does not change the data.
    # What its readers need to know of its recipe.
    _blob_templates: tuple[str, ...] = ()  # They decide which members of a tar are read as bytes.
    _copied_templates: tuple[str, ...] = ()  # Those of them that take even a text member's bytes, and no path in it.
    _has_sequence: bool = True
    _allow: tuple[str, ...] = ()

    @property
    def allow(self) -> tuple[str, ...]:
        return self._allow

    @property
    def blob_templates(self) -> tuple[str, ...]:
        return self._blob_templates

    @property
    def copied_templates(self) -> tuple[str, ...]:
        return self._copied_templates

    @property
    def reads_blobs(self) -> bool:
        """Whether its rows can be large. A map function gets every member of a tar."""
        return bool(self._blob_templates or (self.shards and self.map))

    @property
    def has_sequence(self) -> bool:
        return self._has_sequence

    @property
    def passes(self) -> int:
        """How often a document of it can be stored, at most."""
        return math.ceil(self.repeat)

    def set_patience(self, seconds: float) -> None:
        self._patience = seconds

    def client(self, url: str) -> Client:
        return Client(url, self.storage_options, self._patience)

    @property
    def templates(self) -> dict[str, str]:
        """The templates of the document itself, by recipe key. A row without a sequence need have no text."""
        if self.prompt is not None and self.target is not None:
            return {"prompt": self.prompt, "target": self.target}
        if self.messages or self.tokens or (self.text is None and not self._has_sequence):
            return {}
        pair = {} if self.pair is None else {"pair": self.pair}
        return {"text": "{text}" if self.text is None else self.text} | pair

    @property
    def message_columns(self) -> list[str]:
        return [self.messages] if self.messages and isinstance(self.messages, str) else list(self.messages or [])

    @property
    def unread_chat_columns(self) -> dict[str, str]:
        """The usual names of columns that belong to a chat, each with the key that would read it and is not set."""
        usual = dict.fromkeys(SYSTEM_COLUMNS, "system") | {"tools": "tools"}
        return {column: key for column, key in usual.items() if self.messages and not getattr(self, key)}

    def _given(self, *keys: str) -> list[str]:
        return [key for key in keys if getattr(self, key) != Source.model_fields[key].default]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(kinds := self._given("files", "hf", "shards", "tokens")) != 1:
            raise ValueError(f"give one of files, hf, shards and tokens, not {' and '.join(kinds) or 'none'}")
        if (self.prompt is None) != (self.target is None):
            raise ValueError("prompt and target go together; give both")
        if len(documents := self._given("text", "prompt", "messages")) > 1:
            raise ValueError(f"it has both {' and '.join(documents)}; keep one")
        if self.pair is not None and (others := self._given("prompt", "messages", "tokens")):
            raise ValueError(f"pair is a second text, and cannot go with {others[0]}; remove one")
        for needed, keys in {
            "hf": ("config", "revision", "split"),
            "tokens": ("dtype",),
            "messages": ("tools", "system"),
        }.items():
            if getattr(self, needed) is None and (stray := self._given(*keys)):
                raise ValueError(f"{stray[0]} belongs to a source with {needed}; remove it")
        if self.format == "file" and not self.files:
            raise ValueError("format: file makes a row of each of its files, so name them in files")
        for_text = ("format", "encoding", "delimiter", "columns", "quoted", "document", "map", "clean", "max_chars")
        if self.tokens and (stray := documents + self._given(*for_text)):
            raise ValueError(f"token files hold no text, so {stray[0]} cannot apply; remove it")
        if self.columns and len({name.strip().casefold() for name in self.columns} - {""}) < len(self.columns):
            raise ValueError("columns has an empty name, or one name twice; give each column its own")
        if self.max_chars and (self.prompt is not None or self.messages):
            raise ValueError("max_chars cuts a plain text, not a prompt and target or a chat; remove it")
        if self.repeat != 1 and self.into != TRAIN:
            raise ValueError(f"repeat is for training, and this source goes into {self.into}; remove it, or use limit")
        return self


class Similarity(Section):
    of: Annotated[list[str], Field(min_length=2, max_length=2)]  # Two names in `embed`.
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
