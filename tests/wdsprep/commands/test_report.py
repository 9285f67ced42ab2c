import base64
import io
import os
import re
import shutil
import subprocess
import tarfile
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image, ImageColor

import wdsprep
from tests.support.encoders import reference_vectors, save_clip
from tests.support.images import COLOURS, SHAPES, cosines, drawn, encoded, reference_image_vectors, with_image_processor
from tests.workflows.support import GPT2, gpt2, save_rows

SCRIPT = "<script>document.body.remove()</script>"
SOURCE = f"</td>{SCRIPT}<img src=x>"
QUESTIONS = [
    {"q": f"Is {SCRIPT} safe?", "a": " Yes & no."},
    {"q": "Count:", "a": " one" * 50},
    {"q": "Empty", "a": None},
]
NOTES = [{"text": "A short note."}]


class Page(HTMLParser):
    """The text under each id and class, and the rows of each section's table."""

    def __init__(self, html):
        super().__init__()
        self.open, self.elements, self.texts, self.tables = [], [], {}, {}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.elements.append((tag, attributes))
        if tag not in ("meta", "img"):
            self.open.append((tag, attributes.get("id") or attributes.get("class")))
        if tag == "section":
            self.rows = self.tables[attributes["id"]] = []
        elif tag == "tr":
            self.rows.append([])
        elif tag == "td":
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self.open.pop()

    def handle_data(self, data):
        for tag, name in self.open:
            self.texts[name] = self.texts.get(name, "") + data
            if tag == "td":
                self.rows[-1][-1] += data.strip()


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    sources = {
        SOURCE: {"files": save_rows(folder / "questions.jsonl", QUESTIONS), "prompt": "{q}", "target": "{a}"},
        "notes": {"files": save_rows(folder / "notes.jsonl", NOTES), "into": "validation"},
    }
    recipe = {"tokenizer": GPT2, "sources": sources, "sequence": {"mode": "pad", "length": 32}}
    wdsprep.write(recipe, output=str(folder / "out"), workers=1)
    return wdsprep.report(str(folder / "out"), folder / "report.html")


def in_a_browser(report, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path}"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [browser or "chromium", *flags, "--dump-dom", report.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


def test_in_a_browser_markup_in_a_sample_or_a_sources_name_is_only_text(report, tmp_path):
    page = Page(in_a_browser(report, tmp_path))
    assert not {"script", "img", "link", "iframe"} & {tag for tag, _ in page.elements}
    assert not [attributes for _, attributes in page.elements if {"src", "href"} & attributes.keys()]
    assert page.tables["sources"][1][0] == SOURCE
    assert QUESTIONS[0]["q"] in page.texts["context"] and QUESTIONS[0]["q"] not in page.texts["loss"]
    assert QUESTIONS[0]["a"] in page.texts["loss"]


def test_the_figures_are_those_of_the_data(report):
    page = Page(report.read_text())
    short, long = (len(gpt2()(row["q"] + row["a"] + gpt2().eos_token)["input_ids"]) for row in QUESTIONS[:2])
    note, kept = len(gpt2()(NOTES[0]["text"])["input_ids"]), short + 32
    assert page.tables["sources"][1][1:] == ["3", "2", str(kept), f"{kept / (kept + note):.1%}", "1", str(long - 32)]
    assert page.tables["splits"][2] == ["validation", "1", "1", "1", str(note), f"{1 - note / 32:.1%}"]
    assert page.tables["drops"][1:] == [["blank", "1", "25.0%", f"{SOURCE} (1)"]]

    titles = " ".join(attributes.get("title", "") for _, attributes in page.elements)
    bars = {int(top): int(count) for top, count in re.findall(r"up to (\d+) tokens: (\d+)", titles)}
    assert 32 in bars
    assert [top for top, count in bars.items() for _ in range(count)] == [
        min(top for top in bars if top >= length) for length in (note, short, long)
    ]


def colour_of(address):
    """Of the shape in the middle of a thumbnail."""
    image = Image.open(io.BytesIO(base64.b64decode(address.removeprefix("data:image/jpeg;base64,"))))
    middle = np.array(image.getpixel((image.width // 2, image.height // 2)))
    return min(COLOURS, key=lambda name: np.abs(middle - ImageColor.getrgb(name)).sum())


@pytest.mark.slow
def test_thumbnails_stand_beside_their_captions_with_classes_scores_and_dropped_examples(tmp_path, devices_in_threads):
    things = [(colour, shape) for colour in COLOURS for shape in SHAPES]
    images, captions = (
        [encoded(drawn(*each, 256)) for each in things],
        [f"a {' '.join(each)} {SCRIPT}" for each in things],
    )
    classes, rows = [SOURCE, "other"], []
    for number, (image, caption) in enumerate(zip(images, captions, strict=True)):
        (tmp_path / f"{number}.jpg").write_bytes(image)
        rows.append({"file": f"{number}.jpg", "text": caption, "kind": classes[number % 3 > 0], "size": number / 7})
    model = with_image_processor(save_clip(tmp_path / "clip"))
    scores = cosines(reference_vectors(model, captions), reference_image_vectors(model, images))
    least = float(np.sort(scores)[2:4].mean())
    recipe = {
        "tokenizer": GPT2,
        "sources": {"shapes": {"files": save_rows(tmp_path / "metadata.jsonl", rows)}},
        "sequence": {"mode": "pad", "length": 32},
        "keep": {
            "photo": {"image": "{file}"},
            "kind": {"number": "{kind}", "classes": classes},
            "size": {"number": "{size}"},
            "again": {"tokens": "{text}", "length": 16},
        },
        "embed": {"of_text": {"model": model}, "of_image": {"model": model, "image": "{file}"}},
        "filter": {"similarity": {"of": ["of_text", "of_image"], "min": least}},
    }
    wdsprep.write(recipe, tmp_path / "out", workers=1)
    html = in_a_browser(wdsprep.report(tmp_path / "out", tmp_path / "report.html"), tmp_path / "browser")
    page = Page(html)
    assert "script" not in {tag for tag, _ in page.elements}

    shown = []
    for article in map(Page, re.findall(r"<article>.*?</article>", html, re.DOTALL)):
        [address] = [attributes["src"] for tag, attributes in article.elements if tag == "img"]
        [caption] = [caption for caption in captions if caption in article.texts[None]]
        assert colour_of(address) == caption.split()[1]
        shown.append(scores[captions.index(caption)] > least)
    assert shown == [False] * 3 + [True] * 4
    assert sum(tag == "img" for tag, _ in page.elements) == len(shown)

    kept = Counter(row["kind"] for row, score in zip(rows, scores, strict=True) if score > least)
    assert {row[0]: int(row[1]) for row in page.tables["fields"] if row and row[0] in classes} == kept
    figure = re.search(r"<figure[^>]*Histogram of filter.similarity.*?</figure>", html, re.DOTALL)[0]
    assert sum(map(int, re.findall(r'title="\S+ to \S+: (\d+)"', figure))) == len(rows)


def test_token_files_without_a_tokenizer_show_their_ids_and_the_dropped_tail(tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(1000, 1011, dtype=np.uint16))
    recipe = {"sources": {"ids": {"tokens": str(tmp_path / "tokens.npy")}}, "sequence": {"mode": "pack", "length": 4}}
    wdsprep.write(recipe, output=str(tmp_path / "out"), workers=1)
    page = Page(wdsprep.report(str(tmp_path / "out"), tmp_path / "report.html").read_text())
    assert re.search(r"1004\D+1005\D+1006\D+1007", page.texts["samples"])
    assert re.search(r"Tokens dropped .*: 3\.", page.texts["drops"])


def test_another_tools_shards_show_their_members(tmp_path):
    (tmp_path / "cat.txt").write_text("a cat on a mat")
    with tarfile.open(tmp_path / "photos-0.tar", "w") as tar:
        tar.add(tmp_path / "cat.txt", "cat.txt")
    wdsprep.index(str(tmp_path / "photos-0.tar"), output=str(tmp_path))
    page = Page(wdsprep.report(str(tmp_path), tmp_path / "report.html").read_text())
    assert page.tables["splits"][1] == ["train", "1", "1"]
    assert "a cat on a mat" in page.texts["samples"]


def test_a_path_that_cannot_be_written_is_a_clear_error(report):
    with pytest.raises(wdsprep.WdsprepError, match="cannot write the report"):
        wdsprep.report(str(report.parent / "out"), report.parent)
