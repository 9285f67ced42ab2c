"""An embedding model's files, in a local folder or at one commit on the Hub, and what every model is described by."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from train_io.format.checksums import FileHasher
from wdsprep.errors import RecipeError, WdsprepError, first_line

SETTINGS = ["*.json", "*.txt", "*.model"]
WEIGHTS = ["*.safetensors", "*.bin"]
EXPORTS = ["onnx/*", "openvino/*"]


class SentenceModule(NamedTuple):
    """An entry of a sentence-transformers model's modules.json."""

    name: str  # Of its class, such as "Pooling".
    subfolder: str


@dataclass(frozen=True)
class ModelFiles:
    name: str
    commit: str | None  # None for a local folder.
    folder: str  # Holds the settings and the tokenizer. Weights are fetched by whoever runs the model.
    modules: tuple[SentenceModule, ...]  # Empty unless sentence-transformers saved the model.

    @property
    def is_sentence_transformer(self) -> bool:
        """That library's CLIP models do not count: each is a plain CLIP in a subfolder, with nothing after it."""
        return [module.name for module in self.modules] not in ([], ["CLIPModel"])

    @property
    def transformer_subfolder(self) -> str:
        """Where config.json, the weights and the tokenizer are."""
        return self.modules[0].subfolder if self.modules else ""

    @property
    def transformer_folder(self) -> str:
        return str(Path(self.folder, self.transformer_subfolder))

    def settings(self, name: str) -> Any:
        """The content of a JSON file, or None where the model has no such file."""
        return _read_json(Path(self.folder, name))

    def model_type(self) -> str | None:
        """Such as "clip" or "bert". None where the model has no config.json."""
        config = _read_json(Path(self.transformer_folder, "config.json")) or {}
        return config.get("model_type")

    def tower_config(self, side: Literal["text", "vision"]) -> Any:
        """transformers' config of one tower. It goes by name and commit, since another machine has another cache."""
        from transformers import AutoConfig

        whole = AutoConfig.from_pretrained(
            self.name, revision=self.commit, subfolder=self.transformer_subfolder, trust_remote_code=False
        )
        tower = getattr(whole, f"{side}_config", whole)
        if whole.model_type == "clip":
            tower.projection_dim = whole.projection_dim  # The tower's own value is unused, and often only a default.
        return tower

    @contextlib.contextmanager
    def explaining_damage(self, companion: str) -> Iterator[None]:
        """Around loading the model's settings and its `companion`, such as its tokenizer."""
        try:
            yield
        except (OSError, ValueError, KeyError, TypeError, ImportError) as error:
            raise WdsprepError(
                f"The settings or the {companion} of the embedding model {self.name} do not load: {first_line(error)}. "
                f"Check that it has every file that save_pretrained writes, for the model and its {companion}."
            ) from error

    def fingerprint(self) -> str:
        """The commit, or a checksum of a folder's settings and weights."""
        if self.commit is not None:
            return self.commit
        hasher, root = FileHasher(), Path(self.folder)
        # Not the whole tree, which may also hold a trainer's checkpoints.
        subfolders = {"", *(module.subfolder for module in self.modules)}
        paths = {path for name in subfolders for pattern in SETTINGS + WEIGHTS for path in (root / name).glob(pattern)}
        for path in sorted(filter(Path.is_file, paths)):
            hasher.update(f"{path.relative_to(root).as_posix()}\0{path.stat().st_size}\0".encode())
            with path.open("rb") as file:
                while block := file.read(1 << 24):
                    hasher.update(block)
        return hasher.hexdigest()


@dataclass(frozen=True, kw_only=True)
class EmbeddingModel:
    """Everything that decides a model's vectors; small enough to send to a worker."""

    files: ModelFiles
    kind: Literal["clip", "siglip", "sentence-transformers"]
    fingerprint: str
    compute_dtype: str  # The name of the torch dtype to run it in, until that overflows.
    pooling: str
    width: int
    normalizes: bool = False

    @property
    def record(self) -> dict[str, Any]:
        """What the manifest says of it."""
        return {
            "model": self.files.name,
            "revision": self.files.commit,
            "fingerprint": self.fingerprint,
            "kind": self.kind,
            "pooling": self.pooling,
            "normalize": self.normalizes,
        }


def locate(name: str, revision: str | None) -> ModelFiles:
    """Find a model, and pin a Hub model to the commit that `revision` names now."""
    if Path(name).is_dir():
        if revision is not None:
            raise RecipeError(f"The embedding model {name} is a folder, so revision cannot apply; remove it.")
        return ModelFiles(name, None, name, _read_modules(name, name))
    if Path(name).is_absolute() or name.startswith("."):
        raise WdsprepError(f"The embedding model {name} is no folder. Give a folder that save_pretrained wrote.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars():
            folder = snapshot_download(name, revision=revision, allow_patterns=SETTINGS, ignore_patterns=EXPORTS)
    except (OSError, ValueError) as error:
        wanted = f"{name} at revision {revision}" if revision else name
        raise WdsprepError(
            f"The embedding model {wanted} is no folder here, and the Hub did not give it: {first_line(error)}. "
            "Check the name and the connection, and set HF_TOKEN if the model is private or gated."
        ) from error
    return ModelFiles(name, Path(folder).name, folder, _read_modules(name, folder))


def _read_modules(name: str, folder: str) -> tuple[SentenceModule, ...]:
    path = Path(folder, "modules.json")
    modules = []
    for entry in _read_json(path) or []:
        if not (isinstance(entry, dict) and "type" in entry and "path" in entry):
            raise WdsprepError(f"{path} has {entry!r} for a module, with no type or path. Save the model again.")
        class_path, subfolder = entry["type"], entry["path"]
        if not class_path.startswith("sentence_transformers."):
            raise refusal(name, f"its module {class_path} is custom code")
        if subfolder.startswith("/") or ".." in subfolder.split("/"):
            raise refusal(name, f"its module folder {subfolder} lies outside the model")
        modules.append(SentenceModule(class_path.rpartition(".")[2], subfolder))
    return tuple(modules)


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else None
    except ValueError as error:
        raise WdsprepError(f"{path} is not JSON ({error}). Copy or download the model again.") from error


def refusal(name: str, reason: str) -> RecipeError:
    return RecipeError(f"{name} cannot be used in embed: {reason}. Choose another model.")
