"""A tokenizer as the files that `save_pretrained` writes, which a dataset keeps and AutoTokenizer loads."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

PIPELINE_FILE = "tokenizer.json"
_CONFIG_FILE = "tokenizer_config.json"
_TEMPLATE_FILE = "chat_template.jinja"
_OF_THE_LOADING = ("is_local", "local_files_only", "name_or_path", "token", "use_auth_token", "proxies")

Files = dict[str, bytes]  # By their paths in the tokenizer's folder.


def files_of(tokenizer: Any) -> Files:
    """With the sides that were set on the object, and with nothing of where it was loaded from."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    config = json.loads(files[_CONFIG_FILE])
    public = {key: value for key, value in config.items() if key not in _OF_THE_LOADING and not _is_path(key, value)}
    sides = {"padding_side": tokenizer.padding_side, "truncation_side": tokenizer.truncation_side}
    return with_settings(files | {_CONFIG_FILE: json.dumps(public).encode()}, **sides)


def _is_path(key: str, value: Any) -> bool:
    return isinstance(value, str) and (key.endswith("_file") or (os.path.isabs(value) and not key.endswith("_token")))


def with_settings(files: Mapping[str, bytes], **settings: Any) -> Files:
    config = json.loads(files.get(_CONFIG_FILE, "{}")) | settings
    return {**files, _CONFIG_FILE: json.dumps(config, indent=2, sort_keys=True, ensure_ascii=False).encode()}


def with_generic_class(files: Mapping[str, bytes]) -> Files:
    """A model's own class rebuilds the pipeline. This one takes tokenizer.json as it is."""
    return with_settings(files, tokenizer_class="PreTrainedTokenizerFast")


def with_template(files: Mapping[str, bytes], template: str) -> Files:
    """In place of all that it has."""
    others = {name: data for name, data in files.items() if not name.endswith(".jinja")}
    return others | {_TEMPLATE_FILE: template.encode()}


def load_files(files: Mapping[str, bytes]) -> Any:
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(data)
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
