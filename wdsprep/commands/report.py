"""`wdsprep report`: one HTML page about a dataset, with no scripts and nothing fetched."""

import base64
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import yaml

from train_io.format.manifest import Manifest
from train_io.store.files import Store
from train_io.store.filesystems import is_local
from wdsprep.blobs.blob import BadBlobError
from wdsprep.commands.info import described
from wdsprep.commands.show import show
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.images.pixels import thumbnail

SAMPLES_A_SPLIT = 4
MAX_BARS = 32
MAX_CLASSES = 40
IMAGES_A_SAMPLE = 8


@dataclass(frozen=True)
class Bar:
    """The documents of more than the previous bar's `top` tokens, and at most this one's."""

    top: int
    documents: int


def report(
    url: str | os.PathLike[str], output: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> Path:
    """Write a page of lengths, sources, fields, padding, truncation, drops and samples, and return its path."""
    if not is_local(os.fspath(output)):
        raise RecipeError(f"a report is a local file, so it cannot go to {output}. Give a path such as report.html.")
    store = Store(url, storage_options)
    manifest = described(store)
    samples = {
        name: show(store.url, split=name, count=SAMPLES_A_SPLIT, storage_options=storage_options)
        for name, split in manifest.splits.items()
        if split.samples
    }
    page = _template().render(
        url=str(store),
        manifest=manifest,
        bars=length_bars(manifest),
        drops=sum((Counter(source.dropped) for source in manifest.sources.values()), Counter[str]()).most_common(),
        samples=samples,
        most_classes=MAX_CLASSES,
        most_images=IMAGES_A_SAMPLE,
        least_score=manifest.recipe.get("filter", {}).get("similarity", {}).get("min"),
        recipe=yaml.safe_dump(manifest.recipe, sort_keys=False, allow_unicode=True),
    )
    path = Path(os.fspath(output).removeprefix("file://")).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise WdsprepError(f"cannot write the report {path}: {error.strerror}. Choose another path.") from error
    return path


def length_bars(manifest: Manifest) -> list[Bar]:
    """The manifest's lengths in wider bins, one of which ends at the row length."""
    lengths = sum((Counter(source.lengths) for source in manifest.sources.values()), Counter[int]())
    if not lengths or manifest.sequence is None:
        return []
    limit = manifest.sequence.length
    doublings = range((max(1, min(*lengths, limit)) - 1).bit_length(), max(*lengths, limit).bit_length() + 1)
    tops = {limit, *(1 << power for power in doublings)}
    if len(doublings) <= MAX_BARS // 2:
        # Of the edges of the manifest's own bins, 11/8 is the nearest to halfway on a logarithmic axis.
        tops |= {(11 << power) // 8 for power in doublings[:-1]}
    documents = dict.fromkeys(sorted(tops), 0)
    for length, count in lengths.items():
        documents[next(top for top in documents if top >= length)] += count
    return [Bar(top, count) for top, count in documents.items()]


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number="{:,}".format, share_of=_share, thumbnail_url=_thumbnail_url)
    return environment.get_template("report.html.jinja")


def _thumbnail_url(image: bytes) -> str:
    """Always encoded anew, so that the page holds nothing but a small JPEG. Empty for a damaged image."""
    try:
        return f"data:image/jpeg;base64,{base64.b64encode(thumbnail(image)).decode()}"
    except BadBlobError:
        return ""


def _share(part: int, whole: int) -> str:
    share = part / whole if whole else 0
    return f"{share:.1%}" if share == 0 or share >= 0.0005 else "<0.1%"
