"""Files and rows that are unusual and sound are read right, and those past a limit are located bad rows."""

import io
import json
import struct

import numpy as np
import pytest
from PIL import Image

from tests.support.images import encoded, photo, png_with_garbage_pixels
from tests.wdsprep.support import SMOL, auto, column, ids_of, pages, samples_of, write
from tests.wdsprep.tokenizing.chats.support import assistant, user
from wdsprep import WdsprepError
from wdsprep.sources import limits
from wdsprep.tokenizing import seams
from wdsprep.tokenizing.chats import batches, offsets

SKIP = {"on_error": "skip"}
ROWS = [{"text": f"row {n}", "tags": [{"a": n}]} for n in range(300)]


def texts_from(folder, name, content, **source):
    (folder / name).write_text(content)
    write(folder, [], source={"files": str(folder / name), **source}, keep={"kept": source.get("text", "{text}")})
    return [sample["kept"] for sample in samples_of(folder / "out")]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("whole", [{"data": ROWS}, {"version": 2, "ids": [1], "rows": ROWS, "meta": {"by": "x"}}])
def test_the_rows_of_a_json_object_around_one_list_are_streamed(tmp_path, monkeypatch, whole, indent):
    monkeypatch.setattr(limits, "ROW_BYTES", 1000)
    assert texts_from(tmp_path, "a.json", json.dumps(whole, indent=indent)) == [row["text"] for row in ROWS]


@pytest.mark.parametrize("indent", [None, 2])
def test_an_object_that_has_the_columns_itself_is_one_row(tmp_path, indent):
    assert texts_from(tmp_path, "a.json", json.dumps({"links": [{"url": "a"}], "text": "page"}, indent=indent)) == [
        "page"
    ]


def test_an_object_around_two_lists_of_rows_is_refused(tmp_path):
    with pytest.raises(WdsprepError, match="not around one list of rows"):
        texts_from(tmp_path, "a.json", json.dumps({"train": ROWS, "test": ROWS}))


@pytest.mark.parametrize("name", ["a.md", "A.MD", "a.markdown"])
def test_a_markdown_file_is_one_document_unless_the_source_says_otherwise(tmp_path, name):
    page = "# Title\n\nOne sentence that is\nwrapped.\n"
    assert texts_from(tmp_path, name, page) == [page]
    assert len(texts_from(tmp_path, name, page, document="line")) == 3


def stored_images(folder, images, **image):
    for name, data in images.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    names = [name.replace("/", "\\") for name in images]
    manifest = write(folder, names, source=SKIP, keep={"photo": {"image": "{text}", **image}})
    return [sample["photo"] for sample in samples_of(folder / "out")], manifest.sources["a"].bad_rows


def test_a_path_may_have_backslashes(tmp_path):
    assert stored_images(tmp_path, {"birds/a.jpg": photo(0)}) == ([photo(0)], [])


def damaged_jpeg():
    noise = np.random.default_rng(1).integers(0, 255, (64, 64, 3), dtype="uint8")
    data = encoded(Image.fromarray(noise))
    return data[:1500] + b"\xff\xc3" + data[1502:]


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (damaged_jpeg, "is cut short or damaged"),
        (png_with_garbage_pixels, "is cut short or damaged"),
        (lambda: encoded(Image.new("L", (65_536, 1)), "PNG"), "over the limit of 65,535 a side"),
    ],
)
def test_an_image_that_would_fail_in_training_is_a_bad_row(tmp_path, build, problem):
    images, (bad_row,) = stored_images(tmp_path, {"ok.jpg": photo(0), "bad": build()})
    assert images == [photo(0)]
    assert "a.jsonl:2: " in bad_row
    assert problem in bad_row


def test_odd_exif_loses_no_image_and_still_turns_it(tmp_path):
    picture = Image.linear_gradient("L").resize((96, 64)).convert("RGB")
    entries = struct.pack("<HHI4s", 274, 3, 1, b"\6\0\0\0") + struct.pack("<HHI4s", 282, 2, 3, b"72\0\0")
    images = {
        "turned.jpg": encoded(picture, exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)),
        "zeroed.jpg": encoded(picture, dpi=(72, 72), exif=b"Exif\0\0" + bytes(32)),
        "junk.png": encoded(picture, "PNG", exif=b"not exif at all!"),
        "junk.webp": encoded(picture, "WEBP", exif=b"not exif at all!"),
    }
    stored, _ = stored_images(tmp_path, images, max_side=48)
    assert [Image.open(io.BytesIO(each)).size for each in stored] == [(32, 48), (48, 32), (48, 32), (48, 32)]


@pytest.fixture
def short_pieces(monkeypatch):
    for module, name in ((seams, "PIECE_CHARS"), (offsets, "PIECE_CHARS"), (batches, "_MAX_CHARS")):
        monkeypatch.setattr(module, name, 4096)
    monkeypatch.setattr(seams, "MAX_UNBROKEN_CHARS", 20_000)


@pytest.mark.parametrize(
    ("source", "keep"),
    [({"text": "{long}"}, {}), ({}, {"other": {"tokens": "{long}"}}), ({"messages": "m"}, {})],
    ids=["text", "kept sequence", "chat"],
)
def test_a_text_without_a_break_is_a_located_bad_row(tmp_path, short_pieces, source, keep):
    rows = [{"text": "a", "long": text, "m": [user("q"), assistant(text)]} for text in ("fine", "ab" * 20_000, "so")]
    with pytest.raises(WdsprepError, match=r"a\.jsonl:2: the text runs for over 20,000 characters"):
        write(tmp_path, rows, source=source, keep=keep, tokenizer=SMOL)
    counts = write(tmp_path, rows, source=source | SKIP, keep=keep, tokenizer=SMOL).sources["a"]
    assert (counts.documents, counts.dropped) == (2, {"bad_row": 1})


@pytest.mark.parametrize("mode", ["pack", "pad"])
def test_so_is_a_whole_file_without_one(tmp_path, short_pieces, small_units, mode):
    (tmp_path / "1.md").write_text("fine " * 2000 + "ab" * 20_000)
    (tmp_path / "2.md").write_text("fine")
    counts = write(tmp_path, [], mode, 2, {"files": str(tmp_path / "*.md"), **SKIP}, dedup={"near": 0.8}).sources["a"]
    assert (counts.documents, counts.dropped) == (1, {"bad_row": 1})
    assert "1.md: the text" in counts.bad_rows[0]


def test_a_long_chat_is_tokenized_in_pieces_with_the_ids_and_mask_of_the_whole(tmp_path, short_pieces):
    question, answer = pages(2, words=3000)
    chat = [user(f"{question} 東京"), assistant(answer)]
    write(tmp_path, [{"m": chat}], length=20_000, source={"messages": "m"}, tokenizer=SMOL)
    (ids,), (mask,) = column(tmp_path / "out"), column(tmp_path / "out", "loss_mask")
    assert ids == auto(SMOL).apply_chat_template(chat)["input_ids"]
    assert np.array(ids)[np.array(mask) == 1].tolist() == [*ids_of(answer, SMOL), auto(SMOL).eos_token_id]
