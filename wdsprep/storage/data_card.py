"""README.md, whose front matter tells `datasets.load_dataset` which files are which split."""

import fnmatch
import re
from collections.abc import Collection

import yaml

from train_io.errors import printable
from train_io.format.layout import member_suffix
from train_io.format.manifest import Manifest
from wdsprep.console import shape_text

CARD_NAME = "README.md"


def _inert(text: str) -> str:
    """Names come from recipes and data, so all that could be markup becomes a character reference."""
    return re.sub(r"[^A-Za-z0-9 ,/-]|(?<=/)/", lambda found: f"&#{ord(found[0])};", printable(text))


def data_card(manifest: Manifest, other_files: Collection[str]) -> str:
    """`other_files` lie in the same folder, and are not ours."""

    def files(split: str) -> str | list[str]:
        pattern = f"{split}-*.tar"
        return [shard.url for shard in manifest.shards(split)] if fnmatch.filter(other_files, pattern) else pattern

    data_files = [{"split": name, "path": files(name)} for name, split in manifest.splits.items() if split.samples]
    front = {"configs": [{"config_name": "default", "data_files": data_files}], "tags": ["webdataset"]}
    tokenizer = f"the tokenizer {_inert(manifest.tokenizer['name'])}" if manifest.tokenizer else "token files"
    lines = [
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---\n",
        "# Tokenized WebDataset shards\n",
        f"Written by wdsprep from {tokenizer}. `manifest.json` has the recipe, the counts and the checksums.\n",
        "| split | rows | tokens |\n|---|---|---|",
        *(f"| `{name}` | {split.samples:,} | {split.tokens:,} |" for name, split in manifest.splits.items()),
        "\n| member | type | shape of a row |\n|---|---|---|",
        *(f"| `{member_suffix(f, manifest.group)}` | {f.dtype} | {shape_text(f.shape)} |" for f in manifest.fields),
        *([f"\nEach key holds up to {manifest.group} rows, along a first axis."] if manifest.group > 1 else []),
        "\n| source | documents | tokens |\n|---|---|---|",
        *(
            f"| {_inert(name)} | {counts.documents:,} | {counts.tokens:,} |"
            for name, counts in manifest.sources.items()
        ),
    ]
    return "\n".join(lines) + "\n"
