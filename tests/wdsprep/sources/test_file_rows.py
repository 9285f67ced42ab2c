"""`format: file`, and the classes that `classes: auto` finds."""

import io
import zipfile

import pytest
from PIL import Image

import wdsprep
from tests.support.images import photo
from tests.wdsprep.support import column, files_of, jsonl, samples_of

KEEP = {"jpg": {"image": "{path}"}, "cls": {"number": "{parent}", "classes": "auto"}, "txt": "{stem}"}
FILES = ["owl/b.JPEG", "owl/a.1.jpg", "Zebra/c.jpg", "10/d.jpg", "9/blood-test.jpg", "ant é/no_suffix"]
CLASSES = ["9", "10", "Zebra", "ant é", "owl"]


@pytest.fixture
def folders(save, tmp_path):
    for number, name in enumerate([*FILES, "README.md", "owl/.DS_Store", "owl/Thumbs.db"]):
        save(f"train/{name}", photo(number))
    return tmp_path / "train"


def write(out, files, source=None, keep=KEEP, **keys):
    recipe = {"sources": {"a": {"files": str(files), "format": "file", **(source or {})}}, "keep": keep} | keys
    return wdsprep.write(recipe, out, workers=1)


def rows_in(out):
    return sorted((sample["jpg"], sample["cls"], sample["txt"]) for sample in samples_of(out))


def expected_rows():
    stems = ["b", "a.1", "c", "d", "blood-test", "no_suffix"]
    return sorted((photo(n), CLASSES.index(FILES[n].split("/")[0]), stem) for n, stem in enumerate(stems))


@pytest.mark.parametrize("pattern", ["", "/*/*", "/**"])
def test_each_file_is_a_row_whose_class_is_its_folder(folders, tmp_path, small_units, pattern):
    manifest = write(tmp_path / "out", f"{folders}{pattern}")
    assert rows_in(tmp_path / "out") == expected_rows()
    assert list(manifest.summaries["cls"].classes.items()) == list(zip(CLASSES, [1, 1, 1, 1, 2], strict=True))


def test_folders_on_s3_and_in_a_zip_file_give_the_same_rows(folders, tmp_path, bucket, s3, small_units):
    s3.pipe({f"{bucket}/train/{name}": data for name, data in files_of(folders).items()})
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, data in files_of(folders).items():
            archive.writestr(name, data)
    for out, files in {"from_s3": f"{bucket}/train", "from_zip": f"zip://*/*::{tmp_path}/a.zip"}.items():
        write(tmp_path / out, files)
        assert rows_in(tmp_path / out) == expected_rows()


def test_neither_a_limit_nor_a_damaged_file_changes_the_numbers(folders, save, tmp_path, capsys):
    save("train/10/d.jpg", b"")
    manifest = write(tmp_path / "out", folders, {"on_error": "skip"}, limit={"train": 2}, shuffle=False)
    assert (list(manifest.summaries["cls"].classes), column(tmp_path / "out", "cls")) == (CLASSES, [0, 2])
    assert manifest.sources["a"].bad_rows == [f"{folders}/10/d.jpg: the image {{path}} is empty"]
    assert "keep.cls: 3 of 5 classes have no row" in capsys.readouterr().err


def test_files_beside_each_one_and_links_to_other_folders_are_read(save, tmp_path):
    for name in ("a", "b"):
        save(f"in/{name}/1.txt", f"caption {name}")
        (tmp_path / f"in/{name}/1.jpg").symlink_to(save(f"elsewhere/{name}/x.jpg", photo(ord(name))))
    write(tmp_path / "out", tmp_path / "in/*/*.jpg", keep=KEEP | {"txt": {"bytes": "{stem}.txt"}})
    assert rows_in(tmp_path / "out") == sorted([(photo(97), 0, "caption a"), (photo(98), 1, "caption b")])


def test_each_link_to_one_file_is_a_row(save, tmp_path):
    for name in ("ant", "owl"):
        (tmp_path / "in" / name).mkdir(parents=True)
        (tmp_path / f"in/{name}/1.jpg").symlink_to(save("x.jpg", photo(0)))
    write(tmp_path / "out", tmp_path / "in")
    assert rows_in(tmp_path / "out") == [(photo(0), 0, "1"), (photo(0), 1, "1")]


def test_a_caption_that_would_be_a_files_name_is_refused(folders, tmp_path):
    with pytest.raises(wdsprep.RecipeError, match=r'keep\.txt would be the name .* txt: \{bytes: "\{stem\}\.txt"\}'):
        write(tmp_path / "out", folders, keep=KEEP | {"txt": "{stem}.txt"})


def test_several_folders_that_give_one_class_stop_the_write(save, tmp_path):
    for number, name in enumerate(["ant", "owl"]):
        save(f"in/{name}/images/1.jpg", photo(number))
    with pytest.raises(wdsprep.WdsprepError, match=r"give the one class images\..*allow: \[classes\]"):
        write(tmp_path / "out", tmp_path / "in")


def test_a_map_can_open_the_file_and_pass_it_on(folders, save, tmp_path):
    code = "from PIL import Image\ndef f(row):\n    return row | {'width': Image.open(row['path']).width}\n"
    write(tmp_path / "out", folders, {"map": f"{save('m.py', code)}:f"}, KEEP | {"width": {"number": "{width}"}})
    assert rows_in(tmp_path / "out") == expected_rows()
    assert all(row["width"] == Image.open(io.BytesIO(row["jpg"])).width for row in samples_of(tmp_path / "out"))


def test_a_rerun_knows_moved_folders_and_not_a_renamed_class(folders, tmp_path, capsys):
    write(tmp_path / "out", folders)
    write(tmp_path / "out", moved := folders.rename(tmp_path / "moved"))
    assert "Nothing to do" in capsys.readouterr().err
    (moved / "owl").rename(moved / "yak")
    with pytest.raises(wdsprep.WdsprepError, match="--overwrite"):
        write(tmp_path / "out", moved)


def test_a_folder_of_train_and_val_stops_and_media_without_a_format_name_it(folders, save, tmp_path):
    save("val/owl/e.jpg", photo(9))
    with pytest.raises(wdsprep.WdsprepError, match=r"puts \S+val/owl/e\.jpg into train"):
        write(tmp_path / "out", tmp_path / "*/*/*")
    for files in (folders, folders / "owl/*.jpg"):
        with pytest.raises(wdsprep.WdsprepError, match=r"format: file|text, .*file"):
            write(tmp_path / "out", files, {"format": None})


def test_a_preview_counts_the_files_and_names_the_classes(folders, tmp_path, monkeypatch):
    monkeypatch.setattr("wdsprep.commands.preview._MAX_FILES", 3)
    preview = wdsprep.preview({"sources": {"a": {"files": str(folders), "format": "file"}}, "keep": KEEP})
    assert (preview.rows, preview.sampled, preview.tokens) == (6, 3, 0)
    assert [sample.extras["cls"] for sample in preview.samples] == ["10 (1)", "9 (0)", "Zebra (2)"]


def classes_of(folder, dtype=None, allow=(), **labels):
    sources = {
        name: {"files": jsonl(folder / f"{name}.jsonl", [{"y": each} for each in own])} for name, own in labels.items()
    }
    keep = {"y": {"number": "{y}", "classes": "auto", "dtype": dtype}}
    manifest = wdsprep.write({"sources": sources, "keep": keep, "shuffle": False, "allow": allow}, folder / "out")
    return list(manifest.summaries["y"].classes), column(folder / "out", "y")


def test_a_class_that_only_the_last_row_has_gets_its_sorted_place(tmp_path, small_units):
    names, numbers = classes_of(tmp_path, a=["owl", "yak "] * 400, b=["owl", "ant"])
    assert (names, numbers) == (["ant", "owl", "yak"], [1, 2] * 400 + [1, 0])


@pytest.mark.parametrize(
    ("labels", "names", "numbers"),
    [
        ([10, "9", 9.0, -2, 0.5, -1], ["-2", "0.5", "9", "10"], [3, 2, 2, 0, 1]),
        ([True, "False", "true"], ["false", "true"], [1, 0, 1]),
        ([["b", "a"], ["c", "b"]], ["a", "b", "c"], [[1, 0], [2, 1]]),
    ],
)
def test_numbers_go_by_their_value_and_minus_one_is_no_class(tmp_path, labels, names, numbers):
    assert classes_of(tmp_path, a=labels) == (names, numbers)


def test_the_names_of_a_class_label_count_and_not_its_numbers(tmp_path):
    import datasets

    features = datasets.Features(y=datasets.ClassLabel(names=["owl", "unused", "ant"]))
    datasets.Dataset.from_dict({"y": [0, 2]}, features).to_parquet(tmp_path / "a.parquet")
    sources = {"a": {"files": str(tmp_path / "a.parquet")}, "b": {"files": jsonl(tmp_path / "b.jsonl", [{"y": "owl"}])}}
    recipe = {"sources": sources, "keep": {"y": {"number": "{y}", "classes": "auto"}}, "shuffle": False}
    assert wdsprep.write(recipe, tmp_path / "out").summaries["y"].classes == {"ant": 1, "owl": 2, "unused": 0}
    assert [sample.extras["y"] for sample in wdsprep.show(tmp_path / "out")] == ["owl (1)", "ant (0)", "owl (1)"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"a": ["Owl", "owl"]}, r"has the classes 'Owl' and 'owl'\..*allow: \[classes\]"),
        ({"a": ["barn owl", "barn_owl."]}, r"'barn owl' and 'barn_owl\.'"),
        ({"a": ["cafe\u0301", "café"]}, r"'cafe\\u0301' and 'caf\\xe9'"),
        ({"a": [0], "b": ["owl"]}, r"sources\.a gives numbers, and sources\.b names.*allow: \[classes\]"),
    ],
)
def test_one_class_that_may_be_written_in_two_ways_stops_the_write(tmp_path, labels, message):
    with pytest.raises(wdsprep.WdsprepError, match=message):
        classes_of(tmp_path, **labels)
    assert classes_of(tmp_path, allow=["classes"], **labels)[1] == [0, 1]


def test_more_classes_than_the_type_or_the_limit_holds_are_an_error(tmp_path, monkeypatch):
    with pytest.raises(wdsprep.RecipeError, match="int8 cannot number 200 classes"):
        classes_of(tmp_path, "int8", a=range(200))
    monkeypatch.setattr("wdsprep.counts.MAX_CLASSES", 99)
    with pytest.raises(wdsprep.WdsprepError, match=r"keep\.y has over 99 classes"):
        classes_of(tmp_path, a=range(200))
