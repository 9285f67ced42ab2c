"""A batch of chats to ids and masks, with the results of `ChatEncoder.encode` and far less work.

There are two shortcuts: a plain chat is rendered only once, and the back end tokenizes all texts at once, so that the
tokens' lengths place each mask. A chat for which either is unsure goes the careful way, and so does a sample.
"""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from train_io.ragged import Ragged
from wdsprep.arrays import emptied, replaced, seeded_hash
from wdsprep.errors import first_line
from wdsprep.sources.render.chat_layouts import BadChatError, StoredChat
from wdsprep.tokenizing.backend import Backend, BackendError, Reference, ShortcutError
from wdsprep.tokenizing.chats.encoder import ChatEncoder, EncodedChat, RenderedChat
from wdsprep.tokenizing.chats.masking import Mask
from wdsprep.tokenizing.chats.offsets import TokenBytes
from wdsprep.tokenizing.seams import PIECE_CHARS

SAMPLE_SHARE, LEAST_SAMPLE_BYTES = 1 / 1000, 2000
_MAX_CHARS = PIECE_CHARS  # A back end cuts a much longer text at seams, and refuses one that has none.


@dataclass(frozen=True)
class EncodedChats:
    """A column for each attribute of `EncodedChat`. A bad row is empty."""

    texts: Ragged
    content_chars: np.ndarray
    ids: Ragged
    loss: Ragged
    spelling_controls: int  # How many have a message that spells out a control token.
    needs_eos: np.ndarray
    problems: dict[int, str]  # Why each bad row is, in the order of the rows.


def encode_chats(
    encoder: ChatEncoder, backend: Backend | None, chats: Sequence[StoredChat], length: int
) -> EncodedChats:
    """The masks are right for the `length` tokens that truncation keeps. Without a back end, no shortcut is taken."""
    return _Batch(encoder, chats, length).encode(backend)


def parsing(backend: Backend) -> Backend:
    """The same kind of back end, for text that spells out its control tokens."""
    try:
        return backend if backend.parse_specials else type(backend).load(backend.tokenizer, True)
    except Exception as error:
        raise BackendError(
            f"{backend.name} cannot load this tokenizer's control tokens ({first_line(error)})"
        ) from None


class _Batch:
    def __init__(self, encoder: ChatEncoder, chats: Sequence[StoredChat], length: int) -> None:
        self._encoder, self._stored, self._length = encoder, chats, length
        # All by row. A chat is rendered, and then gets a problem, a mask, or all of its result the careful way.
        self._rendered: dict[int, RenderedChat] = {}
        self._problems: dict[int, str] = {}
        self._masks: dict[int, Mask] = {}
        self._finished: dict[int, EncodedChat] = {}

    def encode(self, backend: Backend | None) -> EncodedChats:
        for row, (messages, tools) in enumerate(self._stored):
            try:
                self._rendered[row] = self._encoder.render(messages, tools, take_shortcut=backend is not None)
            except BadChatError as error:
                self._problems[row] = str(error)
        texts = self._texts()
        ids = Ragged(np.zeros(0, np.uint32), np.zeros(len(texts) + 1, np.int64))
        loss = ids.astype(np.uint8)
        if backend and self._encoder.token_bytes:
            ids, loss = self._encode_together(backend, self._encoder.token_bytes, texts)
        for row, chat in self._rendered.items():
            if row not in self._masks and row not in self._problems:
                try:
                    self._finished[row] = self._encoder.finish(chat, self._length)
                except BadChatError as error:
                    self._problems[row] = str(error)
        encoded = self._columns(texts, ids, loss)
        if backend:
            self._check_sample(encoded, backend)
        return encoded

    def _texts(self) -> Ragged:
        texts = [b""] * len(self._stored)
        for row, chat in self._rendered.items():
            with contextlib.suppress(UnicodeError):  # `finish` explains it.
                texts[row] = chat.text.encode()
        return Ragged.from_bytes(texts)

    def _encode_together(self, backend: Backend, token_bytes: TokenBytes, texts: Ragged) -> tuple[Ragged, Ragged]:
        """The ids and the loss of the rows to which it gives a mask. Those of other rows mean nothing."""
        is_suited = texts.lengths > 0
        is_suited[[row for row, chat in self._rendered.items() if not _suits_a_back_end(chat)]] = False
        texts = emptied(texts, ~is_suited)
        ids = backend.encode(texts)
        starts, is_spelled = token_bytes.starts(texts, ids)
        self._find_masks(token_bytes, np.flatnonzero(is_suited & is_spelled).tolist(), texts, starts)

        if stopped := {row: mask for row, mask in self._masks.items() if mask.missing_stop}:
            stopped_texts = Ragged.from_texts([mask.stopped(self._rendered[row].text) for row, mask in stopped.items()])
            is_stopped = self._is_among(stopped)
            texts = replaced(texts, is_stopped, stopped_texts)
            ids = replaced(ids, is_stopped, backend.encode(stopped_texts))
            starts, is_spelled = token_bytes.starts(texts, ids)

        rows, spans = self._byte_spans(texts)
        is_unsure = _are_unsure(token_bytes, texts, rows, spans)
        for row in [*np.flatnonzero(~is_spelled).tolist(), *rows[is_unsure].tolist()]:
            self._masks.pop(row, None)
        is_placed = self._is_among(self._masks)[rows]
        return ids, _loss(starts, rows[is_placed], spans[is_placed])

    def _find_masks(self, token_bytes: TokenBytes, rows: list[int], texts: Ragged, starts: Ragged) -> None:
        is_cut = ((starts.lengths > self._length) & self._encoder.truncates_the_end).tolist()
        for row in rows:
            until = None
            if is_cut[row]:
                kept_bytes = starts.row(row)[self._length] - starts.row(row)[0]
                if token_bytes.is_trimmed(texts.row(row)[kept_bytes]):
                    continue  # Only `tokenizers` knows where that token starts.
                until = len(texts.row(row)[:kept_bytes].tobytes().decode(errors="ignore"))
            try:
                self._masks[row] = self._rendered[row].mask(until)
            except BadChatError as error:
                self._problems[row] = str(error)

    def _byte_spans(self, texts: Ragged) -> tuple[np.ndarray, np.ndarray]:
        """The row of every span, and its start and end in that row's bytes."""
        rows, edges, sizes = [], [], texts.lengths.tolist()
        for row, mask in self._masks.items():
            text, spans = mask.stopped(self._rendered[row].text), mask.stopped_spans
            positions = [position for span in spans for position in span]
            rows += [row] * len(spans)
            edges += positions if len(text) == sizes[row] else _in_bytes(text, positions)
        return np.array(rows, np.int64), np.array(edges, np.int64).reshape(-1, 2)

    def _columns(self, texts: Ragged, ids: Ragged, loss: Ragged) -> EncodedChats:
        content_chars, needs_eos = np.zeros(len(texts), np.int64), np.zeros(len(texts), bool)
        for row, mask in self._masks.items():
            chat = self._rendered[row]
            content_chars[row], needs_eos[row] = chat.content_chars, chat.needs_eos(mask)
        for row, finished in self._finished.items():
            content_chars[row], needs_eos[row] = finished.content_chars, finished.needs_eos

        is_apart = ~self._is_among(self._masks)
        if is_apart.any():
            apart = [self._finished.get(row, EncodedChat()) for row in np.flatnonzero(is_apart).tolist()]
            ids = replaced(ids, is_apart, Ragged.concat([Ragged.single(chat.ids) for chat in apart]))
            loss = replaced(loss, is_apart, Ragged.concat([Ragged.single(chat.loss) for chat in apart]))
        texts, problems = emptied(texts, self._is_among(self._problems)), dict(sorted(self._problems.items()))
        spelling_controls = sum(chat.spells_controls for row, chat in self._rendered.items() if row not in problems)
        return EncodedChats(texts, content_chars, ids, loss, spelling_controls, needs_eos, problems)

    def _check_sample(self, encoded: EncodedChats, backend: Backend) -> None:
        rendered_once = [row for row in self._finished if self._rendered[row].plain_mask]
        rows, size = np.array([*self._masks, *rendered_once], np.int64), len(encoded.texts.values)
        budget = max(size * SAMPLE_SHARE, LEAST_SAMPLE_BYTES)
        for row in rows[np.argsort(seeded_hash(rows, size))].tolist():
            self._check(row, encoded, backend)
            budget -= len(encoded.texts.row(row))
            if budget <= 0:
                return

    def _check(self, row: int, encoded: EncodedChats, backend: Backend) -> None:
        (messages, tools), text = self._stored[row], self._rendered[row].text
        wrong_mask = ShortcutError(f"a shortcut gave a wrong mask for the chat that starts {text[:60]!r}")
        try:
            expected = self._encoder.encode(messages, tools, self._length)
        except BadChatError:
            raise wrong_mask from None
        if expected.text != text:  # The template prints the time.
            return
        has_right_ids = np.array_equal(encoded.ids.row(row), expected.ids)
        has_right_loss = np.array_equal(encoded.loss.row(row), expected.loss)
        if not has_right_ids and not isinstance(backend, Reference):
            raise BackendError(f"{backend.name}'s ids are wrong for the chat that starts {text[:60]!r}")
        if not (has_right_ids and has_right_loss and encoded.needs_eos[row] == expected.needs_eos):
            raise wrong_mask

    def _is_among(self, rows: Collection[int]) -> np.ndarray:
        is_among = np.zeros(len(self._stored), bool)
        is_among[list(rows)] = True
        return is_among


def _suits_a_back_end(chat: RenderedChat) -> bool:
    """A back end takes every control token that a text spells for one, or none."""
    return len(chat.text) <= _MAX_CHARS and not chat.spells_controls


def _in_bytes(text: str, positions: list[int]) -> list[int]:
    """Positions in `text` as positions in its UTF-8. It is quick where they ascend."""
    found, previous, size = [], 0, 0
    for position in positions:
        size = size + len(text[previous:position].encode()) if position >= previous else len(text[:position].encode())
        found.append(size)
        previous = position
    return found


def _are_unsure(token_bytes: TokenBytes, texts: Ragged, rows: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """For each span, whether it is empty or has an edge beside a space that a token's offsets may leave out."""
    beside_edges = texts.offsets[rows, None] + np.hstack([spans, spans - 1])
    is_trimmed = token_bytes.is_trimmed(texts.values.take(beside_edges, mode="clip"))
    return is_trimmed.any(axis=1) | (spans[:, 0] >= spans[:, 1])


def _loss(starts: Ragged, rows: np.ndarray, spans: np.ndarray) -> Ragged:
    """1 for each token that reaches into a span. `starts` run on through all rows, and `spans` lie within theirs."""
    spans = spans + starts.values[starts.offsets[rows], None]
    firsts = np.searchsorted(starts.values, spans[:, 0], "right") - 1
    ends = np.minimum(np.searchsorted(starts.values, spans[:, 1], "left"), starts.offsets[rows + 1])
    loss = np.zeros(len(starts.values), np.uint8)
    for first, end in zip(firsts.tolist(), ends.tolist(), strict=True):
        loss[first:end] = 1
    return Ragged(loss, starts.offsets)
