import base64
import json
import shutil

import numpy as np
import pytest

import wdsprep
from tests.support.encoders import edit_json, reference_vectors, save_clip
from tests.support.images import (
    COLOURS,
    SHAPES,
    broken_images,
    cosines,
    drawn,
    encoded,
    image_recipe,
    photo,
    png_with_garbage_pixels,
    reference_image_vectors,
    save_tar,
    unusual_images,
    with_image_processor,
)
from tests.support.real_models import SIGLIP, folder_or_skip
from tests.wdsprep.support import files_of, pages, samples_of, shrink
from wdsprep.embedding import embedders

pytestmark = pytest.mark.usefixtures("devices_in_threads")
PHOTOS = [photo(number) for number in range(120)]
CAPTIONS = [f"photo number {number}" for number in range(120)]
UNDECODABLE = r"00000\.tar:sample 000000001: the image \{jpg\} is cut short or damaged .*\n.* add on_error: skip"


@pytest.fixture(scope="module")
def scores(clip):
    return cosines(reference_vectors(clip, CAPTIONS), reference_image_vectors(clip, PHOTOS))


def recipe_with(model, folder, images, captions, on_error="skip", least=None, precision="float32", **more):
    source = {"shards": save_tar(folder / "00000.tar", images, captions), "on_error": on_error}
    embed = {"of_text": {"model": model}, "of_image": {"model": model, "image": "{jpg}", "precision": precision}}
    if least is not None:
        more["filter"] = {"similarity": {"of": ["of_text", "of_image"], "min": least}}
    return image_recipe(source, embed=embed, **more)


def between(scores, count):
    """A threshold that the highest `count` pass, and that none is close to."""
    ranked = np.sort(scores)[::-1]
    assert ranked[count - 1] - ranked[count] > 1e-5
    return float(ranked[count - 1 : count + 1].mean())


def with_broken_ones_between(images, captions):
    broken = [png_with_garbage_pixels(), *(image for image, _ in broken_images())]
    images, captions = list(images), list(captions)
    for number, image in enumerate(broken):
        images.insert(2 * number + 1, image)
        captions.insert(2 * number + 1, "broken")
    return images, captions, len(broken)


def check_vectors(model, samples, tolerance):
    images, captions = ([sample[name] for sample in samples] for name in ("photo", "caption"))
    expected = {"of_image": reference_image_vectors(model, images), "of_text": reference_vectors(model, captions)}
    for name, vectors in expected.items():
        np.testing.assert_allclose([sample[name] for sample in samples], vectors, atol=tolerance)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_both_vectors_are_the_models_own_with_broken_images_between_the_good_ones(request, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("wdsprep.fields.embedding._PIXEL_BYTES_A_SEGMENT", 11 * 16 * 16 * 3)
    model, good = request.getfixturevalue(kind), [*unusual_images().values(), *PHOTOS[:20]]
    images, captions, broken = with_broken_ones_between(good, CAPTIONS[: len(good)])
    recipe = recipe_with(model, tmp_path, images, captions, shuffle=True, allow=["bad_row"])
    manifest = wdsprep.write(recipe, tmp_path / "out")
    samples = samples_of(tmp_path / "out")
    assert sorted((each["caption"], each["photo"]) for each in samples) == sorted(zip(CAPTIONS, good, strict=False))
    check_vectors(model, samples, 2e-5)
    assert manifest.sources["a"].dropped == {"bad_row": broken}
    assert "00000.tar:sample 000000001: the image {jpg} is cut short or damaged" in manifest.sources["a"].bad_rows[0]


@pytest.mark.slow
def test_real_siglip_gives_its_own_vectors_and_tells_shapes_with_their_captions_from_those_with_anothers(tmp_path):
    things = [(colour, shape) for colour in COLOURS[:3] for shape in SHAPES]
    images = [encoded(drawn(colour, shape, 256)) for colour, shape in things]
    own = [f"a {colour} {shape}" for colour, shape in things]
    anothers = own[4:] + own[:4]
    all_images, captions, broken = with_broken_ones_between(images * 2, own + anothers)
    siglip = folder_or_skip(SIGLIP)
    recipe = recipe_with(siglip, tmp_path, all_images, captions, least=0.1, shuffle=True, allow=["bad_row"])
    manifest = wdsprep.write(recipe, tmp_path / "out")
    samples = samples_of(tmp_path / "out")
    assert sorted((each["caption"], each["photo"]) for each in samples) == sorted(zip(own, images, strict=True))
    assert manifest.sources["a"].dropped == {"bad_row": broken, "similarity": len(things)}
    check_vectors(siglip, samples, 1e-4)


def test_damage_that_only_decoding_shows_is_located_too(tmp_path, clip):
    recipe = recipe_with(clip, tmp_path, [PHOTOS[0], png_with_garbage_pixels()], CAPTIONS[:2], on_error="fail")
    with pytest.raises(wdsprep.WdsprepError, match=UNDECODABLE):
        wdsprep.write(recipe, tmp_path / "out")
    assert wdsprep.write(recipe, tmp_path / "first", limit=1).splits["train"].samples == 1


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_an_image_is_embedded_at_its_full_size_in_half_precision_and_need_not_be_kept(request, tmp_path, kind):
    model = request.getfixturevalue(kind)
    keep = {"small": {"image": "{jpg}", "max_side": 4}} if kind == "clip" else {}
    recipe = recipe_with(model, tmp_path, PHOTOS[:20], CAPTIONS[:20], on_error="fail", precision="half", keep=keep)
    wdsprep.write(recipe, tmp_path / "out")
    stored = np.array([sample["of_image"] for sample in samples_of(tmp_path / "out")])
    expected = reference_image_vectors(model, PHOTOS[:20])
    assert 1e-5 < np.abs(stored - expected).max() < 0.02


def test_the_filter_drops_and_counts_and_a_limit_counts_the_rows_that_pass(tmp_path, monkeypatch, clip, scores):
    shrink(monkeypatch.setattr)
    monkeypatch.setattr("wdsprep.stages.filter_embedded.PROBE_ROWS", 8)
    least = between(scores, 50)
    passing = [caption for caption, score in zip(CAPTIONS, scores, strict=True) if score > least]
    recipe = recipe_with(clip, tmp_path, PHOTOS * 2, CAPTIONS * 2, least=least, dedup=True, shuffle=True)

    manifest = wdsprep.write(recipe, tmp_path / "all")
    assert sorted(sample["caption"] for sample in samples_of(tmp_path / "all")) == sorted(passing)
    assert manifest.sources["a"].dropped == {"duplicate": 120, "similarity": 70}
    histogram = manifest.summaries["filter.similarity"].histogram
    assert np.abs(np.cumsum(histogram.counts - np.histogram(scores, histogram.edges)[0])).max() <= 2
    for example in manifest.dropped_examples:
        number = CAPTIONS.index(example.text)
        assert (example.reason, example.score) == ("similarity", pytest.approx(scores[number], abs=1e-4))
        assert example.place.endswith(f"sample {number:09d}")
    assert len(manifest.dropped_examples) == 4

    for limit in (30, 51):
        wdsprep.write(recipe, tmp_path / f"{limit}", limit=limit)
        assert sorted(sample["caption"] for sample in samples_of(tmp_path / f"{limit}")) == sorted(passing[:limit])
    wdsprep.write(recipe, tmp_path / "one worker", limit=30, workers=1)
    assert files_of(tmp_path / "one worker") == files_of(tmp_path / "30")


def test_a_filter_over_two_models_stops_until_allowed_and_publishes_no_dropped_row_or_folder(tmp_path, clip, scores):
    other = shutil.copytree(clip, tmp_path / "madeupclient/other")
    edit_json(other / "config.json", logit_scale_init_value=1.0)  # Another model, with the same vectors.
    least = between(scores[100:], 8)
    passing = [caption for caption, score in zip(CAPTIONS[100:], scores[100:], strict=True) if score > least]
    recipe = recipe_with(clip, tmp_path, PHOTOS[100:], CAPTIONS[100:], least=least)
    recipe["embed"]["of_image"]["model"] = str(other)
    with pytest.raises(wdsprep.WdsprepError, match=r"the vectors of two models.* add allow: \[two_models\]"):
        wdsprep.write(recipe, tmp_path / "out")
    assert not (tmp_path / "out/manifest.json").exists()

    manifest = wdsprep.write(recipe | {"allow": ["two_models"]}, tmp_path / "out")
    assert [sample["caption"] for sample in samples_of(tmp_path / "out")] == passing
    published = b"".join(files_of(tmp_path / "out").values())
    assert [caption for caption in CAPTIONS[100:] if caption.encode() in published] == passing
    thumbnails = [example.thumbnail for example in manifest.dropped_examples]
    assert [thumbnail[:2] for thumbnail in thumbnails] == [b"\xff\xd8"] * 4
    assert not [each for each in thumbnails if each in published or base64.b64encode(each) in published]
    assert not [folder for folder in (clip, tmp_path, "madeupclient") if str(folder).encode() in published]


def test_rows_that_the_filter_drops_are_neither_repeated_nor_kept_out_of_a_later_dataset(tmp_path, clip, scores):
    least = between(scores[:20], 8)
    passing = [caption for caption, score in zip(CAPTIONS, scores[:20], strict=False) if score > least]
    recipe = recipe_with(clip, tmp_path, PHOTOS[:20], CAPTIONS[:20], least=least, dedup={"near": 0.8}, shuffle=True)
    manifest = wdsprep.write(recipe, tmp_path / "first", overrides={"sources.a.repeat": 2})
    assert sorted(sample["caption"] for sample in samples_of(tmp_path / "first")) == sorted(passing * 2)
    assert manifest.sources["a"].dropped == {"similarity": 20 - len(passing)}
    wdsprep.write(recipe, tmp_path / "second", overrides={"filter": None, "dedup.against": str(tmp_path / "first")})
    assert {sample["caption"] for sample in samples_of(tmp_path / "second")} == set(CAPTIONS[:20]) - set(passing)


def test_a_preview_shows_the_spread_of_the_scores_with_and_without_a_filter(tmp_path, clip, scores):
    images, captions = [png_with_garbage_pixels(), *PHOTOS], ["broken", *CAPTIONS]
    preview = wdsprep.preview(recipe_with(clip, tmp_path, images, captions, least=between(scores, 30)))
    np.testing.assert_allclose(preview.scores, np.sort(scores), atol=1e-5)
    assert f"{np.median(scores):.3f}" in str(preview)
    assert "which drops 75% of them" in str(preview)
    assert wdsprep.preview(recipe_with(clip, tmp_path, images, captions)).scores == preview.scores


def test_a_preview_tells_of_an_image_that_it_could_not_decode(tmp_path, clip):
    images, captions = [PHOTOS[0], png_with_garbage_pixels()], ["whole", "broken"]
    with pytest.raises(wdsprep.WdsprepError, match=UNDECODABLE):
        wdsprep.preview(recipe_with(clip, tmp_path, images, captions, on_error="fail"))
    preview = wdsprep.preview(recipe_with(clip, tmp_path, images, captions))
    assert (len(preview.scores), preview.dropped) == (1, {"bad_row": 1})


def test_copies_in_an_earlier_dataset_are_found_whatever_fields_use_their_image(tmp_path, clip):
    (page,) = pages(1, words=80)
    old = image_recipe({"shards": save_tar(tmp_path / "old.tar", PHOTOS[:3], [page] * 3)}, dedup={"near": 0.8})
    truncating = {"sequence.overflow": "truncate"}
    wdsprep.write(old, tmp_path / "old", overrides=truncating)
    dedup = {"near": 0.8, "against": str(tmp_path / "old")}
    recipe = recipe_with(clip, tmp_path, PHOTOS[:4], [page, page, f"{page} Share", page], dedup=dedup)
    recipe["keep"]["small"] = {"image": "{jpg}", "max_side": 16}
    manifest = wdsprep.write(recipe, tmp_path / "new", overrides=truncating)
    assert manifest.sources["a"].dropped == {"against": 2, "near_duplicate": 1}
    assert [sample["photo"] for sample in samples_of(tmp_path / "new")] == PHOTOS[3:4]


def test_each_tower_is_loaded_once_for_all_its_fields(tmp_path, monkeypatch, clip):
    loaded, load_tower = [], embedders.load_tower
    monkeypatch.setattr(embedders, "load_tower", lambda *arguments: loaded.append(1) or load_tower(*arguments))
    recipe = recipe_with(clip, tmp_path, PHOTOS[:3], CAPTIONS[:3])
    recipe["embed"]["unit_length"] = recipe["embed"]["of_image"] | {"normalize": True, "dtype": "float16"}
    wdsprep.write(recipe, tmp_path / "out")
    assert len(loaded) == 2
    for sample in samples_of(tmp_path / "out"):
        expected = sample["of_image"] / np.linalg.norm(sample["of_image"])
        np.testing.assert_allclose(sample["unit_length"], expected, atol=1e-3)


def test_a_model_that_cannot_embed_images_as_it_was_trained_to_is_refused(tmp_path):
    model = save_clip(tmp_path / "clip")
    recipe = recipe_with(model, tmp_path, PHOTOS[:1], CAPTIONS[:1])
    with pytest.raises(wdsprep.WdsprepError, match=r"the image processor of .* do not load"):
        wdsprep.write(recipe, tmp_path / "out")
    with_image_processor(model)
    edit_json(tmp_path / "clip/preprocessor_config.json", do_center_crop=False)
    with pytest.raises(wdsprep.RecipeError, match="does not resize and crop every image to the 16 x 16"):
        wdsprep.write(recipe, tmp_path / "out")
    del recipe["embed"]["of_text"]
    modules = [{"path": "", "type": f"sentence_transformers.models.{name}"} for name in ("CLIPModel", "Normalize")]
    (tmp_path / "clip/modules.json").write_text(json.dumps(modules))
    with pytest.raises(wdsprep.RecipeError, match="would not pass through its module Normalize"):
        wdsprep.write(recipe, tmp_path / "out")
    recipe["embed"]["of_image"]["model"] = "sentence-transformers/all-MiniLM-L6-v2"
    with pytest.raises(wdsprep.RecipeError, match="cannot embed images"):
        wdsprep.write(recipe, tmp_path / "out")
