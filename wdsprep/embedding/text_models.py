"""Describes a model that embeds texts, from its settings and its tokenizer. No weights are loaded here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from wdsprep.embedding.files import EmbeddingModel, ModelFiles, locate, refusal
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.recipe.schema import Embed

_CLIP_TYPES = ("clip", "clip_text_model")
_SIGLIP_TYPES = ("siglip", "siglip_text_model", "siglip2", "siglip2_text_model")
# These families outgrow the range of float16, which T5 hides by clamping its activations.
_BFLOAT16_FAMILIES = ("t5", "mt5", "umt5", "gemma")
# Of sentence_bert_config.json. Other settings change how a text is tokenized, or reach from_pretrained unchecked.
_SUPPORTED_SETTINGS = {
    *("max_seq_length", "do_lower_case", "transformer_task", "modality_config", "module_output_name"),
    *("unpad_inputs", "query_length", "document_length"),  # These change no vector of a plain `encode`.
}
# Of its arguments for transformers. The recipe sets the precision, we obey the length, and the rest change no vector.
_MODEL_ARGUMENTS = {"dtype", "torch_dtype", "attn_implementation", "add_pooling_layer"}
_TOKENIZER_ARGUMENTS = {"model_max_length", "padding_side"}
_SUPPORTED_ARGUMENTS = {  # Under their earlier and later names.
    "model_args": _MODEL_ARGUMENTS,
    "model_kwargs": _MODEL_ARGUMENTS,
    "tokenizer_args": _TOKENIZER_ARGUMENTS,
    "processor_kwargs": _TOKENIZER_ARGUMENTS,
}


@dataclass(frozen=True, kw_only=True)
class TextModel(EmbeddingModel):
    """Adds the way from a text to ids."""

    prompt: str = ""
    lower_case: bool = False
    max_tokens: int  # The prompt and special tokens included.
    vocab_size: int
    pad_id: int
    eos_id: int | None
    pads_left: bool = False
    takes_mask: bool

    def text_to_tokenize(self, text: str) -> str:
        """With the model's default prompt, and in lower case where the tokenizer does not see to that."""
        text = self.prompt + text
        if not self.lower_case:
            return text
        if self.kind == "sentence-transformers":  # It lowers each letter alone, so a word's last sigma is no ς.
            text = text.replace("Σ", "σ")
        return text.lower()

    @property
    def record(self) -> dict[str, Any]:
        return super().record | {"max_tokens": self.max_tokens}


def describe_text_model(embed: Embed) -> TextModel:
    """Find the model, pin its revision, and refuse it unless we can give the vectors that its own library gives."""
    files = locate(embed.model, embed.revision)
    with files.explaining_damage("tokenizer"):
        describe = _describer_for(files)
        config = files.tower_config("text")
        tokenizer = _load_tokenizer(files)
        return describe(
            files,
            config,
            tokenizer,
            compute_dtype=_compute_dtype(embed, config),
            vocab_size=config.vocab_size,
            pad_id=tokenizer.pad_token_id or 0,
            eos_id=tokenizer.eos_token_id,
        )


def _describer_for(files: ModelFiles) -> Callable[..., TextModel]:
    if files.is_sentence_transformer:
        _check_modules(files)
        return _describe_sentence_transformer
    model_type = files.model_type()
    if model_type in _CLIP_TYPES:
        return _describe_clip
    if model_type in _SIGLIP_TYPES:
        return _describe_siglip
    found = f"is of the kind {model_type!r} and has no modules.json" if model_type else "has no config.json"
    raise RecipeError(
        f"The embedding model {files.name} {found}, so how to pool it is unknown. "
        "Use a CLIP, SigLIP or sentence-transformers model."
    )


def _load_tokenizer(files: ModelFiles) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(files.transformer_folder, trust_remote_code=False)
    # Without its files, AutoTokenizer builds a tokenizer of only special tokens, and every text gets one vector.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise WdsprepError(
            f"The embedding model {files.name} has no tokenizer. Save its tokenizer into the same folder."
        )
    return tokenizer


def _compute_dtype(embed: Embed, config: Any) -> str:
    if embed.precision == "float32":
        return "float32"
    return "bfloat16" if config.model_type.startswith(_BFLOAT16_FAMILIES) else "float16"


def _describe_clip(files: ModelFiles, config: Any, tokenizer: Any, **common: Any) -> TextModel:
    if tokenizer("")["input_ids"][-1:] != [tokenizer.eos_token_id]:
        raise WdsprepError(
            f"The tokenizer of {files.name} does not end a text with its eos_token, where CLIP pools. "
            "Save the model's own tokenizer into its folder."
        )
    return TextModel(
        files=files,
        kind="clip",
        fingerprint=files.fingerprint(),
        max_tokens=config.max_position_embeddings,
        takes_mask=False,  # Attention is causal, so no token sees the padding on its right.
        pooling="eos",
        width=config.projection_dim,
        **common,
    )


def _describe_siglip(files: ModelFiles, config: Any, tokenizer: Any, **common: Any) -> TextModel:
    if tokenizer.pad_token_id is None:
        raise WdsprepError(f"The tokenizer of {files.name} has no pad_token, which SigLIP reads. Use the model's own.")
    # SigLIP 2 was trained on lower case and its settings say so, but they name Gemma's tokenizer, which keeps case.
    keeps_case = tokenizer("A Cat")["input_ids"] != tokenizer("a cat")["input_ids"]
    lower_case = keeps_case and bool(tokenizer.init_kwargs.get("do_lower_case"))
    return TextModel(
        files=files,
        kind="siglip",
        # Vectors of texts that kept their capitals must not pass for these.
        fingerprint=files.fingerprint() + ("-lower-case" if lower_case else ""),
        lower_case=lower_case,
        max_tokens=config.max_position_embeddings,
        pads_left=tokenizer.padding_side == "left",
        # Whether a checkpoint was trained with a mask shows only in what its tokenizer returns.
        takes_mask="attention_mask" in tokenizer.model_input_names,
        pooling="last_position",
        width=config.projection_size,
        **common,
    )


def _describe_sentence_transformer(files: ModelFiles, config: Any, tokenizer: Any, **common: Any) -> TextModel:
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    transformer_module, pooling_module, *later_modules = files.modules
    settings = Transformer.load_config(files.folder, transformer_module.subfolder)
    overall = files.settings("config_sentence_transformers.json") or {}
    _check_plain_text_input(files, settings, overall, tokenizer)

    pooling = Pooling.load(files.folder, pooling_module.subfolder)
    pooling_modes = [pooling.pooling_mode] if isinstance(pooling.pooling_mode, str) else pooling.pooling_mode
    full_width = config.hidden_size * len(pooling_modes)  # Pooling never uses its own figure, which may be wrong.
    for module in later_modules:
        if module.name == "Dense":
            dense = Dense.load_config(files.folder, module.subfolder)
            activation = dense.get("activation_function", "torch.nn.Tanh")
            if not activation.startswith("torch.nn."):  # For most, the library would warn, and run tanh instead.
                raise refusal(files.name, f"{module.subfolder} has the custom activation {activation}")
            full_width = dense["out_features"]
    width = min(full_width, overall.get("truncate_dim") or full_width)

    tokenizer_arguments = settings.get("tokenizer_args") or settings.get("processor_kwargs") or {}
    max_tokens = (
        tokenizer_arguments.get("model_max_length") or settings.get("max_seq_length") or tokenizer.model_max_length
    )
    return TextModel(
        files=files,
        kind="sentence-transformers",
        fingerprint=files.fingerprint(),
        prompt=(overall.get("prompts") or {}).get(overall.get("default_prompt_name")) or "",
        lower_case=bool(settings.get("do_lower_case")),
        max_tokens=min(max_tokens, getattr(config, "max_position_embeddings", 1 << 20)),
        takes_mask=True,
        pooling="+".join(pooling_modes),
        width=width,
        normalizes=files.modules[-1].name == "Normalize" and width == full_width,
        **common,
    )


def _check_modules(files: ModelFiles) -> None:
    """The width of these modules' vectors follows from their settings, so planning needs no weights."""
    names = [module.name for module in files.modules]
    if names[:2] != ["Transformer", "Pooling"] or not set(names[2:]) <= {"Dense", "Normalize"}:
        listed = ", ".join(names)
        raise refusal(files.name, f"its modules are {listed}, not Transformer, Pooling, then Dense or Normalize")


def _check_plain_text_input(
    files: ModelFiles, settings: dict[str, Any], overall: dict[str, Any], tokenizer: Any
) -> None:
    """Workers tokenize, and the model gets only ids and a mask. So `encode` must do no more to a text than they do."""
    model_class = overall.get("model_type", "SentenceTransformer")
    if model_class != "SentenceTransformer":
        raise refusal(files.name, f"it is a {model_class}, and no SentenceTransformer")
    task = settings.get("transformer_task", "feature-extraction")
    if task != "feature-extraction":
        raise refusal(files.name, f"its transformer_task is {task}, not feature-extraction")
    if "message" in settings["modality_config"]:
        raise refusal(files.name, "it puts each text through a chat template")
    if any(tokenizer("a").get("token_type_ids", [])):
        raise refusal(files.name, "its tokenizer gives a single text several token types")
    for key, value in settings.items():
        if key in _SUPPORTED_ARGUMENTS:
            if others := sorted(value.keys() - _SUPPORTED_ARGUMENTS[key]):
                raise refusal(files.name, f"its sentence_bert_config.json sets {key}.{others[0]}")
        elif value and key not in _SUPPORTED_SETTINGS:
            raise refusal(files.name, f"its sentence_bert_config.json sets {key} to {value}")
