"""Findings of text whose ids are AutoTokenizer's, and probably not what was meant. They change no row."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

import msgspec
import numpy as np
import pyarrow.compute as pc

from train_io.ragged import Ragged
from wdsprep.arrays import to_strings
from wdsprep.counts import Finding, Tally
from wdsprep.tokenizing.backend import Backend, Reference
from wdsprep.tokenizing.guard import GuardedGigatoken
from wdsprep.tokenizing.resolve import ResolvedTokenizer

# Of each unit, so much is tokenized both ways. gigatoken is through a whole unit in a moment, so it gets less.
_SAMPLE_BYTES, _GIGATOKEN_SAMPLE_BYTES = 32_000, 2000
_SAMPLE_ROW_BYTES = 4000
_START_CHARS = 4


class TextChecks:
    """For the texts of one unit."""

    def __init__(self, backend: Backend, tally: Tally) -> None:
        self._backend, self._tally = backend, tally
        self._sample_room = _GIGATOKEN_SAMPLE_BYTES if isinstance(backend, GuardedGigatoken) else _SAMPLE_BYTES

    def check_plain(self, texts: Ragged, among: str = "texts") -> None:
        """`among` is what they are counted as, since each sequence is judged by itself."""
        self._count_control_tokens(texts, among)
        self.compare_pipelines(texts)

    def _count_control_tokens(self, texts: Ragged, among: str) -> None:
        if self._backend.parse_specials:
            return
        self._tally.count_total(among, np.count_nonzero(texts.lengths))
        for starts, pattern in _control_patterns(self._backend.tokenizer):
            # Nearly always there is none, which one search through all the bytes shows fastest.
            if pc.match_substring_regex(to_strings(Ragged.single(texts.values)), starts)[0].as_py():
                first_tokens = pc.extract_regex(to_strings(texts), f"(?P<token>{pattern})").drop_null().field("token")
                for token, count in Counter(first_tokens.to_pylist()).items():
                    problem = (
                        f"spell out {token}, which is tokenized as plain text. For the control token, as in chats "
                        "that are rendered already, set tokenizer.special_tokens: parse. Better, use messages."
                    )
                    self._tally.count_finding(Finding("control_tokens", problem, among), count)

    def compare_pipelines(self, texts: Ragged) -> None:
        """AutoTokenizer's, and the one in the model's own tokenizer.json."""
        tokenizer = self._backend.tokenizer
        if tokenizer.own_json is None or self._sample_room <= 0:
            return
        ours = Reference.load(tokenizer, self._backend.parse_specials)
        own = Reference.load(msgspec.structs.replace(tokenizer, json=tokenizer.own_json), self._backend.parse_specials)
        for row in range(len(texts)):
            start = texts.row(row)[: min(self._sample_room, _SAMPLE_ROW_BYTES)]
            text = start.tobytes().decode(errors="ignore")
            self._tally.count_total("sampled texts", 1)
            if ours.encode_text(text) != own.encode_text(text):
                problem = (
                    f"get other ids from the tokenizer.json of {tokenizer.name} than from AutoTokenizer. The dataset "
                    "has AutoTokenizer's. For the file's, load it with PreTrainedTokenizerFast.from_pretrained, "
                    "save_pretrained it, and name that folder."
                )
                self._tally.count_finding(Finding(None, problem, "sampled texts"))
            self._sample_room -= len(start)
            if self._sample_room <= 0:
                return


@functools.lru_cache(maxsize=2)
def _control_patterns(tokenizer: ResolvedTokenizer) -> list[tuple[str, str]]:
    """For the tokens' starts, which is quick to compile, and for the whole tokens.

    There is a pair for each first character, since a search skips from one such to the next at the speed of memory.
    """
    by_first = defaultdict(list)
    for token in filter(str.strip, Reference.load(tokenizer, False).special_tokens):
        by_first[token[0]].append(token)
    return [(_any_of({token[:_START_CHARS] for token in tokens}), _any_of(tokens)) for tokens in by_first.values()]


def _any_of(tokens: Iterable[str]) -> str:
    """The longest comes first, so that a finding names the whole token."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
