"""The text tower of each kind of encoder, as a module from padded ids and their mask to one vector a row."""

import os
import threading
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn

from wdsprep.embedding.models import Encoder, text_config
from wdsprep.embedding.sentence import Dense, Modules
from wdsprep.errors import WdsprepError, first_line

_LOADING = threading.Lock()  # from_pretrained changes process-wide settings of torch while it runs.


class ClipTower(nn.Module):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.model = _pretrained(transformers.CLIPTextModelWithProjection, encoder, _config(encoder))
        # After the last attention only the pooled position matters, so the steps from there on move behind the pooling.
        text = self.model.text_model
        last = text.encoder.layers[-1]
        self.last_mlp, self.final_norm = nn.Sequential(last.layer_norm2, last.mlp), text.final_layer_norm
        last.layer_norm2, last.mlp, text.final_layer_norm = nn.Identity(), Zero(), nn.Identity()

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        # Attention is causal, so padding on the right needs no mask.
        states = self.model.text_model(input_ids=ids).last_hidden_state
        # Every row ends with the tokenizer's EOS. The config's may be the legacy 2, which pools at the highest id.
        rows = torch.arange(len(ids), device=ids.device)
        eos = ids[rows, mask.sum(1) - 1]
        pooled = states[rows, (ids == eos[:, None]).int().argmax(1)]
        return self.model.text_projection(self.final_norm(pooled + self.last_mlp(pooled)))


class Zero(nn.Module):
    def forward(self, states: Tensor) -> Tensor:
        return states.new_zeros(())


class SiglipTower(nn.Module):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        config = _config(encoder)
        second = config.model_type.startswith("siglip2")
        self.model = _pretrained(
            transformers.Siglip2TextModel if second else transformers.SiglipTextModel, encoder, config
        )
        self.takes_mask = encoder.takes_mask

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.model(input_ids=ids, attention_mask=mask if self.takes_mask else None).pooler_output


class SentenceTower(nn.Module):
    def __init__(self, encoder: Encoder, modules: Modules) -> None:
        super().__init__()
        config = _config(encoder)
        has_decoder = config.model_type in ("t5", "mt5", "umt5")
        auto = transformers.AutoModelForTextEncoding if has_decoder else transformers.AutoModel
        self.model = _pretrained(auto, encoder, config)
        self.pooling = modules.pooling
        self.head = nn.Sequential()
        width = config.hidden_size * len(modules.pooling)
        for layer in modules.head:
            if isinstance(layer, Dense):
                self.head.extend([_linear(encoder, layer, width), getattr(nn, layer.activation)()])
                width = layer.width
            else:
                self.head.append(UnitLength())

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        states = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        return self.head(torch.cat([_pool(mode, states, mask) for mode in self.pooling], dim=1))


class UnitLength(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=1)


def load_tower(encoder: Encoder) -> nn.Module:
    with _LOADING:
        try:
            if encoder.modules:
                tower: nn.Module = SentenceTower(encoder, encoder.modules)
            else:
                tower = ClipTower(encoder) if encoder.kind == "clip" else SiglipTower(encoder)
        except (OSError, ValueError, RuntimeError, KeyError, safetensors.SafetensorError) as error:
            raise WdsprepError(
                f"The weights of {encoder.files.name} do not load: {first_line(error)}. Copy or download them again."
            ) from error
    return tower.eval()


def _pool(mode: str, states: Tensor, mask: Tensor) -> Tensor:
    if mode == "cls":
        return states[:, 0]
    if mode == "lasttoken":
        return states[torch.arange(len(states), device=states.device), mask.sum(1) - 1]
    if mode == "max":
        return states.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)
    weights = (mask * mask.cumsum(1) if mode == "weightedmean" else mask)[..., None].to(states.dtype)
    total = weights.sum(1)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _place(encoder: Encoder) -> dict[str, Any]:
    """By name and commit, since a worker on another machine has another cache."""
    return {"revision": encoder.files.commit, "subfolder": encoder.subfolder}


def _config(encoder: Encoder) -> Any:
    config = transformers.AutoConfig.from_pretrained(encoder.files.name, trust_remote_code=False, **_place(encoder))
    return text_config(config)


def _pretrained(model_class: Any, encoder: Encoder, config: Any) -> Any:
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    # Or it would list every weight of the image tower as unexpected. Missing ones are checked below.
    logging.set_verbosity_error()
    if encoder.files.commit is None:
        logging.disable_progress_bar()
    # For a checkpoint without safetensors, transformers would fetch a converted copy too, and the exit would wait.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    try:
        model, found = model_class.from_pretrained(
            encoder.files.name,
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **_place(encoder),
        )
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
    absent = [*found["missing_keys"], *(mismatch[0] for mismatch in found["mismatched_keys"])]
    if needed := sorted(name for name in absent if not name.startswith("pooler.")):  # BERT's pooler is never read.
        raise WdsprepError(
            f"{encoder.files.name} lacks {len(needed)} of its text tower's weights, or has them in another shape, "
            f"such as {needed[0]}; they would be random. Use a checkpoint of the whole model, projection included."
        )
    return model


def _linear(encoder: Encoder, layer: Dense, inputs: int) -> nn.Linear:
    if path := encoder.files.fetch(f"{layer.folder}/model.safetensors"):
        weights = safetensors.torch.load_file(path)
    elif path := encoder.files.fetch(f"{layer.folder}/pytorch_model.bin"):
        weights = torch.load(path, map_location="cpu", weights_only=True)
    else:
        raise FileNotFoundError(f"{layer.folder} has no model.safetensors")
    linear = nn.Linear(inputs, layer.width, bias=layer.bias)
    linear.load_state_dict({name.removeprefix("linear."): value for name, value in weights.items()})
    return linear
