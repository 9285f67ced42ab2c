"""Preference pairs: rows in which two sequences give different answers to the same prompt."""

from collections.abc import Mapping
from itertools import combinations, takewhile

import numpy as np

from wdsprep.counts import own_reason
from wdsprep.fields.candidates import Candidates
from wdsprep.records import TokenColumns
from wdsprep.sources.render.chat_layouts import BadChatError, StoredChat, calls_of, standard_messages, unlearnt

REASON = own_reason(
    "cut_pair", "Truncation left their two sides the same answer, or different prompts. Raise sequence.length."
)


def without_shared_answers(chats: Mapping[str, list[StoredChat]]) -> dict[str, list[StoredChat]]:
    """The same chats by key, in which the turns that a row's chats all start with are history, and not learnt."""
    if len(chats) < 2:
        return dict(chats)
    shared = [_shared_turns(*sides) for sides in zip(*chats.values(), strict=True)]
    return {key: list(map(_with_history, column, shared)) for key, column in chats.items()}


def _shared_turns(*sides: StoredChat) -> int:
    """How many messages they all start with, short of any one's last. None count if the sides do not differ."""
    try:
        chats = [
            [(each["role"], each["content"], calls_of(each)) for each in standard_messages(chat)] for chat, _ in sides
        ]
    except BadChatError:  # The encoder makes it a bad row.
        return 0
    if all(chat == chats[0] for chat in chats):
        return 0
    turns = zip(*(chat[:-1] for chat in chats), strict=False)
    return len(list(takewhile(lambda messages: messages.count(messages[0]) == len(messages), turns)))


def _with_history(chat: StoredChat, turns: int) -> StoredChat:
    messages, tools = chat
    return (unlearnt(messages[:turns]) + messages[turns:], tools) if turns else chat


def drop_spoilt_pairs(main: Candidates, truncation_side: str, has_main_sequence: bool) -> None:
    """After all sequences have their tokens. `labels` are no side of a pair, however like their source they are."""
    sides = [main] if has_main_sequence else []
    sides += [kept for key, kept in main.kept_sequences.items() if key != "keep.labels"]
    for first, second in combinations(sides, 2):
        cut_rows = np.flatnonzero((first.truncated_tokens + second.truncated_tokens > 0) & main.kept).tolist()
        is_spoilt = np.zeros(main.count, bool)
        is_spoilt[cut_rows] = [_is_spoilt(first, second, row, truncation_side) for row in cut_rows]
        main.drop(is_spoilt, REASON)


def _is_spoilt(first: Candidates, second: Candidates, row: int, truncation_side: str) -> bool:
    if not _is_pair(first, second, row):  # Two plain texts can be one too, with the prompt in both.
        were_equal = np.array_equal(first.rendered["text"].row(row), second.rendered["text"].row(row))
        return not were_equal and np.array_equal(_tokens(first).ids.row(row), _tokens(second).ids.row(row))
    if truncation_side == "left":
        return bool(first.truncated_tokens[row] != second.truncated_tokens[row])
    return not _answers_differ(first, second, row)


def _is_pair(main: Candidates, other: Candidates, row: int) -> bool:
    if main.chats and other.chats:
        return _shared_turns(main.stored_chats["text"][row], other.stored_chats["text"][row]) > 0
    if "prompt" not in main.rendered or "prompt" not in other.rendered:
        return False

    def share(key: str) -> bool:
        return np.array_equal(main.rendered[key].row(row), other.rendered[key].row(row))

    return share("prompt") and not share("target")


def _answers_differ(main: Candidates, other: Candidates, row: int) -> bool:
    """In some token that both have kept."""
    first, second = _learnt_ids(main, row), _learnt_ids(other, row)
    length = min(len(first), len(second))
    return not np.array_equal(first[:length], second[:length])


def _learnt_ids(sequence: Candidates, row: int) -> np.ndarray:
    tokens = _tokens(sequence)
    assert tokens.loss is not None
    return tokens.ids.row(row)[tokens.loss.row(row) > 0]


def _tokens(sequence: Candidates) -> TokenColumns:
    assert sequence.tokens is not None
    return sequence.tokens
