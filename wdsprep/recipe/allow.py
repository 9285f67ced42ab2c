"""The words of `allow`. Each names a reason for which a write stops, and lets a user say that it is meant.

No word changes a stored row, so `allow` is no part of the fingerprint, and a write that stopped goes on with its work.
"""

from collections.abc import Collection
from typing import Literal

from wdsprep.errors import WdsprepError

# docs/recipe.md explains each.
AllowWord = Literal[
    "against",
    "bad_row",
    "batch_effects",
    "blank",
    "classes",
    "control_tokens",
    "cut_pair",
    "empty_column",
    "empty_source",
    "empty_split",
    "header",
    "held_out_files",
    "holdout",
    "json_text",
    "members_apart",
    "minus_one",
    "nothing_to_learn",
    "one_row",
    "outside_paths",
    "repeat",
    "stop_token",
    "truncation",
    "two_models",
    "unknown_tokens",
    "unlabelled",
    "unread_column",
    "vocabulary",
]
Problem = tuple[AllowWord, str]  # The text is whole sentences, with the place, the value and the fix.


def stop_unless_allowed(allowed: Collection[str], *problems: Problem) -> None:
    """Raise one error for all the problems whose words the recipe does not allow."""
    lines = [f"{text} If it is meant, add allow: [{word}]." for word, text in problems if word not in allowed]
    if lines:
        raise WdsprepError(*lines)
