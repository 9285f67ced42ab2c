"""A weighted mix of datasets, and what they must have in common."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

from train_io.dataset import Dataset
from train_io.errors import DatasetError, redact, whole_number
from train_io.fields.tokens import sequence_traits
from train_io.format.foreign import field_names
from train_io.format.manifest import Manifest, Summary, kept_member


class Mix:
    """Datasets and their weights, to stand for a URL. An epoch is `epoch_size` rows, in those proportions throughout.

    >>> Loader(Mix({"s3://corpora/web": 0.9, "s3://corpora/code": 0.1}, epoch_size=1_000_000), batch_size=32)
    """

    def __init__(self, weights: Mapping[Any, float], epoch_size: int) -> None:
        self.epoch_size = whole_number("epoch_size", epoch_size, 1)
        if not isinstance(weights, Mapping) or not weights:
            raise ValueError("Mix needs a dict of at least one URL and its weight, such as {url: 1.0}.")
        for url, weight in weights.items():
            if not isinstance(weight, numbers.Real) or not 0 < float(weight) < math.inf:
                raise ValueError(f"the weight of {redact(str(url))} is {weight!r}. Give a number above 0.")
        self.weights = {url: float(weight) for url, weight in weights.items()}


def _traits(dataset: Dataset) -> dict[str, Any]:
    """What must agree between datasets that have it. Token files, for one, may name no tokenizer."""
    manifest = dataset.manifest
    traits: dict[str, Any] = {"the writer": dataset.codec.writer}
    if manifest.tokenizer and "vocabulary" in manifest.tokenizer:
        traits["the tokenizer"] = manifest.tokenizer["vocabulary"]
    traits["the main sequence of tokens"] = "stored" if manifest.sequence else "left out"
    if manifest.sequence:
        traits |= {f"sequence.{name}": value for name, value in sequence_traits(manifest.sequence).items()}
    traits |= _kept_traits(manifest)
    sources = dataset.layers[-1].manifest.recipe.get("sources", {}).values()
    traits["pair"] = "used" if any("pair" in source for source in sources) else "unused"
    traits |= {f"the kind of {name}": "a member" for name in field_names(manifest.tars(dataset.split).members)}
    for field in manifest.fields:
        traits[f"the kind of {field.name}"] = "array" if field.is_array else field.dtype
        if field.has_one_shape:  # Where the rows of any dataset differ in shape, all come as a list.
            traits[f"the shape of {field.name}"] = field.shape
    return traits


def _kept_traits(manifest: Manifest) -> dict[str, Any]:
    """A field that only some datasets have is left out of a batch. That must not change what the others mean."""
    fields = {field.name: field for field in manifest.fields}
    traits: dict[str, Any] = {"labels": "kept" if "labels" in fields else "derived"}
    for name, field in fields.items():
        if name in manifest.kept_sequences:
            has_mask = kept_member(name, "loss_mask") in fields
            content = f"tokens {'with' if has_mask else 'without'} a loss mask"
            traits[f"the padding side of {name}"] = manifest.kept_sequences[name].padding_side
            traits[f"the mode of {name}"] = manifest.kept_sequences[name].mode
        elif classes := manifest.summaries.get(name, Summary()).classes:
            content = f"the classes {', '.join(classes)}"
        elif field.dtype == "bfloat16":  # No other type is the same in memory.
            content = "bfloat16"
        else:
            content = "fractions" if field.dtype.startswith("float") else "whole numbers"
        if field.is_array:
            traits[f"the content of {name}"] = content
    return traits


def require_alike(datasets: Sequence[Dataset]) -> None:
    seen: dict[str, tuple[Dataset, Any]] = {}
    for dataset in datasets:
        for trait, value in _traits(dataset).items():
            first, expected = seen.setdefault(trait, (dataset, value))
            if value != expected:
                if trait == "the tokenizer":
                    names = [(each.manifest.tokenizer or {}).get("name") for each in (first, dataset)]
                    expected, value = f"{names[0]} ({expected})", f"{names[1]} ({value})"
                raise DatasetError(
                    f"cannot mix {first.store} and {dataset.store}: {trait} is {expected} in one and {value} in the "
                    "other. Write both with the same tokenizer, sequence and fields."
                )


def require_same_models(datasets: Sequence[Dataset], fields: Collection[str]) -> None:
    """The embeddings among `fields` must mean the same everywhere. A model is known by its content, not its name."""
    for field in fields:
        records = [
            (dataset, dataset.manifest.models[field]) for dataset in datasets if field in dataset.manifest.models
        ]
        for (first, expected), (second, found) in pairwise(records):
            for setting in ("fingerprint", "pooling", "normalize"):
                if expected.get(setting) != found.get(setting):
                    raise DatasetError(
                        f"cannot mix {first.store} and {second.store}: the model of {field} has the {setting} "
                        f"{expected.get(setting)} in one ({expected.get('model')}) and {found.get(setting)} in the "
                        f"other ({found.get('model')}), so their vectors do not compare. Write both with the same "
                        f"model and settings, or leave {field} out of fields."
                    )
