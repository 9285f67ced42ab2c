import io
import tarfile

import numpy as np
import pytest
from PIL import Image, ImageOps

import wdsprep
from tests.support.images import (
    blurred_noise,
    broken_images,
    encoded,
    image_recipe,
    photo,
    png_with_garbage_pixels,
    save_tar,
    unusual_images,
)
from tests.wdsprep.storage.test_scratch import scratch_before_the_shards
from tests.wdsprep.support import files_of, jsonl, pages, samples_of
from wdsprep.stages import publish

PHOTOS = [photo(number) for number in range(150)]
CAPTIONS = [f"photo {number}" for number in range(150)]


def pairs_in(url, split="train"):
    return [(sample["photo"], sample["caption"]) for sample in samples_of(url, split)]


def in_a_tar(folder, images, captions):
    return {"shards": save_tar(folder / "00000.tar", images, captions)}


def in_a_compressed_tar(folder, images, captions):
    return {"shards": save_tar(folder / "00000.tar.gz", images, captions, "w:gz")}


def in_a_binary_column(folder, images, captions):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"jpg": images, "text": captions}), folder / "a.parquet")
    return {"files": str(folder / "a.parquet")}


def in_a_saved_dataset(folder, images, captions):
    import datasets

    features = datasets.Features(jpg=datasets.Image(), text=datasets.Value("string"))
    columns = {"jpg": [{"bytes": image, "path": "unused.jpg"} for image in images], "text": captions}
    datasets.Dataset.from_dict(columns, features).save_to_disk(folder / "saved")
    return {"hf": str(folder / "saved")}


def beside_a_metadata_file(folder, images, captions):
    (folder / "set/pictures").mkdir(parents=True)
    for number, image in enumerate(images):
        (folder / f"set/pictures/{number} é.jpg").write_bytes(image)
    rows = [{"jpg": f"pictures/{number} é.jpg", "text": caption} for number, caption in enumerate(captions)]
    jsonl(folder / "set/metadata.jsonl", rows)
    return {"files": str(folder / "set")}


def through_a_map(folder, images, captions):
    (folder / "m.py").write_text("def same(row):\n    return {'jpg': row['jpg'], 'text': row['txt']}\n")
    return in_a_tar(folder, images, captions) | {"map": f"{folder}/m.py:same"}


LAYOUTS = [in_a_tar, in_a_compressed_tar, in_a_binary_column, in_a_saved_dataset, beside_a_metadata_file, through_a_map]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_good_images_keep_their_bytes_and_captions_and_broken_ones_are_located(tmp_path, small_units, layout):
    good, broken = [*unusual_images().values(), *PHOTOS], broken_images()
    images = list(good)
    for number, (image, _) in enumerate(broken):
        images.insert(3 * number + 1, image)
    captions = [f"caption {number}" for number in range(len(images))]
    source = layout(tmp_path, images, captions) | {"on_error": "skip"}
    manifest = wdsprep.write(image_recipe(source, shuffle=True, output={"shard_size": 200_000}), tmp_path / "out")
    assert sorted(pairs_in(tmp_path / "out")) == sorted(
        pair for pair in zip(images, captions, strict=True) if pair[0] in good
    )
    assert manifest.sources["a"].dropped == {"bad_row": len(broken)}
    for number, ((_, message), line) in enumerate(zip(broken, manifest.sources["a"].bad_rows, strict=True)):
        place = f"sample {3 * number + 1:09d}" if "shards" in source else str(3 * number + 2)
        assert f"{place}: the image {{jpg}}" in line
        assert message in line
    assert len(manifest.shardlist) > 1
    assert max(shard.filesize for shard in manifest.shardlist) <= 200_000


def test_a_broken_image_ends_a_write_by_default(tmp_path):
    source = in_a_tar(tmp_path, [PHOTOS[0], PHOTOS[1][:-9]], CAPTIONS[:2])
    with pytest.raises(wdsprep.WdsprepError, match=r"(?s)00000.tar:sample 000000001: .* cut short .* on_error: skip"):
        wdsprep.write(image_recipe(source), tmp_path / "out")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "is missing"),
        ("nowhere.jpg", "nowhere.jpg, which does not exist"),
        (".", "which does not exist"),
        ("https://127.0.0.1:1/a.jpg", "Download such files first, as img2dataset does"),
        (7, "is of the type int"),
    ],
)
def test_a_value_that_leads_to_no_image_is_a_bad_row(tmp_path, value, message):
    (tmp_path / "a.jpg").write_bytes(PHOTOS[0])
    files = jsonl(tmp_path / "a.jsonl", [{"text": "a", "jpg": each} for each in (value, str(tmp_path / "a.jpg"))])
    manifest = wdsprep.write(image_recipe({"files": files, "on_error": "skip"}), tmp_path / "out")
    assert message in manifest.sources["a"].bad_rows[0]
    assert pairs_in(tmp_path / "out") == [(PHOTOS[0], "a")]


def test_a_template_makes_a_path_and_image_names_any_member(tmp_path):
    (tmp_path / "7.jpg").write_bytes(PHOTOS[0])
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/a.csv").write_text("id,text\n7,seven\n")
    keep = {"photo": {"image": "../{id}.jpg"}, "caption": "{text}"}
    wdsprep.write(image_recipe({"files": f"{tmp_path}/tables/a.csv"}, keep=keep), tmp_path / "first")
    keep["photo"]["image"] = "{image}"
    wdsprep.write(
        image_recipe(
            {"shards": f"{tmp_path}/first/*.tar", "text": "{caption.txt}"}, keep=keep | {"caption": "{caption.txt}"}
        ),
        tmp_path / "again",
    )
    assert pairs_in(tmp_path / "first") == pairs_in(tmp_path / "again") == [(PHOTOS[0], "seven")]


@pytest.mark.parametrize("layout", [in_a_tar, beside_a_metadata_file, through_a_map])
def test_images_that_can_be_read_by_range_stay_out_of_the_scratch_files(tmp_path, layout):
    images = [encoded(blurred_noise(number, (400, 300)), quality=98) for number in range(20)]
    sizes = scratch_before_the_shards(image_recipe(layout(tmp_path, images, CAPTIONS[:20])), tmp_path / "out")
    assert 0 < sum(sizes.values()) < sum(map(len, images)) / 20


def test_an_image_that_changes_during_the_write_is_an_error_and_the_rerun_stores_the_new_one(
    tmp_path, monkeypatch, small_units
):
    recipe, plan_shards = image_recipe(beside_a_metadata_file(tmp_path, PHOTOS, CAPTIONS)), publish.plan_shards

    def after_a_change(*arguments):
        (tmp_path / "set/pictures/149 é.jpg").write_bytes(PHOTOS[9])
        return plan_shards(*arguments)

    monkeypatch.setattr(publish, "plan_shards", after_a_change)
    with pytest.raises(wdsprep.WdsprepError, match=r"149 é\.jpg changed or vanished during the write"):
        wdsprep.write(recipe, tmp_path / "out")
    assert not (tmp_path / "out/manifest.json").exists()
    monkeypatch.setattr(publish, "plan_shards", plan_shards)
    wdsprep.write(recipe, tmp_path / "out")
    assert [image for image, _ in pairs_in(tmp_path / "out")] == [*PHOTOS[:149], PHOTOS[9]]


def test_an_image_that_changes_while_a_write_is_interrupted_is_never_stored_beside_its_old_work(tmp_path):
    recipe = image_recipe(beside_a_metadata_file(tmp_path, PHOTOS, CAPTIONS))
    scratch_before_the_shards(recipe, tmp_path / "out")
    (tmp_path / "set/pictures/149 é.jpg").write_bytes(PHOTOS[9])
    wdsprep.write(recipe, tmp_path / "out")
    assert [image for image, _ in pairs_in(tmp_path / "out")] == [*PHOTOS[:149], PHOTOS[9]]


def test_max_side_shrinks_only_larger_images_to_upright_jpegs_on_white(tmp_path):
    deep_grey = Image.fromarray(np.asarray(blurred_noise(0).convert("L")).astype(np.uint16) * 257)
    images = unusual_images() | {
        "16 bits": encoded(deep_grey, "PNG"),
        "small": encoded(blurred_noise(0, (24, 9)), "PNG"),
    }
    source = in_a_tar(tmp_path, [*images.values(), png_with_garbage_pixels(99, 99)], [*images, "garbage"])
    keep = {"photo": {"image": "{jpg}", "max_side": 24}, "caption": "{text}"}
    manifest = wdsprep.write(image_recipe(source | {"on_error": "skip"}, keep=keep), tmp_path / "out")
    stored = {caption: image for image, caption in pairs_in(tmp_path / "out")}
    assert (stored.pop("small"), manifest.sources["a"].dropped) == (images.pop("small"), {"bad_row": 1})
    quality_95 = Image.open(io.BytesIO(encoded(blurred_noise(0), quality=95))).quantization
    for name, data in images.items():
        original = ImageOps.exif_transpose(Image.open(io.BytesIO(images["grey"] if name == "16 bits" else data)))
        on_white = Image.alpha_composite(Image.new("RGBA", original.size, "white"), original.convert("RGBA"))
        shrunk = Image.open(io.BytesIO(stored[name]))
        assert (shrunk.format, shrunk.quantization, dict(shrunk.getexif())) == ("JPEG", quality_95, {})
        assert shrunk.size == ((16, 24) if name == "turned" else (24, 16))
        expected = np.asarray(on_white.convert("RGB").resize(shrunk.size), float)
        assert np.abs(np.asarray(shrunk) - expected).mean() < 12, name


def test_dedup_goes_by_the_image_and_the_text_and_holdout_by_the_image(tmp_path, small_units):
    pairs = [(image, caption) for caption in ("image", "another", "image") for image in PHOTOS]
    recipe = image_recipe(in_a_tar(tmp_path, *zip(*pairs, strict=True)), dedup=True, holdout=0.3)
    manifest = wdsprep.write(recipe, tmp_path / "out")
    train, held_out = pairs_in(tmp_path / "out"), pairs_in(tmp_path / "out", "validation")
    assert sorted(train + held_out) == sorted(set(pairs))
    assert manifest.sources["a"].dropped == {"duplicate": len(PHOTOS)}
    assert not dict(train).keys() & dict(held_out).keys()
    assert 0.2 < len(held_out) / len(set(pairs)) < 0.4


def test_a_near_copy_needs_the_same_image_and_a_repeat_keeps_its_image(tmp_path):
    (caption,) = pages(1, words=80)
    pairs = [(PHOTOS[0], caption), (PHOTOS[1], caption), (PHOTOS[0], f"{caption} Share")]
    source = in_a_tar(tmp_path, *zip(*pairs, strict=True)) | {"repeat": 2}
    recipe = image_recipe(source, dedup={"near": 0.8})
    manifest = wdsprep.write(recipe, tmp_path / "out", overrides={"sequence.overflow": "truncate"})
    assert sorted(pairs_in(tmp_path / "out")) == sorted(pairs[:2] * 2)
    assert manifest.sources["a"].dropped == {"near_duplicate": 1}


@pytest.mark.parametrize("layout", [in_a_tar, beside_a_metadata_file])
@pytest.mark.slow
def test_images_on_s3_give_the_shards_that_they_give_on_a_disk(tmp_path, bucket, s3, small_units, layout):
    (tmp_path / "in").mkdir()
    [(kind, path)] = layout(tmp_path / "in", PHOTOS[:40], CAPTIONS[:40]).items()
    s3.pipe({f"{bucket}/in/{name}": data for name, data in files_of(tmp_path / "in").items()})
    url = path.replace(str(tmp_path), bucket)
    local = wdsprep.write(image_recipe({kind: path}, shuffle=True), tmp_path / "out")
    remote = wdsprep.write(image_recipe({kind: url}, shuffle=True), f"{bucket}/out", scratch=f"{bucket}/scratch")
    assert remote.shardlist == local.shardlist
    assert sorted(pairs_in(f"{bucket}/out")) == sorted(zip(PHOTOS[:40], CAPTIONS[:40], strict=True))


def test_stock_webdataset_and_datasets_read_the_images_and_numbers(tmp_path):
    import datasets
    import webdataset

    images = [*unusual_images().values(), *PHOTOS[:5]]
    keep = {"photo": {"image": "{jpg}"}, "labels": {"number": "{json.number}"}, "half": {"number": "{json.number}.5"}}
    wdsprep.write(image_recipe(in_a_tar(tmp_path, images, CAPTIONS[: len(images)]), keep=keep), tmp_path / "out")
    stock = webdataset.WebDataset(str(tmp_path / "out/train-000000.tar"), shardshuffle=False).decode("pil")
    loaded = datasets.load_dataset(str(tmp_path / "out"), cache_dir=str(tmp_path / "cache"))["train"]
    for number, (data, sample, row) in enumerate(zip(images, stock, loaded, strict=True)):
        original = Image.open(io.BytesIO(data))
        assert sample["photo.jpg"].tobytes() == original.convert("RGB").tobytes()
        assert row["photo.jpg"].tobytes() == ImageOps.exif_transpose(original).tobytes()
        assert (
            (sample["labels.npy"], sample["half.npy"]) == (row["labels.npy"], row["half.npy"]) == (number, number + 0.5)
        )


@pytest.mark.parametrize("layout", [in_a_tar, in_a_binary_column, beside_a_metadata_file])
def test_a_preview_describes_images_and_estimates_the_whole(tmp_path, monkeypatch, layout):
    monkeypatch.setattr("wdsprep.commands.preview._MAX_ROWS_WITH_BLOBS", 100)
    recipe = image_recipe(layout(tmp_path, PHOTOS * 4, CAPTIONS * 4))
    preview, first = wdsprep.preview(recipe), Image.open(io.BytesIO(PHOTOS[0]))
    assert f"photo: JPEG, {first.width} x {first.height}, {len(PHOTOS[0]):,} bytes" in str(preview)
    assert preview.sampled < 600
    manifest = wdsprep.write(recipe, tmp_path / "out")
    assert (preview.rows, preview.bytes) == pytest.approx((600, manifest.shardlist[0].filesize), rel=0.15)


def test_a_row_without_text_is_blank_whatever_its_image(tmp_path):
    (tmp_path / "a.jpg").write_bytes(PHOTOS[0])
    (tmp_path / "a.csv").write_text("jpg,text\na.jpg,one\nnowhere.jpg,\n,\n")
    manifest = wdsprep.write(image_recipe({"files": str(tmp_path / "a.csv")}), tmp_path / "out")
    assert (manifest.sources["a"].documents, manifest.sources["a"].dropped.keys()) == (1, {"blank"})


def test_image_is_a_samples_own_picture_and_never_a_guess(tmp_path):
    members = {"a.depth.png": 0, "a.jpg": 1, "a.txt": None, "b.jpg": 2, "b.png": 3, "b.txt": None}
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name, number in members.items():
            member, data = tarfile.TarInfo(name), b"caption" if number is None else PHOTOS[number]
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    keep = {"photo": {"image": "{image}"}, "caption": "{text}"}
    recipe = image_recipe({"shards": str(tmp_path / "a.tar"), "on_error": "skip"}, keep=keep)
    assert wdsprep.write(recipe, tmp_path / "out").sources["a"].dropped == {"bad_row": 1}
    assert pairs_in(tmp_path / "out") == [(PHOTOS[1], "caption")]


def test_other_images_beside_the_same_metadata_are_another_dataset(tmp_path):
    first, second = (beside_a_metadata_file(tmp_path / name, PHOTOS[at : at + 2], "ab") for at, name in enumerate("xy"))
    wdsprep.write(image_recipe(first), tmp_path / "out")
    with pytest.raises(wdsprep.WdsprepError, match="--overwrite"):
        wdsprep.write(image_recipe(second), tmp_path / "out")
