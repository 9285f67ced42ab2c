"""Which fields keep a model from attending to what is not a token's own context: other documents, and padding."""

from collections.abc import Collection

from train_io.fields.sequences import MAIN, stored_name
from train_io.fields.tokens import is_packed
from train_io.reading.codecs import Codec

# With a cache, which is their default even in training, transformers' models ignore positions that restart.
NO_CACHE = {"use_cache": False}
_ON_PURPOSE = "If that is meant, set attend_across to True."


def keeps_documents_apart(codec: Codec) -> bool:
    """Whether the default fields do. A `pack` of plain text is one stream, and only `fit` stores a mask."""
    return _has_packed(codec, "attention_mask") or _has_packed(codec, "loss_mask")


def require_packed_answers_apart(
    codec: Codec, names: Collection[str], place: str, argument: str, *, needs_positions: bool
) -> None:
    if MAIN not in names or not _has_packed(codec, "loss_mask"):
        return
    fault = f"a row of {place} holds several prompts or chats, and they would attend to each other"
    if "position_ids" in names and "attention_mask" in names:
        raise ValueError(
            f"{fault}, as a model that gets an attention_mask ignores where position_ids restart. Remove "
            f"attention_mask from {argument}: the padding comes last, and needs none. {_ON_PURPOSE}"
        )
    if needs_positions and "position_ids" not in names:
        raise ValueError(
            f"{fault}, as {argument} is {list(names)}. Leave {argument} out; or name position_ids, and no "
            f"attention_mask. {_ON_PURPOSE}"
        )


def require_masked_padding(
    codec: Codec, names: Collection[str], place: str, argument: str, pads_ragged_rows: bool
) -> None:
    """Padding that comes last is out of a causal model's sight. Any other needs its mask."""
    sequences = {MAIN: codec.sequence, **codec.kept_sequences}
    sequences.pop("labels", None)  # No model attends to them.
    for name, sequence in sequences.items():
        mask = stored_name(name, "attention_mask")
        if sequence is None or name not in names or mask in names:
            continue
        is_padded = pads_ragged_rows if sequence.mode == "ragged" else sequence.mode == "pad" and mask in codec.stored
        if is_padded and (sequence.prompt_length or sequence.padding_side == "left"):
            where = "after the prompt" if sequence.prompt_length else "on the left"
            raise ValueError(
                f"{name} of {place} is padded {where}, and a model would attend to that padding. Add {mask} to "
                f"{argument}. {_ON_PURPOSE}"
            )


def _has_packed(codec: Codec, stored_field: str) -> bool:
    return codec.sequence is not None and is_packed(codec.sequence) and stored_field in codec.stored
