"""The keys of a source, with their types and defaults. docs/sources.md explains them."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from train_io.store.client import Client
from wdsprep.recipe.objects import Function, Rows, with_bound_args
from wdsprep.recipe.values import (
    TRAIN,
    Encoding,
    OnError,
    Positive,
    Section,
    SplitName,
    StorageOptions,
    Strings,
    as_list,
    as_number,
    shorthand_for,
)

MAX_REPEAT = 1000
SYSTEM_COLUMNS = ("system", "system_prompt")


class Map(Section):
    fn: Function
    args: dict[str, Any] = {}


class Source(Section):
    files: Strings | None = None
    hf: str | None = None
    shards: Strings | None = None
    tokens: Strings | None = None
    rows: Rows | None = None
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

    map: Annotated[Map, BeforeValidator(with_bound_args), shorthand_for("fn")] | None = None
    clean: Annotated[list[Literal["html", "punctuation_spaces"]], BeforeValidator(as_list)] = []
    text: str | None = None
    pair: str | None = None  # A second text, which the tokenizer joins to the first.
    prompt: str | None = None
    target: str | None = None
    messages: str | Strings | None = None  # The name of the chat column, or of several that are joined.
    system: str | None = None  # The name of the column that holds a chat's system message.
    tools: str | None = None  # The name of the column that lists a chat's tools.
    max_chars: Positive | None = None
    on_error: OnError = "fail"
    into: SplitName = TRAIN
    repeat: Annotated[float, Field(gt=0, le=MAX_REPEAT), BeforeValidator(as_number)] = 1.0

    _patience: float | None = None  # The run's, and no key: it does not change the data.
    _copy_options: dict[str, Any] = {}  # Of the store that holds the copy of its `rows`.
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

    def set_copy_options(self, options: dict[str, Any]) -> None:
        self._copy_options = options

    def client(self, url: str) -> Client:
        return Client(url, self._copy_options or self.storage_options, self._patience)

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
        if len(kinds := self._given("files", "hf", "shards", "tokens", "rows")) != 1:
            raise ValueError(f"give one of files, hf, shards, tokens and rows, not {' and '.join(kinds) or 'none'}")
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
        for_files = ("format", "encoding", "delimiter", "columns", "quoted", "document")
        if self.rows and (stray := self._given(*for_files, "storage_options")):
            raise ValueError(f"rows come from no file, so {stray[0]} cannot apply; remove it")
        if self.tokens and (stray := documents + self._given(*for_files, "map", "clean", "max_chars")):
            raise ValueError(f"token files hold no text, so {stray[0]} cannot apply; remove it")
        if self.columns and len({name.strip().casefold() for name in self.columns} - {""}) < len(self.columns):
            raise ValueError("columns has an empty name, or one name twice; give each column its own")
        if self.max_chars and (self.prompt is not None or self.messages):
            raise ValueError("max_chars cuts a plain text, not a prompt and target or a chat; remove it")
        if self.repeat != 1 and self.into != TRAIN:
            raise ValueError(f"repeat is for training, and this source goes into {self.into}; remove it, or use limit")
        return self
