"""What a row of this recipe is: its mode, its tokens and its other fields."""

from train_io.format.manifest import Field, Sequence
from wdsprep.console import warn
from wdsprep.errors import RecipeError
from wdsprep.fields import kept_kind
from wdsprep.fields.embedding import EmbeddingField
from wdsprep.fields.kind import FieldKind
from wdsprep.fields.tokens import SlottedTokenField, TokenField, narrowest_dtype
from wdsprep.modes import Mode, mode_class
from wdsprep.recipe.schema import Recipe
from wdsprep.records import Columns, Records
from wdsprep.tokenizing.backend import Reference
from wdsprep.tokenizing.resolve import ResolvedTokenizer, resolve_tokenizer, with_chat_template


class RowSpec:
    """Building it finds the tokenizer and the models, and refuses a recipe that does not suit them."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.tokenizer = recipe, _tokenizer(recipe)
        self.tokenizer_json = self.tokenizer.json if self.tokenizer else None
        self.mode = mode_class(recipe.sequence)(_sequence(recipe, self.tokenizer))
        token_field = SlottedTokenField if recipe.sequence.prompt_length else TokenField
        self.tokens = token_field(recipe, self.mode, self.tokenizer, _eos(recipe, self.mode, self.tokenizer))
        self._check_special_tokens()
        self.embeddings = [EmbeddingField(name, settings) for name, settings in recipe.embed.items()]
        kept = [kept_kind(entry.model_dump())(name, entry, self.tokens) for name, entry in recipe.keep.items()]
        self.fields: list[FieldKind] = [*self.embeddings, *kept]

    def stored_fields(self, highest_id: int = 0) -> list[Field]:
        stored = self.tokens.stored_fields(highest_id)
        if len(self.recipe.sources) > 1:
            stored.append(Field("source", narrowest_dtype(len(self.recipe.sources) - 1)))
        return stored + [each for field in self.fields for each in field.stored_fields()]

    def field_members(self, records: Records) -> Columns:
        """The stored values of the fields beside the tokens, which exist only where a record is a row."""
        return {name: values for field in self.fields for name, values in field.to_members(records.fields).items()}

    def _check_special_tokens(self) -> None:
        padding = self.mode.padding_ids()
        if self.tokenizer and None in padding:
            raise RecipeError(f"{self.tokenizer.name} has no pad token and no eos token. Set tokenizer.pad_token.")
        if not self.tokens.leaves_room_for_text():
            length = self.mode.length
            raise RecipeError(f"sequence.length is {length}, and special tokens leave no room for text. Raise it.")
        size = self.recipe.filter.vocab_size
        highest = max(filter(None, [*padding, *self.tokens.prefix, *self.tokens.suffix]), default=0)
        if size and highest >= size:
            warn(f"filter.vocab_size is {size}, but padding or special tokens add the id {highest} to rows that pass.")


def _tokenizer(recipe: Recipe) -> ResolvedTokenizer | None:
    if recipe.tokenizer is None:
        return None
    tokenizer = resolve_tokenizer(recipe.tokenizer.name, recipe.tokenizer.revision)
    if recipe.tokenizer.chat_template is None:
        return tokenizer
    if not any(source.messages for source in recipe.sources.values()):
        warn("tokenizer.chat_template has no effect, since no source has messages.")
    return with_chat_template(tokenizer, recipe.tokenizer.chat_template)


def _sequence(recipe: Recipe, tokenizer: ResolvedTokenizer | None) -> Sequence:
    settings = recipe.sequence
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


def _eos(recipe: Recipe, mode: Mode, tokenizer: ResolvedTokenizer | None) -> list[int]:
    is_wanted = mode.ends_documents_with_eos if recipe.sequence.eos is None else recipe.sequence.eos
    if tokenizer is None or not is_wanted:
        return []
    if tokenizer.eos_id is None and not tokenizer.suffix:
        raise RecipeError(f"{tokenizer.name} has no eos token to end documents with. Set sequence.eos: false.")
    return tokenizer.suffix[-1:] if tokenizer.eos_id is None else [tokenizer.eos_id]
