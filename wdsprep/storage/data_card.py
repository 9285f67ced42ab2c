"""README.md, whose front matter tells `datasets.load_dataset` which files are which split."""

import fnmatch
import re
from collections.abc import Collection, Mapping

import yaml

from train_io.errors import printable
from train_io.format.layout import member_suffix
from train_io.format.manifest import Manifest
from wdsprep.console import shape_text

CARD_NAME = "README.md"
_ON_BASE = (
    "It is built on another dataset, which `base` in the manifest names. Any tars here hold only the members below, "
    "under that dataset's keys. `train_io.Loader` gives the whole rows."
)


def _inert(text: str) -> str:
    """Names come from recipes and data, so all that could be markup becomes a character reference."""
    return re.sub(r"[^A-Za-z0-9 ,/-]|(?<=/)/", lambda found: f"&#{ord(found[0])};", printable(text))


def data_card(manifest: Manifest, other_files: Collection[str]) -> str:
    """`other_files` lie in the same folder, and are not ours."""

    def files(split: str) -> str | list[str]:
        pattern = f"{split}-*.tar"
        return [shard.url for shard in manifest.shards(split)] if fnmatch.filter(other_files, pattern) else pattern

    tokenizer = f" with the tokenizer {_inert(manifest.tokenizer['name'])}" if manifest.tokenizer else ""
    splits = [[f"`{name}`", f"{split.samples:,}", f"{split.tokens:,}"] for name, split in manifest.splits.items()]
    sources = [[_inert(name), f"{each.documents:,}", f"{each.tokens:,}"] for name, each in manifest.sources.items()]
    members = [[f"`{member_suffix(f, manifest.group)}`", f.dtype, shape_text(f.shape)] for f in manifest.fields]
    width = 3 if manifest.sequence else 2  # Without the column of tokens.
    paragraphs = [
        _front_matter({name: files(name) for name in manifest.splits if manifest.shards(name)}, tags=["webdataset"]),
        "# WebDataset shards",
        f"Written by wdsprep{tokenizer}. `manifest.json` has the recipe, the counts and the checksums.",
        *([_ON_BASE] if manifest.base else []),
        _table(["split", "rows", "tokens"][:width], splits),
        *([_table(["member", "type", "shape of a row"], members)] if not manifest.foreign else []),
        *([f"Each key holds up to {manifest.group} rows, along a first axis."] if manifest.group > 1 else []),
        _table(["source", "documents", "tokens"][:width], sources),
    ]
    return "\n\n".join(paragraphs) + "\n"


def parquet_card(files: Mapping[str, list[str]], has_tokenizer: bool) -> str:
    """For an export. `files` are by split."""
    tokenizer = " The folder `tokenizer` is for `AutoTokenizer.from_pretrained`." if has_tokenizer else ""
    return f"{_front_matter(files)}\n\n# Parquet files\n\nExported by wdsprep.{tokenizer}\n"


def _front_matter(files: Mapping[str, str | list[str]], **more: list[str]) -> str:
    data_files = [{"split": split, "path": path} for split, path in files.items()]
    front = {"configs": [{"config_name": "default", "data_files": data_files}], **more}
    return f"---\n{yaml.safe_dump(front, sort_keys=False)}---"


def _table(titles: list[str], rows: list[list[str]]) -> str:
    """Of as many columns as there are titles."""
    return "\n".join(f"| {' | '.join(row[: len(titles)])} |" for row in [titles, ["---"] * len(titles), *rows])
