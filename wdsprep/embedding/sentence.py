"""What a sentence-transformers folder asks for after its transformer, read without that package."""

from dataclasses import dataclass
from typing import Any

from wdsprep.embedding.files import ModelFiles
from wdsprep.errors import RecipeError

# In the order in which the library concatenates them.
POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")


@dataclass(frozen=True)
class Dense:
    folder: str
    width: int
    bias: bool
    activation: str


@dataclass(frozen=True)
class Normalize:
    pass


@dataclass(frozen=True)
class Modules:
    folders: tuple[str, ...]  # One a module; the first holds the transformer and its tokenizer.
    pooling: tuple[str, ...]
    head: tuple[Dense | Normalize, ...]
    max_tokens: int | None
    lower_case: bool


def clip_folder(files: ModelFiles) -> str | None:
    """The library's CLIP models are a plain CLIP in a subfolder, and nothing after it."""
    listed = files.settings("modules.json") or []
    if [_module_name(module["type"]) for module in listed] != ["CLIPModel"]:
        return None
    return _folders(files, listed)[0]


def read_modules(files: ModelFiles) -> Modules | None:
    """The model's modules, or None if it is no sentence-transformers model."""
    listed = files.settings("modules.json")
    if listed is None:
        return None
    names = [_module_name(module["type"]) for module in listed]
    if names[:2] != ["Transformer", "Pooling"] or not set(names[2:]) <= {"Dense", "Normalize"}:
        raise _refusal(files, f"its modules are {', '.join(names)}, not Transformer, Pooling, then Dense or Normalize")
    folders = _folders(files, listed)

    overall = files.settings("config_sentence_transformers.json") or {}
    if prompt := (overall.get("prompts") or {}).get(overall.get("default_prompt_name")):
        raise RecipeError(
            f"{files.name} puts {prompt!r} before every text. Write that into the embedding's text template, and use "
            "a copy of the model without default_prompt_name in config_sentence_transformers.json."
        )
    transformer = files.settings(f"./{folders[0]}/sentence_bert_config.json") or {}
    return Modules(
        folders=folders,
        pooling=_pooling(files, files.settings(f"./{folders[1]}/config.json") or {}),
        head=tuple(
            _dense(files, folder) if name == "Dense" else Normalize()
            for name, folder in zip(names[2:], folders[2:], strict=True)
        ),
        max_tokens=transformer.get("max_seq_length"),
        lower_case=bool(transformer.get("do_lower_case")),
    )


def _folders(files: ModelFiles, listed: list[dict[str, Any]]) -> tuple[str, ...]:
    folders = tuple(module["path"] for module in listed)
    if outside := [folder for folder in folders if folder.startswith("/") or ".." in folder.split("/")]:
        raise _refusal(files, f"its module folder {outside[0]} lies outside the model")
    return folders


def _module_name(dotted: str) -> str:
    """A class of the library's own has a short name. A custom one may do anything, whatever it is called."""
    return dotted.rpartition(".")[2] if dotted.startswith("sentence_transformers.") else f"{dotted} (custom)"


def _pooling(files: ModelFiles, settings: dict[str, Any]) -> tuple[str, ...]:
    modes = settings.get("pooling_mode") or [mode for flag, mode in POOLING_FLAGS.items() if settings.get(flag)]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or not set(modes) <= set(POOLING_FLAGS.values()):
        raise _refusal(files, f"its pooling is {modes or 'missing'}, not one of {', '.join(POOLING_FLAGS.values())}")
    return tuple(modes)


def _dense(files: ModelFiles, folder: str) -> Dense:
    settings = files.settings(f"./{folder}/config.json") or {}
    activation = settings.get("activation_function", "torch.nn.Tanh")
    name = activation.rpartition(".")[2]
    if not activation.startswith("torch.nn.") or name not in ACTIVATIONS:
        raise _refusal(files, f"{folder} has the activation {activation}, not one of {', '.join(ACTIVATIONS)}")
    if settings.get("use_residual") or settings.get("module_input_name", "sentence_embedding") != "sentence_embedding":
        raise _refusal(files, f"{folder} is not a plain layer on the pooled vector")
    return Dense(folder, settings["out_features"], settings.get("bias", True), name)


def _refusal(files: ModelFiles, reason: str) -> RecipeError:
    return RecipeError(f"{files.name} cannot be used in embed: {reason}. Choose another model.")
