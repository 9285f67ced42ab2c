"""The pipeline that AutoTokenizer really builds, which is not always the one in tokenizer.json.

Loading AutoTokenizer takes seconds, so the result is cached by the files' content and the libraries' versions.
"""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import msgspec

from train_io.format.checksums import file_checksum, json_checksum
from wdsprep import __version__
from wdsprep.cache import cache_folder
from wdsprep.errors import RecipeError, WdsprepError, first_line
from wdsprep.storage.folder import Folder
from wdsprep.tokenizing.pipeline_json import decoder_json, differing_own_json, load_tokenizer
from wdsprep.tokenizing.saved_files import PIPELINE_FILE, Files, files_of, load_files, with_template

_PROBE = 'Hello,  wörld 12345!\n\tsay "it\'s" 你好 🙂 e\u0301 '
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx", ".gguf", ".ot", ".tar")
_WHISPERS_START = "<|startoftranscript|>"  # The model puts it before its labels itself, so its collator removes it.
_MAX_FILE_BYTES = 256 << 20


class TargetForm(msgspec.Struct, frozen=True):
    """How a tokenizer encodes `text_target`, which for mBART, NLLB and Marian differs from a source text."""

    prefix: list[int] = []
    suffix: list[int] = []
    probe_ids: list[int] = []
    fault: str | None = None  # Why it cannot encode one.


class ResolvedTokenizer(msgspec.Struct, frozen=True, kw_only=True):
    """All that decides the ids."""

    name: str = ""
    revision: str | None = None
    fingerprint: str = ""  # Of everything below.
    json: str | None  # What `tokenizers` loads. None where only transformers' own Python gives the right ids.
    prefix: list[int]  # The special tokens around a text.
    suffix: list[int]
    highest_id: int
    eos_id: int | None
    pad_id: int | None
    unknown_id: int | None  # What stands for text that the vocabulary cannot spell.
    has_token_types: bool  # Whether its model takes token_type_ids.
    target: TargetForm
    encodes_targets: bool = False  # True in the result of `for_targets`.
    padding_side: Literal["left", "right"]
    truncation_side: Literal["left", "right"]
    chat_template: str | dict[str, str] | None
    named_tokens: dict[str, Any]  # Such as bos_token, which chat templates print.
    vocabulary: str  # A checksum of what each id means, which no upgrade of a library changes.
    probe_ids: list[int]  # Where `json` is None, these stand for it in the fingerprint.
    saved_files: Files  # What `save_pretrained` writes, without a tokenizer.json that `json` is.
    # The rest decide no id, and are left out of the fingerprint.
    decoder_json: str | None  # Where `json` is None: one that can only turn ids into text, for `show`.
    own_json: str | None = None  # The model's tokenizer.json, where AutoTokenizer builds another pipeline.
    template_file: str | None = None  # Where `chat_template` is from, if the recipe replaces the model's.
    is_object: bool = False  # Then `name` is only a label.

    @property
    def files(self) -> Files:
        """The folder that AutoTokenizer loads it from."""
        return self.saved_files | ({PIPELINE_FILE: self.json.encode()} if self.json else {})

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def for_targets(self) -> "ResolvedTokenizer":
        """The tokenizer of `labels`. Only transformers' own Python can switch to a target's vocabulary."""
        changed = msgspec.structs.replace(self, prefix=self.target.prefix, suffix=self.target.suffix)
        if self.target.probe_ids == self.probe_ids:
            return changed
        return msgspec.structs.replace(changed, json=None, saved_files=self.files, own_json=None, encodes_targets=True)


@functools.lru_cache(maxsize=4)
def _load_auto_tokenizer(name: str, revision: str | None, content: str) -> Any:
    from transformers import AutoTokenizer

    try:
        # Where mistral-common is installed, Tekken would otherwise get a class without a pipeline or a chat template.
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False, mistral_format=False)
    except Exception as error:
        raise WdsprepError(
            f"cannot load the tokenizer {name}: {first_line(error)}\n"
            "Give a Hub name such as openai-community/gpt2 (a gated one needs HF_TOKEN), or a save_pretrained folder."
        ) from error


def auto_tokenizer(resolved: ResolvedTokenizer) -> Any:
    if resolved.is_object:
        return load_files(resolved.files)
    return _load_auto_tokenizer(resolved.name, resolved.revision, resolved.fingerprint)


def resolve_tokenizer(name: str, revision: str | None = None) -> ResolvedTokenizer:
    if os.path.isabs(name):
        revision, content = None, _folder_checksum(name)
    else:
        revision = _commit(name, revision)
        content = f"{name}@{revision}"

    def load_and_inspect() -> ResolvedTokenizer:
        resolved = inspect_tokenizer(_load_auto_tokenizer(name, revision, content), name)
        own_json = differing_own_json(name, revision, json.loads(resolved.json)) if resolved.json else None
        return msgspec.structs.replace(resolved, own_json=own_json)

    return msgspec.structs.replace(cached_resolution(content, load_and_inspect), name=name, revision=revision)


def cached_resolution(content: str, resolve: Callable[[], ResolvedTokenizer]) -> ResolvedTokenizer:
    """`content` says which tokenizer it is."""
    key = json_checksum([content, __version__, version("transformers"), version("tokenizers")])
    cache = Folder(cache_folder() / "tokenizers")
    resolved = _cached(Path(cache.url_of(f"{key}.json")))
    if resolved is None:
        resolved = resolve()
        with contextlib.suppress(WdsprepError):  # A read-only home only costs time.
            cache.write(f"{key}.json", msgspec.json.encode(resolved))
    return resolved


def with_chat_template(resolved: ResolvedTokenizer, file: str) -> ResolvedTokenizer:
    """The template counts in the fingerprint by its content, as the model's own would."""
    try:
        template = Path(file).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "it is not UTF-8 text"
        raise RecipeError(
            f"cannot read tokenizer.chat_template, {file[:300]}: {reason}. Give the path of a Jinja file."
        ) from error
    if not template.strip():
        raise RecipeError(f"tokenizer.chat_template, {file}, is empty. Give the path of a Jinja file.")
    files = with_template(resolved.saved_files, template)
    changed = msgspec.structs.replace(resolved, chat_template=template, template_file=file, saved_files=files)
    return with_fingerprint(changed)


def with_fingerprint(resolved: ResolvedTokenizer) -> ResolvedTokenizer:
    return msgspec.structs.replace(resolved, fingerprint=_fingerprint(resolved))


def _fingerprint(resolved: ResolvedTokenizer) -> str:
    hashed = msgspec.structs.asdict(resolved) | {"name": "", "revision": None, "fingerprint": ""}
    del hashed["decoder_json"], hashed["own_json"], hashed["template_file"], hashed["is_object"]
    return file_checksum(msgspec.json.encode(hashed))


def _cached(path: Path) -> ResolvedTokenizer | None:
    try:
        resolved = msgspec.json.decode(path.read_bytes(), type=ResolvedTokenizer)
    except (OSError, ValueError):
        return None
    return resolved if resolved.fingerprint == _fingerprint(resolved) else None


def _folder_checksum(folder: str) -> str:
    if not os.path.isdir(folder):
        raise WdsprepError(f"the tokenizer {folder} is not a folder. Give one that save_pretrained wrote.")
    files = [*Path(folder).glob("*"), *Path(folder).glob("additional_chat_templates/*")]
    small = [f for f in files if f.is_file() and f.suffix not in _WEIGHTS and f.stat().st_size < _MAX_FILE_BYTES]
    return json_checksum({file.name: file_checksum(file.read_bytes()) for file in small})


def _commit(name: str, revision: str | None) -> str:
    """The commit that `revision` names now or, where the Hub is out of reach, named when it was last fetched."""
    if revision and re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    from huggingface_hub import hf_hub_download

    failure = None
    for file in ("tokenizer_config.json", "config.json", "tokenizer.json"):
        try:
            return Path(hf_hub_download(name, file, revision=revision)).parent.name
        except Exception as error:
            failure = failure or error
    status = getattr(getattr(failure, "response", None), "status_code", None)
    reason = f"the Hub answered {status}" if status else first_line(failure)
    raise WdsprepError(
        f"cannot find the tokenizer {name}{f' at revision {revision}' if revision else ''}: {reason}\n"
        "Check the name (a gated one needs HF_TOKEN), or give a folder that save_pretrained wrote."
    ) from failure


def inspect_tokenizer(tokenizer: Any, name: str) -> ResolvedTokenizer:
    def encode(text: str, specials: bool) -> list[int]:
        return tokenizer(text, add_special_tokens=specials, split_special_tokens=True, verbose=False)["input_ids"]

    vocabulary = tokenizer.get_vocab()
    if len(vocabulary) <= len(set(tokenizer.all_special_tokens)):  # transformers builds such a one without a word.
        raise WdsprepError(f"the tokenizer {name} has no vocabulary. Its folder needs tokenizer.json or the like.")
    body, whole = encode(_PROBE, False), encode(_PROBE, True)
    if (around := _around(body, whole)) is None:
        raise WdsprepError(f"the tokenizer {name} changes a text's ids when it adds special tokens; use another.")
    serialised = _serialised(tokenizer, body)
    files = files_of(tokenizer)
    resolved = ResolvedTokenizer(
        json=serialised,
        prefix=around[0],
        suffix=around[1],
        highest_id=max(*vocabulary.values(), *whole),
        eos_id=tokenizer.eos_token_id,
        pad_id=tokenizer.pad_token_id,
        # Vocabularies that can spell anything, such as GPT-2's, name their eos for it.
        unknown_id=None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id,
        has_token_types="token_type_ids" in tokenizer(_PROBE, _PROBE, verbose=False),
        target=_target_form(tokenizer),
        padding_side=tokenizer.padding_side,
        truncation_side=tokenizer.truncation_side,
        chat_template=tokenizer.chat_template,
        named_tokens=tokenizer.special_tokens_map,
        vocabulary=json_checksum(vocabulary),
        probe_ids=body,
        saved_files={file: data for file, data in files.items() if not (serialised and file == PIPELINE_FILE)},
        decoder_json=None if serialised else decoder_json(vocabulary),
    )
    return with_fingerprint(resolved)


def _around(body: list[int], whole: list[int]) -> tuple[list[int], list[int]] | None:
    """The special tokens before and after a text's own ids."""
    start = next((at for at in range(len(whole) + 1) if whole[at : at + len(body)] == body), None)
    return None if start is None else (whole[:start], whole[start + len(body) :])


def _target_form(tokenizer: Any) -> TargetForm:
    if getattr(tokenizer, "tgt_lang", "") is None:
        return TargetForm(fault="it has no target language")
    try:
        body, whole = (
            tokenizer(text_target=_PROBE, add_special_tokens=specials, split_special_tokens=True)["input_ids"]
            for specials in (False, True)
        )
    except Exception as error:
        return TargetForm(fault=first_line(error))
    prefix, suffix = _around(body, whole) or ([], [])
    if tokenizer.unk_token_id in {*prefix, *suffix} - {tokenizer.eos_token_id}:
        return TargetForm(fault="its target language is not in its vocabulary")
    if tokenizer.convert_ids_to_tokens(prefix[:1]) == [_WHISPERS_START]:
        prefix = prefix[1:]
    return TargetForm(prefix, suffix, body)


def _serialised(tokenizer: Any, probe_ids: list[int]) -> str | None:
    """It passes through Python's json and never Rust's, which reads a Unigram model's scores inexactly."""
    try:
        pipeline = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        text = json.dumps(pipeline, ensure_ascii=False, separators=(",", ":"))
        ids = load_tokenizer(text).encode(_PROBE, add_special_tokens=False).ids
    except Exception:  # It has no Rust back end, or one with Python parts.
        return None
    return text if ids == probe_ids else None
