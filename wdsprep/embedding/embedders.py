"""Runs a model on a device, over many texts or images, in batches that fit the device's memory."""

import contextlib
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from train_io.ragged import Ragged, length_mask
from wdsprep.arrays import take
from wdsprep.embedding.devices import Device
from wdsprep.embedding.image_models import ImageModel
from wdsprep.embedding.repeats import RecentTexts
from wdsprep.embedding.text_models import TextModel
from wdsprep.embedding.towers import load_tower
from wdsprep.errors import WdsprepError


class Batching(NamedTuple):
    budget: int  # Tokens in a batch, padding included.
    free_padding: int  # So many tokens of padding cost less than one more batch does.


# A CPU is fastest while the activations fit its cache. A GPU wants to be full, and idles while Python starts a batch.
BATCHING = {"cpu": Batching(1024, 0), "mps": Batching(8192, 256), "cuda": Batching(65536, 4096)}
_SIMILAR_LENGTH = 0.88
_REMEMBERED_TEXTS, _REMEMBERED_VECTOR_BYTES = 1 << 17, 256 << 20
# A CPU gains little beyond a few dozen, and a GPU wants to be full.
IMAGES_A_BATCH = {"cpu": 32, "mps": 64, "cuda": 256}

# Of the whole process, which has one device. Apple's GPU takes work from one thread at a time, and from_pretrained
# changes process-wide settings of torch while it runs.
_device_lock = threading.Lock()


class Embedder(ABC):
    """One model on one device. Building it loads and tries the weights.

    Threads take turns to queue their batches, and wait for their vectors out of turn, so two of them keep a GPU busy.
    """

    def __init__(self, model: TextModel | ImageModel, device: str) -> None:
        self.model, self._device_name = model, device
        with self._explaining_lack_of_memory("starting up"):
            self.device = Device(device)
        with _device_lock:
            self._load(model.compute_dtype)

    @abstractmethod
    def _vectors(self, inputs: Ragged) -> Tensor:
        """In float32, on the device. It only queues the work."""

    @torch.inference_mode()
    def embed(self, inputs: Ragged, normalize: bool = False, dtype: str = "float32") -> np.ndarray:
        """One finite vector for each row."""
        if not len(inputs):
            return np.empty((0, self.model.width), dtype)
        self.device.use_in_this_thread()
        with _device_lock, self._explaining_lack_of_memory("the vectors"):
            compute_dtype = self.compute_dtype
            with self.device.computing_in(compute_dtype):
                vectors = self._vectors(inputs)
            # A model that normalizes in half precision leaves a length that is 1 to only two or three digits.
            if normalize or self.model.normalizes:
                vectors = torch.nn.functional.normalize(vectors, dim=1)
            fetched = self.device.start_fetching(vectors.to(getattr(torch, dtype)))
        stored = fetched()
        if np.isfinite(stored).all():
            return stored
        with _device_lock:
            if vectors.isfinite().all():
                raise self._not_finite(dtype, "Use dtype: float32, or normalize: true.")
            if compute_dtype != "float16":
                raise self._not_finite(compute_dtype, "Check its weights.")
            if self.compute_dtype == "float16":  # Another thread may have met the overflow too.
                self._load("bfloat16")
        return self.embed(inputs, normalize, dtype)

    def _load(self, compute_dtype: str) -> None:
        tower = load_tower(self.model, compute_dtype)
        with self._explaining_lack_of_memory("its weights"):
            self.tower = tower.to(self.device.name)
        self.compute_dtype = compute_dtype

    @contextlib.contextmanager
    def _explaining_lack_of_memory(self, what: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if _is_out_of_memory(error):
                raise self._out_of_memory(what) from error
            raise

    def _out_of_memory(self, what: str) -> WdsprepError:
        return WdsprepError(
            f"{self.model.files.name}: {self._device_name} has no memory left for {what}. "
            "Free some, or choose another --device, and run the command again."
        )

    def _not_finite(self, dtype: str, fix: str) -> WdsprepError:
        return WdsprepError(f"{self.model.files.name} gave a vector that is not finite in {dtype}. {fix}")


class TextEmbedder(Embedder):
    """Runs each distinct text once, longest first. Its inputs are rows of ids: unpadded, with their special tokens."""

    model: TextModel

    def __init__(self, model: TextModel, device: str) -> None:
        self._recent = RecentTexts(min(_REMEMBERED_TEXTS, _REMEMBERED_VECTOR_BYTES // (4 * model.width)))
        self._table = torch.empty(0)  # On the device: the vector of each recent text, at its number.
        super().__init__(model, device)
        self.budget, self.free_padding = BATCHING[self.device.kind]
        self.embed(Ragged.single(np.arange(min(4, model.max_tokens))))
        self._recent.forget()

    def _load(self, compute_dtype: str) -> None:
        super()._load(compute_dtype)
        self._recent.forget()

    def _check(self, ids: Ragged) -> None:
        model, lengths = self.model, ids.lengths
        wrong_lengths = lengths[(lengths == 0) | (lengths > model.max_tokens)]
        if len(wrong_lengths):
            raise WdsprepError(
                f"{model.files.name} takes 1 to {model.max_tokens} tokens, and a text has {wrong_lengths[0]}. "
                "Remove such texts with a map function."
            )
        # On a GPU, an id beyond the table is a failed assertion that names nothing.
        if (highest := ids.values.max()) >= model.vocab_size:
            raise WdsprepError(
                f"The tokenizer of {model.files.name} gave the id {highest}, but the model has only "
                f"{model.vocab_size} tokens. Save the model's own tokenizer into its folder."
            )

    def _vectors(self, ids: Ragged) -> Tensor:
        """The device works in order, so a repeat can be read from the table before its first copy is finished."""
        self._check(ids)
        if len(self._table) < len(ids):
            self._recent = RecentTexts(max(self._recent.capacity, len(ids)))
            shape = self._recent.capacity, self.model.width
            self._table = torch.empty(shape, dtype=torch.float32, device=self.device.name)
        order = np.argsort(-ids.lengths, kind="stable")  # Longest first, so that a lack of memory shows at once.
        numbers = np.empty(len(ids), np.int64)
        numbers[order], new_texts, first_new = self._recent.add(take(ids, order))
        try:
            self._fill(self._table[first_new:], new_texts)
        except BaseException:
            self._recent.forget()  # Some have no vector.
            raise
        return self._table.index_select(0, self.device.send(numbers))

    def _fill(self, vectors: Tensor, texts: Ragged) -> None:
        """The texts come longest first."""
        lengths = texts.lengths
        if self.model.kind == "siglip":  # It pools the last position, padding or not, so trimming would change it.
            lengths[:] = self.model.max_tokens
        start = 0
        while start < len(texts):
            length, count = int(lengths[start]), self._batch_size(lengths[start:])
            batch = slice(start, start + count)
            try:
                vectors[batch] = self._run(texts[batch], length)
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
                if count == 1:
                    raise self._out_of_memory(f"one text of {length} tokens") from error
                self.budget = count // 2 * length
            else:
                start += count

    def _batch_size(self, falling_lengths: np.ndarray) -> int:
        """How many of the first texts to pad to one length. Much shorter ones wait for a batch with less padding."""
        longest = falling_lengths[0]
        within_budget = falling_lengths[: max(1, self.budget // longest)]
        is_similar = within_budget >= _SIMILAR_LENGTH * longest
        is_cheap = np.cumsum(longest - within_budget) <= self.free_padding
        return int(np.count_nonzero(is_similar | is_cheap))

    def _run(self, texts: Ragged, length: int) -> Tensor:
        mask = length_mask(texts.lengths, length, "left" if self.model.pads_left else "right")
        padded = texts.padded(mask, self.model.pad_id, np.int64)
        attention_mask = self.device.send(mask.astype(np.int64)) if self.model.takes_mask else None
        return self.tower(self.device.send(padded), attention_mask)


class ImageEmbedder(Embedder):
    """Its inputs are the bytes of `Preprocessing.pixels_of`. An empty row gets a vector of zeros."""

    model: ImageModel

    def __init__(self, model: ImageModel, device: str) -> None:
        super().__init__(model, device)
        self.batch_size = IMAGES_A_BATCH[self.device.kind]
        self.embed(Ragged.single(np.zeros(model.preprocessing.image_bytes, np.uint8)))

    def _vectors(self, inputs: Ragged) -> Tensor:
        side = self.model.preprocessing.side
        images, rows = inputs.values.reshape(-1, side, side, 3), np.flatnonzero(inputs.lengths)
        vectors = torch.zeros((len(inputs), self.model.width), dtype=torch.float32, device=self.device.name)
        start = 0
        while start < len(images):
            batch = slice(start, min(start + self.batch_size, len(images)))
            try:
                vectors[self.device.send(rows[batch])] = self.tower(self.device.send(images[batch].copy())).float()
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error) or batch.stop - start == 1:
                    raise
                self.batch_size = (batch.stop - start) // 2
            else:
                start = batch.stop
        return vectors


def _is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA has an error type for it; MPS and the CPU raise RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(
        re.search(r"out of memory|can't allocate memory|ALLOC_FAILED", str(error))
    )
