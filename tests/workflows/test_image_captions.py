import itertools
import re

import numpy as np
import pytest

from tests.support.encoders import reference_vectors, save_clip
from tests.support.images import (
    COLOURS,
    SHAPES,
    cosines,
    drawn,
    encoded,
    reference_image_vectors,
    save_tar,
    with_image_processor,
)
from tests.train_io.helpers import torchrun
from tests.workflows.support import Written, save_rows
from tests.workflows.training import recipe_for_own_files, run_example
from train_io import Loader

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("devices_in_threads")]

KINDS = list(itertools.product(COLOURS, SHAPES))


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return with_image_processor(save_clip(tmp_path_factory.mktemp("clip"), eos_token_id=2))


def test_the_pages_keys_for_a_folder_keep_the_images_that_score_above_the_threshold(tmp_path, clip):
    photos = {f"a {colour} {shape}": encoded(drawn(colour, shape)) for colour, shape in KINDS}
    (tmp_path / "data/photos").mkdir(parents=True)
    for caption, data in (photos | {"broken": b""}).items():
        (tmp_path / f"data/photos/{caption}.jpg").write_bytes(data)
    rows = [{"file_name": f"{caption}.jpg", "caption": caption} for caption in [*photos, "broken", "a red circle"]]
    save_rows(tmp_path / "data/photos/metadata.jsonl", rows)

    scores = cosines(reference_vectors(clip, photos), reference_image_vectors(clip, photos.values()))
    ordered = np.sort(scores)
    widest_gap = np.diff(ordered).argmax()  # So that half precision moves no row across.
    threshold = float(ordered[widest_gap : widest_gap + 2].mean())
    expected = [data for data, score in zip(photos.values(), scores, strict=True) if score > threshold]

    models = dict.fromkeys(["tokenizer", "embed.clip_embedding.model", "embed.image_embedding.model"], clip)
    written = Written(recipe_for_own_files("image_captions", tmp_path), tmp_path / "out", models | {"holdout": None})
    assert written.dropped == {"bad_row": 1, "duplicate": 1}
    changes = {"base": written.folder, "filter.similarity.min": threshold}
    chosen = Written("matching_pairs.yaml", tmp_path / "chosen", changes)
    assert sorted(photo for batch in Loader(chosen.folder, 4) for photo in batch["photo"]) == sorted(expected)
    assert chosen.dropped == {"similarity": len(photos) - len(expected)}


def test_the_example_learns_to_match_drawn_shapes_on_two_ranks_with_filler(tmp_path, clip):
    drawings = list(itertools.product(range(40, 50), KINDS))
    images = [encoded(drawn(colour, shape, side)) for side, (colour, shape) in drawings]
    save_tar(tmp_path / "00000.tar", images, [f"a {colour} {shape}" for _, (colour, shape) in drawings])
    changes = {"tokenizer": clip, "sources.web.shards": f"{tmp_path}/*.tar", "embed": None}
    changes |= {"holdout": 0.15, "limit.train": 81}  # In steps of 8, the last has one row and one filler.
    Written("image_captions.yaml", tmp_path / "out", changes)
    options = ["--epochs", 4, "--batch-size", 4, "--side", 24, "--workers", 1]
    printed = run_example("train_contrastive", tmp_path / "out", tmp_path / "towers.pt", *options, ranks=2)
    *_, last = map(float, re.findall(r"validation loss (\S+)", printed))
    assert last < np.log(8) / 2  # Guessing among 8 gives log 8.
    assert (tmp_path / "towers.pt").exists()


def test_the_loss_over_ranks_has_the_gradients_of_one_process_without_filler():
    torchrun(2, "-m", "tests.workflows.contrastive_job")
