"""What a row of this recipe is: its mode, its tokens and its other fields."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from train_io.format.checksums import json_checksum
from train_io.format.layout import member_suffix, row_key, with_stock_name
from train_io.format.manifest import COMPANIONS_OF_TOKENS, Field, Sequence, kept_member
from wdsprep.console import warn
from wdsprep.errors import RecipeError
from wdsprep.fields import kept_kind
from wdsprep.fields.embedded_filter import EmbeddedFilter
from wdsprep.fields.embedding import EmbeddingField, ImageEmbeddingField, TextEmbeddingField
from wdsprep.fields.kind import FieldKind, Shape
from wdsprep.fields.number import NumberField
from wdsprep.fields.pairs import PairedTokenField
from wdsprep.fields.tokens import NoTokenField, SlottedTokenField, TokenField, narrowest_dtype
from wdsprep.modes import mode_class
from wdsprep.recipe.allow import stop_unless_allowed
from wdsprep.recipe.schema import Recipe
from wdsprep.records import Columns, Records
from wdsprep.storage.hashes import EarlierDataset
from wdsprep.storage.tokenizer_files import StoredTokenizer
from wdsprep.tokenizing.backend import Reference
from wdsprep.tokenizing.objects import resolve_object
from wdsprep.tokenizing.pipeline_json import outline
from wdsprep.tokenizing.resolve import ResolvedTokenizer, resolve_tokenizer, with_chat_template
from wdsprep.tokenizing.saved_files import with_settings

_TAR_NAME_CHARS = 100


class RowSpec:
    """Building it finds the tokenizer and the models, and refuses a recipe that does not suit them."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.tokenizer = recipe, _tokenizer(recipe)
        self.takes_chat_shortcuts = False  # A write turns them on, as it can start again if one is found wrong.
        self.earlier: list[EarlierDataset] = []  # Those of `dedup.against`, which the plan finds.
        self.mode = mode_class(recipe.sequence_settings)(_sequence(recipe, self.tokenizer))
        self.mode.passes = max(source.passes for source in recipe.sources.values())
        self.sequence = self.mode.sequence if recipe.sequence else None  # The main one.
        self.tokens = _token_field(recipe)(recipe, self.mode, self.tokenizer)
        self._check_special_tokens()
        self.kept = [kept_kind(entry.model_dump())(name, entry, self.tokens) for name, entry in recipe.keep.items()]
        self.numbers = [field for field in self.kept if isinstance(field, NumberField)]
        self.embeddings = [_embedding_field(recipe, name) for name in recipe.embed]
        self.text_embeddings = [field for field in self.embeddings if isinstance(field, TextEmbeddingField)]
        has_embedded_filter = recipe.filter.similarity or any(
            embed.image is not None for embed in recipe.embed.values()
        )
        self.embedded_filter = EmbeddedFilter(recipe, self.embeddings) if has_embedded_filter else None
        self.drops_after_embedding = self.embedded_filter is not None and self.embedded_filter.may_drop
        self.fields: list[FieldKind] = [
            *self.embeddings,
            *self.kept,
            *([self.embedded_filter] if self.embedded_filter else []),
        ]
        self.kept_sequences = {field.name: field.sequence for field in self.kept if field.sequence}
        self._check_names()

    def stored_fields(self, highest_id: int = 0, shapes: Mapping[str, Shape] | None = None) -> list[Field]:
        """`highest_id` and `shapes` are what only all rows together show."""
        stored = self.tokens.stored_fields(highest_id)
        if len(self.recipe.sources) > 1:
            stored.append(Field("source", narrowest_dtype(len(self.recipe.sources) - 1)))
        stored += [each for field in self.fields for each in field.stored_fields()]
        stored = [replace(field, shape=(shapes or {}).get(field.name, field.shape)) for field in stored]
        return list(map(with_stock_name, stored)) if self.recipe.output.group == 1 else stored

    def stored_tokenizer(self) -> StoredTokenizer:
        """With the token that the rows are padded with, unless naming it would change how a text is tokenized."""
        if (tokenizer := self.tokenizer) is None or self.recipe.tokenizer is None:
            return StoredTokenizer()
        named, files = tokenizer.named_tokens, tokenizer.files
        pad_token = self.recipe.tokenizer.pad_token or named.get("pad_token") or named.get("eos_token")
        added = [token["content"] for token in outline(tokenizer.json)["added_tokens"]] if tokenizer.json else []
        if pad_token in (*named.values(), *added):
            files = with_settings(files, pad_token=pad_token)
        return StoredTokenizer(files, tokenizer.decoder_json.encode() if tokenizer.decoder_json else None)

    def add_classes(self, found: Mapping[str, Collection[str]]) -> None:
        """The names that rows have shown under `classes: auto`, by their fields' names."""
        for field in self.numbers:
            field.add_classes(found.get(field.name, ()))

    @property
    def labels_checksum(self) -> str:
        """Empty without labels."""
        forms = {field.name: field.label_form for field in self.fields if field.label_form is not None}
        return json_checksum(forms) if forms else ""

    def field_members(self, records: Records) -> Columns:
        """The stored values of the fields beside the tokens, which exist only where a record is a row."""
        return {name: values for field in self.fields for name, values in field.to_members(records.fields).items()}

    def varied_members(self, records: Records) -> Columns:
        """Those of the fields whose size varies. `records` may be outlines, as only the lengths are used."""
        varied = [field for field in self.fields if not all(stored.has_one_shape for stored in field.stored_fields())]
        return {name: values for field in varied for name, values in field.member_outlines(records.fields).items()}

    def value_counts(self, records: Records) -> dict[str, dict[float, int]]:
        """For the fields' summaries, by their names. `records` may be outlines."""
        counts = {field.name: dict(field.count(records.fields)) for field in self.fields}
        return {name: counted for name, counted in counts.items() if counted}

    def shapes(self, records: Records) -> dict[str, Shape]:
        """For `stored_fields`. `records` may be outlines."""
        return {name: shape for field in self.fields for name, shape in field.shapes(records.fields).items()}

    def _check_names(self) -> None:
        """A sequence brings other fields with it, whose names follow from its own."""
        taken = {kept_member(name, each) for name in self.kept_sequences for each in COMPANIONS_OF_TOKENS}
        taken.add("token_type_ids")
        for field in (*self.embeddings, *self.kept):
            if field.name in taken:
                raise RecipeError(f"{field.key}: the loader has a field of that name for a sequence. Choose another.")
        longest_key = row_key(max(self.recipe.splits, key=len), 0)
        for stored in self.stored_fields():
            if len(member := f"{longest_key}.{member_suffix(stored, self.recipe.output.group)}") > _TAR_NAME_CHARS:
                raise RecipeError(f"a tar cannot hold a name as long as {member}. Shorten the field's or the split's.")

    def _check_special_tokens(self) -> None:
        padding = self.mode.padding_ids()
        if self.tokenizer and None in padding:
            raise RecipeError(f"{self.tokenizer.name} has no pad token and no eos token. Set tokenizer.pad_token.")
        if not self.tokens.leaves_room_for_text():
            length = self.mode.length
            raise RecipeError(f"sequence.length is {length}, and special tokens leave no room for text. Raise it.")
        size = self.recipe.filter.vocab_size
        highest = max(
            filter(None, [*padding, *self.tokens.prefix, *self.tokens.suffix, *self.tokens.target_suffix]), default=0
        )
        if size and highest >= size:
            fix = "set tokenizer.pad_token" if highest in padding else "if that is the eos, set sequence.eos: false"
            problem = (
                f"filter.vocab_size is {size}, but padding or special tokens add the id {highest} to rows that pass. "
                f"Raise it, or {fix}."
            )
            stop_unless_allowed(self.recipe.allow, ("vocabulary", problem))


def _token_field(recipe: Recipe) -> type[TokenField]:
    if recipe.sequence is None:
        return NoTokenField
    if recipe.sequence.prompt_length:
        return SlottedTokenField
    return PairedTokenField if recipe.has_pairs else TokenField


def _embedding_field(recipe: Recipe, name: str) -> EmbeddingField:
    settings = recipe.embed[name]
    return TextEmbeddingField(name, settings) if settings.image is None else ImageEmbeddingField(name, settings, recipe)


def _tokenizer(recipe: Recipe) -> ResolvedTokenizer | None:
    if recipe.tokenizer is None:
        return None
    if isinstance(name := recipe.tokenizer.name, str):
        tokenizer = resolve_tokenizer(name, recipe.tokenizer.revision)
    else:
        tokenizer = resolve_object(name.value, name.label)
    if recipe.tokenizer.chat_template is None:
        return tokenizer
    if not recipe.has_chats:
        warn("tokenizer.chat_template has no effect, since no source has messages.")
    return with_chat_template(tokenizer, recipe.tokenizer.chat_template)


def _sequence(recipe: Recipe, tokenizer: ResolvedTokenizer | None) -> Sequence:
    settings = recipe.sequence_settings
    layout = settings.mode, settings.length, settings.targets, settings.prompt_length
    if tokenizer is None:
        return Sequence(*layout)
    return Sequence(*layout, _pad_id(recipe, tokenizer), tokenizer.eos_id, tokenizer.padding_side)


def _pad_id(recipe: Recipe, tokenizer: ResolvedTokenizer) -> int | None:
    token = recipe.tokenizer.pad_token if recipe.tokenizer else None
    if token is None:
        return tokenizer.eos_id if tokenizer.pad_id is None else tokenizer.pad_id
    pad_id = Reference.load(tokenizer, False).token_id(token)
    if pad_id is None:
        raise RecipeError(
            f"tokenizer.pad_token is {token!r}, which is not a token of {tokenizer.name}. "
            "Name one that is, or remove the key."
        )
    return pad_id
