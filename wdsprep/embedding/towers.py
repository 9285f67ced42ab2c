"""A model's tower for texts or images, as its own library loads and calls it.

A tower is a module from padded ids and their mask, or from pixels, to one vector a row.
"""

import contextlib
import os
import pickle
from collections.abc import Iterator
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor, nn

from wdsprep.embedding.files import ModelFiles, locate, refusal
from wdsprep.embedding.image_models import ImageModel
from wdsprep.embedding.text_models import TextModel
from wdsprep.errors import WdsprepError, first_line

_DAMAGE = (OSError, ValueError, RuntimeError, KeyError, EOFError, pickle.UnpicklingError, safetensors.SafetensorError)


class ClipTextTower(nn.Module):
    def __init__(self, model: TextModel, dtype: str) -> None:
        super().__init__()
        config = model.files.tower_config("text")
        config.eos_token_id = model.eos_id  # OpenAI's configs say 2, with which it pools at a row's highest id.
        self.clip = _from_pretrained(transformers.CLIPTextModelWithProjection, model.files, config, dtype)

    def forward(self, ids: Tensor, mask: Tensor | None) -> Tensor:
        return self.clip(input_ids=ids, attention_mask=mask).text_embeds


class SiglipTextTower(nn.Module):
    def __init__(self, model: TextModel, dtype: str) -> None:
        super().__init__()
        config = model.files.tower_config("text")
        is_second = config.model_type.startswith("siglip2")
        model_class = transformers.Siglip2TextModel if is_second else transformers.SiglipTextModel
        self.siglip = _from_pretrained(model_class, model.files, config, dtype)

    def forward(self, ids: Tensor, mask: Tensor | None) -> Tensor:
        return self.siglip(input_ids=ids, attention_mask=mask).pooler_output


class SentenceTower(nn.Module):
    """Calls the model on ids, as `SentenceTransformer.encode` does once it has tokenized."""

    def __init__(self, model: TextModel, dtype: str) -> None:
        super().__init__()
        from huggingface_hub.constants import HF_HUB_CACHE
        from sentence_transformers import SentenceTransformer

        files = model.files
        # On another machine this fills the cache. The library would take a failed download for an absent file.
        locate(files.name, files.commit)
        self.sentence_transformer = SentenceTransformer(
            files.name,
            revision=files.commit,
            cache_folder=HF_HUB_CACHE,
            local_files_only=files.commit is None,
            trust_remote_code=False,
            device="cpu",
            # These overrule the model's settings, which may ask for an attention that this device lacks.
            model_kwargs={"dtype": dtype, "attn_implementation": None, "ignore_mismatched_sizes": True},
        )
        # The library does not say which weights it made up, and transformers does. As stored, they are only mapped.
        transformer_class = type(self.sentence_transformer.transformers_model)
        with _quiet_loading(progress_bars=False):
            _from_pretrained(transformer_class, files, files.tower_config("text"), "auto")

        self.name, self.width = files.name, model.width
        self.prompt_features = {}
        if model.prompt:  # Some poolings leave its tokens out.
            features = self.sentence_transformer.preprocess(["a"], prompt=model.prompt)
            self.prompt_features["prompt_length"] = features["prompt_length"]

    def forward(self, ids: Tensor, mask: Tensor | None) -> Tensor:
        features = {"input_ids": ids, "attention_mask": mask, **self.prompt_features}
        vectors = self.sentence_transformer(features)["sentence_embedding"]
        vectors = vectors[:, : self.sentence_transformer.truncate_dim]
        if vectors.shape[1] != self.width:
            raise refusal(self.name, f"its vectors have {vectors.shape[1]} values, and its settings say {self.width}")
        return vectors


class ImageTower(nn.Module):
    """Takes uint8 pixels as rows, columns and colours, since those are a quarter of the bytes to copy."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, model: ImageModel, dtype: str) -> None:
        super().__init__()
        is_clip = model.kind == "clip"
        model_class = transformers.CLIPVisionModelWithProjection if is_clip else transformers.SiglipVisionModel
        self.vision = _from_pretrained(model_class, model.files, model.files.tower_config("vision"), dtype)
        self.output_name = "image_embeds" if is_clip else "pooler_output"
        self.scale = model.preprocessing.scale
        self.register_buffer("mean", torch.tensor(model.preprocessing.mean))
        self.register_buffer("deviation", torch.tensor(model.preprocessing.deviation))

    def forward(self, pixels: Tensor) -> Tensor:
        values = (pixels.float() * self.scale - self.mean) / self.deviation
        colours_first = values.permute(0, 3, 1, 2).to(self.vision.dtype)
        return self.vision(pixel_values=colours_first)[self.output_name]


_TEXT_TOWERS = {"clip": ClipTextTower, "siglip": SiglipTextTower, "sentence-transformers": SentenceTower}


def load_tower(model: TextModel | ImageModel, dtype: str) -> nn.Module:
    """On the CPU, with every weight from the checkpoint. Load one at a time."""
    # For a checkpoint without safetensors, transformers would fetch a converted copy too, and the exit would wait.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    may_download = model.files.commit is not None
    try:
        with _quiet_loading(progress_bars=may_download):
            if isinstance(model, ImageModel):
                return ImageTower(model, dtype).eval()
            return _TEXT_TOWERS[model.kind](model, dtype).eval()
    except _DAMAGE as error:
        raise WdsprepError(
            f"The weights of {model.files.name} do not load: {first_line(error)}. "
            "Copy or download them again, and check that config.json is theirs."
        ) from error


def _from_pretrained(model_class: Any, files: ModelFiles, config: Any, dtype: str) -> Any:
    """Refuses a checkpoint that lacks some weights, which transformers would fill at random."""
    loaded, report = model_class.from_pretrained(
        files.name,
        revision=files.commit,
        subfolder=files.transformer_subfolder,
        config=config,
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    absent = [*report["missing_keys"], *(mismatch[0] for mismatch in report["mismatched_keys"])]
    needed = sorted(name for name in absent if not name.startswith("pooler."))  # BERT's pooler is never read.
    if needed:
        raise WdsprepError(
            f"{files.name} lacks {len(needed)} of its tower's weights, or has them in another shape, "
            f"such as {needed[0]}; they would be random. Use a checkpoint of the whole model, projection included."
        )
    return loaded


@contextlib.contextmanager
def _quiet_loading(progress_bars: bool) -> Iterator[None]:
    """transformers would list every weight of the other tower as unexpected."""
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not progress_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
