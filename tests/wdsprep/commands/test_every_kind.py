"""`show`, `preview`, `info` and `report` print every kind of field, in our tars and in another tool's."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

import wdsprep
from tests.support import media
from tests.support.images import drawn, encoded
from tests.support.real_models import SIGLIP, folder_or_skip
from tests.support.shards import npy
from tests.wdsprep.commands.test_report import Page
from tests.wdsprep.support import auto, recipe_for
from wdsprep.commands.info import summary


def described(image):
    width, height = Image.open(io.BytesIO(image)).size
    return f"JPEG, {width} x {height}, {len(image):,} bytes"


def thumbnail_sizes(page):
    sources = [attributes["src"] for tag, attributes in page.elements if tag == "img"]
    return [Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))).size for source in sources]


def report_of(url):
    return wdsprep.report(url, url.parent / "report.html").read_text()


def test_rows_without_tokens_are_described_alike_before_and_after_the_write(tmp_path):
    recipe = {"sources": {"a": media.beside_a_table(tmp_path / "in", [2, 0, 1])}, "keep": media.KEEP, "shuffle": False}
    preview = wdsprep.preview(recipe)
    manifest = wdsprep.write(recipe, tmp_path / "out", workers=1)
    expected = {
        "wav": "1,502 bytes",
        "mel": "float32[3, 3] [ 2.  3.  4. ...  8.  9. 10.]",
        "pages": f"2 images; {described(media.pages(2)[0])}; {described(media.pages(2)[1])}",
        "cls": "yak (2)",
        "number": "2",
    }
    assert preview.samples[0].extras == wdsprep.show(tmp_path / "out")[0].extras == expected
    assert (preview.rows, preview.bytes) == (3, manifest.shardlist[0].filesize - 1024)
    html, facts = report_of(tmp_path / "out"), summary(wdsprep.info(tmp_path / "out"))
    assert all(text in html for text in expected.values())
    images = media.pages(2) + media.pages(1)
    assert thumbnail_sizes(Page(html)) == [Image.open(io.BytesIO(image)).size for image in images]
    assert "mel float32[3 x varies]" in facts and "3 in cls: ant, owl, yak" in facts
    assert all("token" not in text for text in (str(preview), facts, (tmp_path / "out/README.md").read_text()))


@pytest.mark.parametrize("is_copied", [False, True])
def test_the_texts_classes_and_images_of_another_tools_tars_are_decoded(tmp_path, is_copied):
    image = encoded(drawn("red", "circle"))
    members = {"jpg": image, "txt": "a red circle, é".encode(), "cls": b"7", "json": b'{"a": 1}', "wav": bytes(9)}
    members |= {} if is_copied else {"clip.npy": npy(np.ones(2, np.float16))}
    path = media.save_members(tmp_path / "a.tar", {f"cat.{suffix}": data for suffix, data in members.items()})
    if is_copied:
        keep = {name: {"bytes": f"{{{name}}}"} for name in members}
        wdsprep.write({"sources": {"a": {"shards": path}}, "keep": keep}, tmp_path / "out", workers=1)
    else:
        wdsprep.index(path, tmp_path / "out")
    [sample] = wdsprep.show(tmp_path / "out")
    expected = {"jpg": described(image), "txt": "a red circle, é", "cls": "7", "json": '{"a": 1}', "wav": "9 bytes"}
    assert sample.extras == expected | ({} if is_copied else {"clip": "float16[2] [1. 1.]"})
    assert sample.key == ("train_000000000000" if is_copied else "cat")
    html = report_of(tmp_path / "out")
    assert "a red circle, é" in html and thumbnail_sizes(Page(html)) == [(64, 64)]


def test_captions_are_decoded_under_a_tokenizer_that_is_written_in_python(tmp_path):
    caption, name = "Two cats on a naïve skateboard", folder_or_skip(SIGLIP, with_weights=False)
    recipe = recipe_for(tmp_path, [caption], "pad", 16, tokenizer=name)
    assert wdsprep.write(recipe, tmp_path / "out", workers=1).tokenizer["backend"] == "transformers"
    words = auto(name).decode(auto(name)(caption)["input_ids"], skip_special_tokens=True)
    for sample in (wdsprep.preview(recipe).samples[0], wdsprep.show(tmp_path / "out")[0]):
        assert sample.spans[0].text == f"{words}</s>"
    assert words.startswith("two cats") and words in report_of(tmp_path / "out")
