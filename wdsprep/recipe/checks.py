"""The rules between a recipe's sections. Each section checks its own keys, in schema.py."""

from typing import TYPE_CHECKING

from wdsprep.recipe.values import TRAIN

if TYPE_CHECKING:
    from wdsprep.recipe.schema import Recipe, SequenceSection

_A_TOKENIZER = "tokenizer: openai-community/gpt2"
_A_SEQUENCE = "sequence: {mode: pack, length: 2048}"


def check_sections_agree(recipe: "Recipe") -> None:
    """Raise a ValueError, which names the fix, for the first rule that is broken."""
    _check_fields(recipe)
    if recipe.sequence:
        _check_sequence(recipe, recipe.sequence)
    else:
        _check_no_sequence(recipe)
        _check_optional_texts(recipe)
    _check_caption_files(recipe)
    _check_splits(recipe)
    _check_decontaminate(recipe)


def _check_fields(recipe: "Recipe") -> None:
    if both := recipe.embed.keys() & recipe.keep.keys():
        raise ValueError(f"{both.pop()} is a name in both embed and keep; rename one")
    if "labels" in recipe.embed or ("labels" in recipe.keep and not recipe.keep["labels"].may_be_labels):
        raise ValueError(
            "labels: the loader has a field of that name, which only a number, an array or tokens can replace"
        )
    if recipe.output.group > 1 and (single := [name for name, each in recipe.keep.items() if not each.may_be_grouped]):
        raise ValueError(f"keep.{single[0]} needs a member of its own for each row, so remove output.group")
    if recipe.filter.similarity and len(recipe.embed.keys() & set(recipe.filter.similarity.of)) < 2:
        names = ", ".join(recipe.embed) or "none"
        raise ValueError(f"filter.similarity.of must name two entries of embed, which has {names}")


def _check_sequence(recipe: "Recipe", sequence: "SequenceSection") -> None:
    if sequence.mode in ("pack", "fit") and (recipe.embed or recipe.keep or recipe.has_pairs):
        keys = "pair needs" if recipe.has_pairs else "embed and keep need"
        raise ValueError(f"{keys} one document a row; use sequence.mode: pad or ragged")
    for name, source in recipe.sources.items():
        if source.tokens and sequence.mode != "pack":
            raise ValueError(f"sources.{name}: token files are one stream, so they need sequence.mode: pack")
        if not source.tokens and recipe.tokenizer is None:
            raise ValueError(f"sources.{name} holds text, so add a tokenizer, as in {_A_TOKENIZER}")
        if source.messages and sequence.mode == "pack":
            raise ValueError(f"sources.{name}: mode: pack would split chats between rows; use mode: fit")
        if source.messages and (bare := [key for key, embed in recipe.embed.items() if embed.template is None]):
            raise ValueError(f"sources.{name} holds chats, so embed.{bare[0]} needs a text")
        if sequence.prompt_length and source.prompt is None:
            raise ValueError(f"sequence.prompt_length is set, so sources.{name} needs a prompt and a target")
    if sequence.eos and recipe.tokenizer is None:
        raise ValueError("sequence.eos needs a tokenizer, which names the token")
    if recipe.output.group > 1 and sequence.mode == "ragged":
        raise ValueError("output.group needs rows of one length; remove it, or use sequence.mode: pad")


def _check_no_sequence(recipe: "Recipe") -> None:
    """Nothing may be left that only a main sequence would use."""
    needing = [
        f"sources.{name}.{key}"
        for name, source in recipe.sources.items()
        for key in ("tokens", "pair", "prompt", "messages")
        if getattr(source, key) is not None
    ]
    needing += ["dedup.near"] if recipe.near else []
    needing += ["the tokenizer"] if recipe.tokenizer and not recipe.has_kept_tokens else []
    if needing:
        raise ValueError(f"sequence is missing, and {needing[0]} needs it. Write it as in {_A_SEQUENCE}")
    if not recipe.keep and not recipe.embed:
        raise ValueError(f"a row would hold nothing. For tokens, add {_A_TOKENIZER} and {_A_SEQUENCE}; or add keep")
    if not recipe.tokenizer and (recipe.has_kept_tokens or recipe.filter.vocab_size):
        raise ValueError(f"kept tokens and filter.vocab_size need a tokenizer, as in {_A_TOKENIZER}")
    if recipe.output.group > 1 and recipe.has_kept_tokens:
        raise ValueError("output.group needs rows of one length, and without a sequence, kept ones are not padded")


def _check_optional_texts(recipe: "Recipe") -> None:
    """Without a sequence, a source has a text only if it names one. It is not stored, so something must use it."""
    users = [f"embed.{name}" for name, embed in recipe.embed.items() if embed.template is None]
    users += ["filter.min_chars"] if recipe.filter.min_chars else []
    users += ["decontaminate"] if recipe.decontaminate else []
    for name, source in recipe.sources.items():
        if source.text is None and (needing := users + ["max_chars"] * bool(source.max_chars)):
            raise ValueError(f'{needing[0]} needs a text, so give sources.{name} one, as in text: "{{caption}}"')
        if source.text is not None and not (users or recipe.needs_digests):
            raise ValueError(
                f"sources.{name}.text would not be stored. For its tokens, add {_A_TOKENIZER} and {_A_SEQUENCE}; "
                "for the text itself, move it to keep, under the name txt"
            )


def _check_caption_files(recipe: "Recipe") -> None:
    """A text's template gives a file's name, where its content is meant."""
    for source in (source for source in recipe.sources.values() if source.format == "file"):
        templates = recipe.templates_of(source)
        for key in templates.keys() & {"text", *recipe.caption_keys}:
            if templates[key].endswith((".txt", ".caption")):
                raise ValueError(
                    f"{key} would be the name {templates[key]}, and not what that file says. To store its text, keep "
                    f'txt: {{bytes: "{templates[key]}"}}; to tokenize it, have a map function read it'
                )


def _check_splits(recipe: "Recipe") -> None:
    if recipe.holdout and TRAIN not in recipe.splits:
        raise ValueError("holdout takes documents from train, and no source goes into train")
    if len({split.lower() for split in recipe.splits}) < len(recipe.splits):
        raise ValueError(f"the splits {', '.join(recipe.splits)} must differ by more than letter case")
    for key, named in {
        "limit": recipe.limit,
        "decontaminate": recipe.decontaminate,
        "shuffle": [] if isinstance(recipe.shuffle, bool) else recipe.shuffle,
    }.items():
        if unknown := [split for split in named if split not in recipe.splits]:
            raise ValueError(f"{key} names the split {unknown[0]}, but the splits are {', '.join(recipe.splits)}")


def _check_decontaminate(recipe: "Recipe") -> None:
    if not recipe.decontaminate:
        return
    if TRAIN in recipe.decontaminate:
        raise ValueError("decontaminate names the held-out splits to keep out of train; remove train from it")
    if TRAIN not in recipe.splits:
        raise ValueError("decontaminate drops documents from train, and no source goes into train")
    for name, source in recipe.sources.items():
        if source.tokens and source.into in (TRAIN, *recipe.decontaminate):
            raise ValueError(f"decontaminate compares words, and sources.{name} holds only ids; give it its text")
