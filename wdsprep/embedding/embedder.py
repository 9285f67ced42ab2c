"""Runs an encoder over many texts: each distinct text once, longest first, in batches that fit the device."""

import itertools
import re

import numpy as np
import torch

from wdsprep.embedding.models import Encoder
from wdsprep.embedding.towers import load_tower
from wdsprep.errors import RecipeError, WdsprepError

# Tokens in a batch, padding included. A CPU is fastest while the activations fit its cache; a GPU wants to be full.
TOKEN_BUDGETS = {"cpu": 1024, "mps": 8192, "cuda": 65536}


def devices(choice: str | None) -> list[str]:
    """The devices that `--device` names. By default every CUDA GPU, else Apple's GPU, else the CPU."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    others = ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    if choice in (None, "auto"):
        return gpus or others[:1]
    chosen = []
    for name in re.split(r"\s*,\s*", str(choice).strip().lower()):
        if name == "cuda" and gpus:
            chosen += gpus
        elif name in gpus + others:
            chosen.append(name)
        else:
            raise RecipeError(
                f"--device names {name!r}, but this machine has {', '.join(gpus + others)}. Use one of these."
            )
    return list(dict.fromkeys(chosen))


class Embedder:
    """One encoder on one device. Use it from one thread at a time."""

    def __init__(self, encoder: Encoder, device: str) -> None:
        self.encoder = encoder
        self.device = torch.device(device)
        self.budget = TOKEN_BUDGETS[self.device.type]
        try:
            self.tower = load_tower(encoder).to(self.device)
        except RuntimeError as error:
            if _is_out_of_memory(error):
                raise self._no_room("its weights") from error
            raise

    def embed(self, ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """One vector a text. Text i is `ids[offsets[i]:offsets[i + 1]]`: unpadded, with its special tokens."""
        places: dict[bytes, int] = {}
        place_of_row = [
            places.setdefault(ids[start:end].tobytes(), len(places)) for start, end in itertools.pairwise(offsets)
        ]
        texts = [np.frombuffer(text, ids.dtype) for text in places]
        lengths = np.array([len(text) for text in texts], np.int64)
        if wrong := [length for length in lengths if not 0 < length <= self.encoder.max_tokens]:
            raise WdsprepError(
                f"{self.encoder.files.name} takes 1 to {self.encoder.max_tokens} tokens, and a text has {wrong[0]}. "
                "Remove such texts with a map function."
            )
        # On a GPU, an id beyond the table is a failed assertion that names nothing.
        if (highest := max((text.max() for text in texts), default=0)) >= self.encoder.vocab_size:
            raise WdsprepError(
                f"The tokenizer of {self.encoder.files.name} gave the id {highest}, but the model has only "
                f"{self.encoder.vocab_size} tokens. Save the model's own tokenizer into its folder."
            )
        if self.encoder.kind == "siglip":  # It pools the last position, padding or not, so trimming would change it.
            lengths[:] = self.encoder.max_tokens

        vectors = np.empty((len(texts), self.encoder.width), self.encoder.dtype)
        waiting = np.argsort(-lengths, kind="stable")  # Longest first, so that a lack of memory shows at once.
        while len(waiting):
            length = int(lengths[waiting[0]])
            batch = waiting[: max(1, self.budget // length)]
            batch = batch[lengths[batch] >= 0.88 * length]  # Shorter texts get a batch with less padding.
            try:
                vectors[batch] = self._run([texts[place] for place in batch], length)
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
                if len(batch) == 1:
                    raise self._no_room(f"one text of {length} tokens") from error
                self.budget = len(batch) // 2 * length
            else:
                waiting = waiting[len(batch) :]
        return vectors[place_of_row]

    @torch.inference_mode()
    def _run(self, texts: list[np.ndarray], length: int) -> np.ndarray:
        encoder = self.encoder
        mask = np.arange(length) < np.array([len(text) for text in texts])[:, None]
        mask = mask[:, ::-1] if encoder.pads_left else mask
        padded = np.full(mask.shape, encoder.pad_id, np.int64)
        padded[mask] = np.concatenate(texts)
        vectors = self.tower(*(torch.from_numpy(part).to(self.device) for part in (padded, mask.astype(np.int64))))
        if encoder.normalize:
            vectors = torch.nn.functional.normalize(vectors, dim=1)
        stored = vectors.to(getattr(torch, encoder.dtype))
        if not stored.isfinite().all():
            fix = "Use dtype: float32, or normalize: true." if vectors.isfinite().all() else "Check its weights."
            raise WdsprepError(f"{encoder.files.name} gave a vector that is not finite in {encoder.dtype}. {fix}")
        return stored.cpu().numpy()

    def _no_room(self, what: str) -> WdsprepError:
        return WdsprepError(
            f"{self.encoder.files.name}: {self.device} has no memory left for {what}. "
            "Free some, or choose another --device, and run the command again."
        )


def _is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA has an error type for it; MPS and the CPU raise RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(
        re.search(r"out of memory|can't allocate memory|ALLOC_FAILED", str(error))
    )
