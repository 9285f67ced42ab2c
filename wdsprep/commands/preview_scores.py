"""The similarity scores of a preview's sample, from which a user chooses `filter.similarity.min`."""

from collections.abc import Sequence

import numpy as np

from wdsprep.console import counted, warn
from wdsprep.fields.embedded_filter import cosines
from wdsprep.fields.embedding import EmbeddingField
from wdsprep.fields.row_spec import RowSpec
from wdsprep.records import KeyedRecords, Records

SCORED_ROWS = 128  # Of all sources together. A CPU needs about a quarter of a minute for them.
PERCENTILES = (0, 5, 10, 25, 50, 75, 90, 100)


def sample_scores(spec: RowSpec, samples: Sequence[KeyedRecords]) -> list[float]:
    """For the first rows of each source's sample, rising. Empty unless the recipe has two embeddings to compare."""
    fields = _compared_fields(spec)
    if not fields or not samples:
        return []
    from wdsprep.embedding.devices import devices

    rows_each = max(1, SCORED_ROWS // len(samples))
    columns = Records.concat([records.without_keys().select(slice(rows_each)) for records in samples]).to_columns()
    vectors = []
    faults: dict[int, str] = {}
    for field in fields:
        inputs = field.model_inputs(columns)
        vectors.append(
            field.load(devices(None)[0]).embed(inputs.values, field.settings.normalize, field.settings.dtype)
        )
        faults |= inputs.faults
    if spec.embedded_filter and faults:
        first, *_ = spec.embedded_filter.located_faults(columns, faults)
        warn(f"{counted(len(faults), 'bad row')} got no score, and a write would drop them. The first is {first}.")
    return sorted(np.delete(cosines(*vectors), list(faults)).tolist())


def _compared_fields(spec: RowSpec) -> list[EmbeddingField]:
    """Those of the filter. Before a user has one, a model's text and image embeddings."""
    if spec.embedded_filter and spec.embedded_filter.compared:
        return spec.embedded_filter.compared
    images = [field for field in spec.embeddings if field.settings.image is not None]
    texts = [field for field in spec.embeddings if field.settings.image is None]
    return next(([text, image] for image in images for text in texts if text.model.files == image.model.files), [])


def spread_text(scores: Sequence[float], least: float | None) -> str:
    lines = [
        f"Similarity of the first {len(scores):,} rows:",
        "  share below " + "".join(f"{f'{percent}%':>8}" for percent in PERCENTILES),
        "  score       " + "".join(f"{score:8.3f}" for score in np.percentile(scores, PERCENTILES)),
    ]
    if least is not None:
        lines.append(
            f"  filter.similarity.min is {least:g}, which drops {np.mean(np.array(scores) < least):.0%} of them."
        )
    return "\n".join(lines)
