"""Every key of a recipe, with its type and default. docs/recipe.md explains them."""

import codecs
import re
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, model_validator

from train_io.client import Client

TRAIN, VALIDATION = "train", "validation"
RESERVED_FIELDS = {
    *("input_ids", "attention_mask", "loss_mask", "document_starts", "prompt_token_len", "target_token_len"),
    *("labels", "targets", "position_ids", "valid", "source"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _whole(value: Any) -> Any:
    """Take 1e6 for a million, and refuse true for 1."""
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return float(value) if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d{1,2}", value) else value


def _split_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_]{1,40}", name) or name == "all":  # datasets reserves "all".
        raise ValueError("a split's name is up to 40 letters, digits and _, and is not 'all'")
    return name


def _field_name(name: str) -> str:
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


def _shorthand(key: str) -> BeforeValidator:
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


Count = Annotated[int, Field(ge=0, lt=1 << 62), BeforeValidator(_whole)]
Positive = Annotated[int, Field(ge=1, lt=1 << 62), BeforeValidator(_whole)]
Strings = Annotated[list[str], Field(min_length=1), BeforeValidator(_listed)]
SplitName = Annotated[str, AfterValidator(_split_name)]
FieldName = Annotated[str, AfterValidator(_field_name)]
Overflow = Literal["truncate", "drop"]
StorageOptions = Annotated[dict[str, Any], Field(exclude=True, repr=False)]  # They can hold keys.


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

    format: Literal["jsonl", "json", "csv", "tsv", "parquet", "arrow", "text"] | None = None
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    delimiter: str | None = None
    columns: Strings | None = None  # For a table without a header.
    quoted: bool | None = None  # Whether a table's " marks wrap cells, or are text.
    document: Literal["line", "paragraph", "file"] = "line"
    dtype: str | None = None

    map: Annotated[Map, _shorthand("fn")] | None = None
    clean: Annotated[list[Literal["html", "punctuation_spaces"]], BeforeValidator(_listed)] = []
    text: str | None = None
    prompt: str | None = None
    target: str | None = None
    messages: str | Strings | None = None  # The name of the chat column, or of several that are joined.
    system: str | None = None  # The name of the column that holds a chat's system message.
    tools: str | None = None  # The name of the column that lists a chat's tools.
    max_chars: Positive | None = None
    on_error: Literal["fail", "skip"] = "fail"
    into: SplitName = TRAIN

    _patience: float | None = None  # The run's, and no key: it does not change the data.

    def set_patience(self, seconds: float) -> None:
        self._patience = seconds

    def client(self, url: str) -> Client:
        return Client(url, self.storage_options, self._patience)

    @property
    def templates(self) -> dict[str, str]:
        """The templates of the document itself, by recipe key."""
        if self.prompt is not None and self.target is not None:
            return {"prompt": self.prompt, "target": self.target}
        return {} if self.messages or self.tokens else {"text": "{text}" if self.text is None else self.text}

    @property
    def message_columns(self) -> list[str]:
        return [self.messages] if self.messages and isinstance(self.messages, str) else list(self.messages or [])

    @property
    def unread_chat_columns(self) -> dict[str, str]:
        """The usual names of columns that belong to a chat, each with the key that would read it and is not set."""
        usual = {"system": "system", "system_prompt": "system", "tools": "tools"}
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
        for needed, keys in {
            "hf": ("config", "revision", "split"),
            "tokens": ("dtype",),
            "messages": ("tools", "system"),
        }.items():
            if getattr(self, needed) is None and (stray := self._given(*keys)):
                raise ValueError(f"{stray[0]} belongs to a source with {needed}; remove it")
        for_text = ("format", "encoding", "delimiter", "columns", "quoted", "document", "map", "clean", "max_chars")
        if self.tokens and (stray := documents + self._given(*for_text)):
            raise ValueError(f"token files hold no text, so {stray[0]} cannot apply; remove it")
        if self.columns and len({name.strip().casefold() for name in self.columns} - {""}) < len(self.columns):
            raise ValueError("columns has an empty name, or one name twice; give each column its own")
        if self.max_chars and (self.prompt is not None or self.messages):
            raise ValueError("max_chars cuts a plain text, not a prompt and target or a chat; remove it")
        return self


class Filter(Section):
    min_chars: Count = 0
    vocab_size: Positive | None = None


class SequenceSection(Section):
    mode: Literal["pad", "ragged", "pack", "fit"]
    length: Annotated[Positive, Field(le=1 << 24)]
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
    overflow: Overflow = "truncate"
    normalize: bool = False
    dtype: Literal["float32", "float16"] = "float32"


class KeptSection(Section):
    """An entry of `keep`. Each kind of field has a subclass, whose first key names the kind and holds the template."""

    @classmethod
    def kind(cls) -> str:
        return next(iter(cls.model_fields))

    @property
    def template(self) -> str:
        return getattr(self, self.kind())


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
    shard_size: Annotated[ByteSize, Field(ge=1, le=5 * 10**9), BeforeValidator(_whole)] = ByteSize(256 * 10**6)
    group: Positive = 1
    storage_options: StorageOptions = {}


class Recipe(Section):
    tokenizer: Annotated[Tokenizer, _shorthand("name")] | None = None
    sources: Annotated[dict[str, Source], Field(min_length=1, max_length=1 << 16)]
    filter: Filter = Filter()
    dedup: bool = False
    holdout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    limit: dict[SplitName, Positive] = {}
    sequence: SequenceSection
    embed: dict[FieldName, Annotated[Embed, _shorthand("model")]] = {}
    keep: dict[FieldName, Annotated[pydantic.SerializeAsAny[KeptSection], BeforeValidator(_kept)]] = {}
    shuffle: bool | list[SplitName] = True  # Or the splits to shuffle.
    seed: Count = 0
    output: Annotated[OutputSection, _shorthand("url")] = OutputSection()

    def splits_of(self, source: Source) -> list[str]:
        return [TRAIN, VALIDATION] if self.holdout and source.into == TRAIN else [source.into]

    @property
    def splits(self) -> list[str]:
        return list(dict.fromkeys(split for source in self.sources.values() for split in self.splits_of(source)))

    @property
    def parses_specials(self) -> bool:
        return self.tokenizer is not None and self.tokenizer.special_tokens == "parse"

    @property
    def needs_digests(self) -> bool:
        return self.dedup or self.holdout > 0

    def shuffles(self, split: str) -> bool:
        return self.shuffle if isinstance(self.shuffle, bool) else split in self.shuffle

    def templates_of(self, source: Source) -> dict[str, str]:
        """Every template that a source's rows fill: "text" or "prompt" and "target", "embed.NAME" and "keep.NAME"."""
        embedded = {f"embed.{name}": embed.text for name, embed in self.embed.items() if embed.text is not None}
        return source.templates | embedded | {f"keep.{name}": entry.template for name, entry in self.keep.items()}

    @model_validator(mode="after")
    def _check(self) -> Self:
        sequence = self.sequence
        for name, source in self.sources.items():
            if source.tokens and sequence.mode != "pack":
                raise ValueError(f"sources.{name}: token files are one stream, so they need sequence.mode: pack")
            if not source.tokens and self.tokenizer is None:
                raise ValueError(
                    f"sources.{name} holds text, so add a tokenizer, as in tokenizer: openai-community/gpt2"
                )
            if source.messages and sequence.mode == "pack":
                raise ValueError(f"sources.{name}: mode: pack would split chats between rows; use mode: fit")
            if source.messages and any(embed.text is None for embed in self.embed.values()):
                raise ValueError(f"sources.{name} holds chats, so each entry of embed needs a text")
            if sequence.prompt_length and source.prompt is None:
                raise ValueError(f"sequence.prompt_length is set, so sources.{name} needs a prompt and a target")
        if sequence.eos and self.tokenizer is None:
            raise ValueError("sequence.eos needs a tokenizer, which names the token")
        if sequence.mode in ("pack", "fit") and (self.embed or self.keep):
            raise ValueError("embed and keep need one document a row; use sequence.mode: pad or ragged")
        if both := self.embed.keys() & self.keep.keys():
            raise ValueError(f"{both.pop()} is a name in both embed and keep; rename one")
        if self.output.group > 1 and sequence.mode == "ragged":
            raise ValueError("output.group needs rows of one length; remove it, or use sequence.mode: pad")
        if self.holdout and TRAIN not in self.splits:
            raise ValueError("holdout takes documents from train, and no source goes into train")
        if len({split.lower() for split in self.splits}) < len(self.splits):
            raise ValueError(f"the splits {', '.join(self.splits)} must differ by more than letter case")
        for key, named in {
            "limit": self.limit,
            "shuffle": [] if isinstance(self.shuffle, bool) else self.shuffle,
        }.items():
            if unknown := [split for split in named if split not in self.splits]:
                raise ValueError(f"{key} names the split {unknown[0]}, but the splits are {', '.join(self.splits)}")
        return self
