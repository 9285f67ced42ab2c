"""What a source's documents say themselves, without what the recipe adds to all of them.

`dedup.near`, `decontaminate` and `holdout` go by it. It is a text with any pair and kept sequences, before truncation.
"""

import json
from collections.abc import Callable

import pyarrow.compute as pc

from train_io.ragged import Ragged
from wdsprep.arrays import emptied, from_arrow, join_rows, to_strings
from wdsprep.matching.word_runs import word_count
from wdsprep.recipe.schema import Recipe
from wdsprep.sources import Documents
from wdsprep.sources.render.chat_layouts import (
    BadChatError,
    Message,
    StoredChat,
    calls_of,
    content_of,
    function_of,
    standard_messages,
)
from wdsprep.sources.render.templates import chat_columns, is_system_prompt, parse_templates, sentences_key, values_key

OWN_WORDS = "decontaminate.text"  # The name of the column of `sentences`, which ends when records are spilled.
OWN_PROMPTS = "decontaminate.prompt"  # Likewise, of `short_prompts`.
_SHORT_PROMPT_BYTES = 100


class OwnText:
    """Each method gives a text for each document. Of a chat it takes what the speakers say, and no system message."""

    def __init__(self, recipe: Recipe, source_name: str) -> None:
        templates = {key: each for key, each in parse_templates(recipe, source_name).items() if each.is_tokenized}
        chat_keys = list(chat_columns(recipe, source_name))
        # The kept sequences follow by name, so that their order in the recipe changes no hash.
        self._keys = sorted([*templates, *chat_keys], key=lambda key: key.split(".")[1:2])
        literals = [literal for template in templates.values() for literal in template.literals]
        has_system_prompt = any(is_system_prompt(path) for template in templates.values() for path in template.paths)
        self.has_fixed_words = bool(chat_keys) or has_system_prompt or any(map(word_count, literals))

    def values(self, documents: Documents) -> Ragged:
        """With none of the templates' text."""
        return self._joined(documents, values_key)

    def sentences(self, documents: Documents) -> Ragged:
        """With only the short fixed texts that join the values."""
        return self._joined(documents, sentences_key)

    def short_prompts(self, documents: Documents) -> Ragged | None:
        """The others are empty. A test of a few words matches only a whole text, so these must count as one."""
        prompts = self.prompts(documents)
        return None if prompts is None else emptied(prompts, prompts.lengths > _SHORT_PROMPT_BYTES)

    def prompts(self, documents: Documents) -> Ragged | None:
        """The values of the prompt, or a chat's first question, stripped. None for plain text."""
        if "text" in documents.chats:
            prompts = _of_chats(documents.chats["text"], _first_question)
        elif "prompt" in documents.texts:
            prompts = _form(documents, "prompt", values_key)
        else:
            return None
        return from_arrow(pc.utf8_trim_whitespace(to_strings(prompts)))

    def _joined(self, documents: Documents, form_key: Callable[[str], str]) -> Ragged:
        parts: list[Ragged | list[int]] = []
        for key in self._keys:
            part = (
                _of_chats(documents.chats[key], _spoken) if key in documents.chats else _form(documents, key, form_key)
            )
            parts += [part, [ord("\n")]]
        return join_rows(*parts[:-1])


def _form(documents: Documents, key: str, form_key: Callable[[str], str]) -> Ragged:
    return from_arrow(documents.texts.get(form_key(key), documents.texts[key]))


def _of_chats(chats: list[StoredChat], text_of: Callable[[list[Message]], str]) -> Ragged:
    def encoded(chat: StoredChat) -> bytes:
        try:
            return text_of(standard_messages(chat[0])).encode(errors="replace")
        except BadChatError:  # It is a bad row.
            return b""

    return Ragged.from_bytes(list(map(encoded, chats)))


def _first_question(messages: list[Message]) -> str:
    return next((content_of(message) for message in messages if message["role"] == "user"), "")


def _spoken(messages: list[Message]) -> str:
    lines = []
    for message in messages:
        if message["role"] not in ("system", "developer"):
            calls = [json.dumps(function_of(call), ensure_ascii=False, default=str) for call in calls_of(message)]
            lines += [content_of(message), *calls]
    return "\n".join(lines)
