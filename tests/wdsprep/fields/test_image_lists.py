"""None to many images for a row, and images of other formats than JPEG, PNG and WebP."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps, features

import wdsprep
from tests.support.images import blurred_noise, encoded, photo
from tests.support.media import save_members
from tests.wdsprep.support import jsonl, samples_of
from train_io import Loader

PHOTOS = [photo(number) for number in range(3)]


def write(folder, files, template="{files}", source=None, entry=None, **keys):
    (folder / "p").mkdir()
    for number, image in enumerate(PHOTOS):
        (folder / f"p/{number}.jpg").write_bytes(image)
    keep = {"pages": {"images": template, **(entry or {})}, "id": "{id}"}
    recipe = {"sources": {"a": {"files": files, **(source or {})}}, "keep": keep, "shuffle": False} | keys
    return wdsprep.write(recipe, folder / "out", workers=1)


def rows_with(folder, values):
    return jsonl(folder / "a.jsonl", [{"id": number, "files": value} for number, value in enumerate(values)])


def test_a_list_gives_its_images_in_order_a_single_value_one_and_a_blank_none(tmp_path):
    write(
        tmp_path,
        rows_with(tmp_path, [["p/2.jpg", "p/0.jpg", "p/2.jpg"], "p/1.jpg", [], None, "", [{"path": "p/0.jpg"}]]),
    )
    expected = [[PHOTOS[2], PHOTOS[0], PHOTOS[2]], [PHOTOS[1]], [], [], [], [PHOTOS[0]]]
    assert [sample["pages"] for sample in samples_of(tmp_path / "out")] == expected
    for options in ({}, {"num_workers": 2}, {"sample_transform": dict}):
        assert [
            row for batch in Loader(tmp_path / "out", 2, shuffle=False, **options) for row in batch["pages"]
        ] == expected


def test_a_template_makes_a_path_of_each_item_and_a_cell_holds_a_list_as_json(tmp_path):
    (tmp_path / "a.csv").write_text('id,folder,files\n0,p,"[1, 0]"\n1,p,2\n2,p,\n')
    write(tmp_path, str(tmp_path / "a.csv"), "{folder}/{files}.jpg")
    assert [sample["pages"] for sample in samples_of(tmp_path / "out")] == [[PHOTOS[1], PHOTOS[0]], [PHOTOS[2]], []]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (["p/0.jpg", "gone.jpg"], "gone.jpg, which does not exist"),
        (["p/0.jpg", None], "is missing"),
        (["a.jsonl"], "is no image that Pillow decodes"),
        ("['p/0.jpg']", "is no list as JSON writes one"),
        (["p/0.jpg"] * 20, "larger than the limit"),
    ],
)
def test_one_bad_image_makes_its_row_bad(tmp_path, monkeypatch, value, message):
    monkeypatch.setattr("wdsprep.sources.limits.ROW_BYTES", 10 * len(PHOTOS[0]))
    counts = write(tmp_path, rows_with(tmp_path, [["p/0.jpg"], value]), source={"on_error": "skip"}).sources["a"]
    assert counts.documents == 1 and "a.jsonl:2: " in counts.bad_rows[0] and message in counts.bad_rows[0]


def test_a_column_that_may_be_left_out_and_always_is_stops_the_write(tmp_path):
    with pytest.raises(wdsprep.WdsprepError, match=r"keep\.pages: \{fiels\} is blank in every row"):
        write(tmp_path, rows_with(tmp_path, [["p/0.jpg"], []]), "{fiels?}")


def test_a_later_write_takes_the_stored_lists(tmp_path):
    write(tmp_path, rows_with(tmp_path, [["p/2.jpg", "p/0.jpg"], []]))
    keep = {"pages": {"images": "{pages.tar}"}, "id": "{id.txt}"}
    recipe = {"sources": {"a": {"shards": f"{tmp_path}/out/*.tar"}}, "keep": keep, "shuffle": False}
    wdsprep.write(recipe, tmp_path / "again", workers=1)
    assert [sample["pages"] for sample in samples_of(tmp_path / "again")] == [[PHOTOS[2], PHOTOS[0]], []]


def test_max_side_shrinks_each_image(tmp_path):
    write(tmp_path, rows_with(tmp_path, [["p/0.jpg", "p/1.jpg"], [], ["p/2.jpg"]]), entry={"max_side": 16})
    sides = [[max(Image.open(io.BytesIO(data)).size) for data in row["pages"]] for row in samples_of(tmp_path / "out")]
    assert sides == [[16, 16], [], [16]]


def other_formats():
    image, turned = blurred_noise(0), Image.Exif()
    turned[0x0112] = 6
    with_alpha = image.copy()
    with_alpha.putalpha(Image.linear_gradient("L").resize(image.size))
    deep = np.asarray(image.convert("L")).astype(np.uint16) * 257 - 3
    files = {
        "bmp": encoded(image, "BMP"),
        "gif": encoded(image.quantize(16), "GIF", transparency=0),
        "ppm": encoded(image, "PPM"),
        "tga": encoded(with_alpha, "TGA"),
        "tif": encoded(with_alpha, "TIFF"),
        "cmyk.tif": encoded(image.convert("CMYK"), "TIFF"),
        "turned.tif": encoded(image, "TIFF", exif=turned),
        "deep.tif": encoded(Image.fromarray(deep), "TIFF"),
        "big_endian.tif": encoded(Image.fromarray(deep.astype(">u2")), "TIFF"),
        "deep.pgm": encoded(Image.fromarray(deep), "PPM"),
    }
    return files | ({"avif": encoded(image, "AVIF", exif=turned)} if "avif" in features.get_supported() else {})


def write_members(folder, files):
    path = save_members(folder / "a.tar", {f"{key}.{suffix}": data for key, (suffix, data) in enumerate(files.items())})
    recipe = {"sources": {"a": {"shards": path, "on_error": "skip"}}, "keep": {"png": {"image": "{image}"}}}
    return wdsprep.write(recipe | {"shuffle": False, "allow": ["bad_row"]}, folder / "out", workers=1)


def test_other_formats_become_upright_pngs_with_the_same_pixels(tmp_path):
    files = other_formats()
    write_members(tmp_path, files)
    for (name, data), sample in zip(files.items(), samples_of(tmp_path / "out"), strict=True):
        original, stored = ImageOps.exif_transpose(Image.open(io.BytesIO(data))), Image.open(io.BytesIO(sample["png"]))
        assert (stored.format, dict(stored.getexif())) == ("PNG", {})
        if not original.mode.startswith("I"):
            original, stored = original.convert("RGBA"), stored.convert("RGBA")
        np.testing.assert_array_equal(stored, original, name)


def test_what_no_png_can_hold_is_a_bad_row_that_names_the_fix(tmp_path):
    image = blurred_noise(0)
    files = {
        "bmp": encoded(image, "BMP"),
        "gif": encoded(image, "GIF", save_all=True, append_images=[blurred_noise(1)]),
        "tif": encoded(Image.fromarray(np.full((4, 4), 0.5, np.float32)), "TIFF"),
        "wide.tif": encoded(Image.fromarray(np.full((4, 4), 70_000, np.int32)), "TIFF"),
        "cut.bmp": encoded(image, "BMP")[:-200],
        "program.tif": encoded(image, "EPS"),
    }
    problems = ["several frames", "no PNG holds. Keep it as bytes", "over 16 bits", "cut short", "is no image"]
    bad_rows = write_members(tmp_path, files).sources["a"].bad_rows
    assert all(problem in line for problem, line in zip(problems, bad_rows, strict=True)), bad_rows
