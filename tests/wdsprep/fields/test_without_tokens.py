"""Rows that have no tokens go through every stage and every reader."""

import json
from collections import Counter

import numpy as np
import pytest

import wdsprep
from tests.support import media
from tests.support.images import photo
from tests.support.media import KEEP, row_of
from tests.wdsprep.support import GPT2, column, files_of, ids_of, jsonl, samples_of
from train_io import DatasetError, Loader, pipeline
from train_io.dataset import Dataset

LAYOUTS = [media.beside_a_table, media.in_a_tar, media.in_a_parquet_file]


def write(folder, numbers, layout=media.beside_a_table, source=None, **keys):
    recipe = {"sources": {"a": layout(folder / "in", list(numbers)) | (source or {})}, "keep": KEEP} | keys
    return wdsprep.write(recipe, folder / "out", workers=1)


def write_rows(folder, rows, keep, source=None, **keys):
    folder.mkdir(exist_ok=True)
    recipe = {"sources": {"a": {"files": jsonl(folder / "a.jsonl", rows), **(source or {})}}, "keep": keep}
    return wdsprep.write(recipe | {"shuffle": False} | keys, folder / "out", workers=1)


def assert_whole(samples):
    for sample in samples:
        np.testing.assert_equal({name: sample[name] for name in KEEP}, row_of(int(sample["number"])))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_rows_in_a_shuffled_order(tmp_path, small_units, layout):
    manifest = write(tmp_path, range(40), layout, output={"shard_size": 60_000})
    assert_whole(samples_of(tmp_path / "out"))
    order = column(tmp_path / "out", "number")
    assert sorted(order) == list(range(40)) != order
    assert (manifest.sequence, manifest.tokenizer, manifest.splits["train"].tokens) == (None, None, 0)
    assert len(manifest.shardlist) > 2 and max(shard.filesize for shard in manifest.shardlist) <= 60_000
    sizes = json.loads((tmp_path / "out/sizes.json").read_text())
    assert sizes == {shard.url: shard.rows for shard in manifest.shardlist}


def test_dedup_holdout_and_repeat_work_across_layouts_with_any_workers(tmp_path, small_units):
    recipe = media.recipe_without_tokens(tmp_path)
    manifest = wdsprep.write(recipe, tmp_path / "out", workers=2)
    train, held_out = Counter(column(tmp_path / "out", "number")), column(tmp_path / "out", "number", "validation")
    assert sorted([*train, *held_out]) == list(range(60)) and 3 < len(held_out) < 25
    assert train == {number: 2 if 25 <= number < 45 else 1 for number in train}
    assert wdsprep.info(tmp_path / "out")["dropped"] == {"duplicate": 6}
    assert_whole(samples_of(tmp_path / "out") + samples_of(tmp_path / "out", "validation"))
    assert wdsprep.write(recipe, tmp_path / "alone", workers=1).all_shards == manifest.all_shards


@pytest.mark.slow
def test_rows_on_s3_give_the_shards_that_they_give_on_a_disk(tmp_path, bucket, s3, small_units):
    recipe = media.recipe_without_tokens(tmp_path / "in")
    local = wdsprep.write(recipe, tmp_path / "out", workers=1)
    s3.pipe({f"{bucket}/in/{name}": data for name, data in files_of(tmp_path / "in").items()})
    for source in recipe["sources"].values():
        kind = "files" if "files" in source else "shards"
        source[kind] = source[kind].replace(str(tmp_path), bucket)
    remote = wdsprep.write(recipe, f"{bucket}/out")
    assert remote.splits == local.splits
    np.testing.assert_equal(samples_of(f"{bucket}/out"), samples_of(tmp_path / "out"))


def test_a_limit_keeps_the_first_rows(tmp_path, small_units):
    write(tmp_path, [0, 0, 1, 2, 1, *range(3, 40)], dedup=True, limit={"train": 9})
    assert sorted(column(tmp_path / "out", "number")) == list(range(9))


def test_a_later_write_drops_what_an_earlier_one_holds_and_refuses_other_parts(tmp_path):
    write(tmp_path / "first", range(10), dedup=True)
    against = {"against": str(tmp_path / "first/out")}
    assert write(tmp_path / "second", range(7, 12), media.in_a_parquet_file, dedup=against).sources["a"].dropped == {
        "against": 3
    }
    with pytest.raises(
        wdsprep.WdsprepError, match=r"by \(the file .wav., the float32 array .mel., the image .*by \(one file\)"
    ):
        write(tmp_path / "third", range(3), dedup=against, keep={"wav": KEEP["wav"]})


@pytest.mark.parametrize(
    ("keep", "source", "kept"),
    [
        ({"id": "{id}"}, {}, [0, 3]),
        ({"txt": "{caption}"}, {}, [0, 1, 3]),
        ({"said": "{caption}"}, {}, [0, 1, 3]),
        ({"messages": "{caption}", "id": "{id}"}, {}, [0, 1, 3]),
        ({"chat": "{caption}"}, {"text": "{caption}"}, [0, 1, 3]),
        ({"cls": {"number": "{caption}", "classes": "auto"}}, {}, [0, 1, 3]),
    ],
)
def test_copies_have_the_same_file_caption_text_and_label_whatever_their_ids(tmp_path, keep, source, kept):
    (tmp_path / "x.wav").write_bytes(b"x")
    (tmp_path / "y.wav").write_bytes(b"y")
    pairs = [("x.wav", "one"), ("x.wav", "two"), ("x.wav", "one"), ("y.wav", "one")]
    rows = [{"wav": file, "caption": caption, "id": number} for number, (file, caption) in enumerate(pairs)]
    write_rows(tmp_path, rows, keep | {"wav": {"bytes": "{wav}"}, "n": {"number": "{id}"}}, source, dedup=True)
    assert column(tmp_path / "out", "n") == kept


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"x": {"array": "{x}"}}, {"x": {"array": "{x}", "dtype": "int8"}}, "one int64 array.*one int8 array"),
        (
            {"x": {"array": "{x}"}, "y": {"array": "{y}", "dtype": "int8"}},
            {"x": {"array": "{z}"}, "y": {"array": "{y}", "dtype": "int8"}},
            r"the int64 array \{x\}.*the int64 array \{z\}",
        ),
        ({"txt": "{x}"}, {"txt": "Answer: {x}"}, r"keep\.txt\).*keep\.txt with 'Answer: '"),
    ],
)
def test_an_earlier_dataset_whose_values_have_another_form_stops_the_write(tmp_path, first, second, message):
    rows = [{"x": [1], "y": [2], "z": [1]}]
    write_rows(tmp_path / "first", rows, first, dedup=True)
    with pytest.raises(wdsprep.WdsprepError, match=message):
        write_rows(tmp_path / "second", rows, second, dedup={"against": str(tmp_path / "first/out")})


def test_rows_of_texts_alone_are_copies_only_if_all_are_equal(tmp_path):
    rows = [
        {"title": title, "body": body} for title, body in [("", "a"), ("", "b"), ("t", "a"), ("t", "b"), ("t", "a")]
    ]
    write_rows(tmp_path, rows, {"txt": "{title}", "body": "{body}"}, dedup=True)
    assert column(tmp_path / "out", "body") == ["a", "b", "a", "b"]


@pytest.mark.parametrize(
    ("keep", "keys"),
    [
        ({"tags": {"array": "{one_hot}"}}, {"tokenizer": GPT2, "sequence": {"mode": "ragged", "length": 4}}),
        ({"span": {"array": "{one_hot}"}, "wav": {"bytes": "{text}.wav"}}, {}),
        ({"span": {"array": "{one_hot}"}, "latent": {"array": "{latent}"}}, {}),
    ],
)
def test_holdout_goes_by_what_a_row_is_about_and_not_by_an_array_that_describes_it(tmp_path, keep, keys):
    for number in range(60):
        (tmp_path / f"{number}.wav").write_bytes(media.sound(number))
    rows = [{"text": n, "latent": [n] * 9, "one_hot": one_hot} for n in range(60) for one_hot in ([0, 1], [1, 0])]
    write_rows(tmp_path, rows, keep | {"id": {"number": "{text}"}}, holdout=0.3, **keys)
    held_out = Counter(column(tmp_path / "out", "id", "validation"))
    assert set(held_out.values()) == {2} and 8 < len(held_out) < 30


def test_holdout_never_goes_by_labels(tmp_path):
    rows = [{"text": f"text {number}", "one_hot": [number % 2, 1 - number % 2]} for number in range(100)]
    write_rows(tmp_path, rows, {"txt": "{text}", "labels": {"array": "{one_hot}"}}, holdout=0.3)
    for split in ("train", "validation"):
        assert set(map(tuple, column(tmp_path / "out", "labels", split))) == {(0, 1), (1, 0)}


def test_rows_without_any_image_are_told_apart_by_their_other_values(tmp_path):
    (tmp_path / "a.jpg").write_bytes(photo(0))
    rows = [{"pages": [], "chat": f"chat {number % 100}"} for number in range(120)] + [{"pages": "a.jpg", "chat": ""}]
    manifest = write_rows(tmp_path, rows, {"pages": {"images": "{pages}"}, "chat": "{chat}"}, dedup=True, holdout=0.3)
    assert manifest.sources["a"].dropped == {"duplicate": 20}
    assert 15 < manifest.splits["validation"].samples < 45


@pytest.mark.parametrize("with_tokens", [False, True])
def test_holdout_keeps_all_captions_of_a_sound_together_and_parts_the_sounds_of_a_caption(tmp_path, with_tokens):
    for number in range(60):
        (tmp_path / f"{number}.wav").write_bytes(media.sound(number))
    rows = [{"id": number, "text": word} for number in range(60) for word in ("yes", "no")]
    tokens = {"tokenizer": GPT2, "sequence": {"mode": "ragged", "length": 4}} if with_tokens else {}
    keep = {"wav": {"bytes": "{id}.wav"}, "txt": "{text}", "id": {"number": "{id}"}}
    write_rows(tmp_path, rows, keep, holdout=0.3, **tokens)
    held_out = Counter(column(tmp_path / "out", "id", "validation"))
    assert set(held_out.values()) == {2} and 8 < len(held_out) < 30


def test_a_row_needs_one_value_and_an_empty_one_is_no_bad_row(tmp_path):
    (tmp_path / "a.wav").write_bytes(b"a")
    (tmp_path / "a.csv").write_text("file,note\na.wav,\n,\n,\n")
    for keep in ({"wav": {"bytes": "{file}"}}, {"name": "{file}", "note": "{note}"}):
        recipe = {"sources": {"a": {"files": str(tmp_path / "a.csv")}}, "keep": keep, "allow": ["empty_column"]}
        counts = wdsprep.write(recipe, tmp_path / "out", overwrite=True, workers=1).sources["a"]
        assert (counts.documents, counts.dropped.keys()) == (1, {"blank"})


def test_a_tokenizer_without_a_sequence_gives_kept_sequences_at_their_own_lengths(tmp_path):
    texts = ["one two three", "four", "five six " * 2000]
    keep = {"labels": {"tokens": "{s}"}, "short": {"tokens": "{s}", "length": 2}}
    write_rows(tmp_path, [{"s": text} for text in texts], keep, tokenizer=GPT2)
    assert column(tmp_path / "out", "labels") == ids_of(texts)
    batch = next(iter(Loader(tmp_path / "out", 2, shuffle=False, drop_last=True)))
    assert batch.keys() == {"labels", "short", "short_attention_mask", "short_labels", "valid"}
    assert batch["labels"].tolist() == [ids_of(texts[0]), [*ids_of("four"), -100, -100]]
    assert batch["short_attention_mask"].tolist() == [[1, 1], [1, 0]]
    assert "one two three" in str(wdsprep.show(tmp_path / "out")[0])


def test_a_kept_sequence_can_drop_its_own_long_rows(tmp_path):
    keep = {"labels": {"tokens": "{s}", "length": 2, "overflow": "drop"}}
    manifest = write_rows(tmp_path, [{"s": "one two three"}, {"s": "one two"}], keep, tokenizer=GPT2)
    assert (manifest.sources["a"].dropped, column(tmp_path / "out", "labels")) == ({"overflow": 1}, [ids_of("one two")])


def test_a_text_without_a_sequence_is_filtered_and_decontaminated(tmp_path):
    quoted = "the one sentence of the test that must never be trained on"
    rows = {"train": ["a long enough text", "short", f"well, {quoted}"], "test": [quoted]}
    sources = {
        into: {"files": jsonl(tmp_path / f"{into}.jsonl", texts), "text": "{text}", "into": into}
        for into, texts in rows.items()
    }
    recipe = {"sources": sources, "keep": {"txt": "{text}"}, "filter": {"min_chars": 6}, "decontaminate": "test"}
    assert wdsprep.write(recipe, tmp_path / "out").sources["train"].dropped == {"contaminated": 1, "min_chars": 1}
    assert column(tmp_path / "out", "txt") == ["a long enough text"]


@pytest.mark.parametrize(
    ("keys", "source", "message"),
    [
        ({"keep": {}}, {}, "a row would hold nothing. For tokens, add tokenizer"),
        ({"tokenizer": GPT2}, {}, "sequence is missing, and the tokenizer needs it"),
        ({"sequence": {"mode": "pad", "length": 4}}, {}, "holds text, so add a tokenizer"),
        ({}, {"messages": "chat"}, r"sequence is missing, and sources\.a\.messages needs it"),
        ({"dedup": {"near": 0.8}}, {}, r"dedup\.near needs it"),
        ({"keep": {"labels": {"tokens": "{s}"}}}, {}, "need a tokenizer"),
        ({}, {"text": "{s}"}, r"sources\.a\.text would not be stored"),
        ({"filter": {"min_chars": 3}}, {}, r"filter\.min_chars needs a text, so give sources\.a one"),
        ({"embed": {"vector": "a/b"}}, {}, r"embed\.vector needs a text"),
        ({"output": {"group": 2}}, {}, r"keep\.wav needs a member of its own for each row"),
    ],
)
def test_a_recipe_that_lacks_what_its_keys_need_is_refused(tmp_path, keys, source, message):
    recipe = {"sources": {"a": {"files": "a.jsonl", **source}}, "keep": {"wav": {"bytes": "{wav}"}}} | keys
    with pytest.raises(wdsprep.RecipeError, match=message):
        wdsprep.write(recipe, tmp_path / "out")


def test_single_rows_and_the_pipeline_give_what_the_tars_hold(tmp_path):
    import webdataset

    write(tmp_path, range(8), shuffle=False)
    out = tmp_path / "out"
    assert_whole([*map(Dataset(out).row, range(8)), *Dataset(out)])
    stock = webdataset.WebDataset(str(out / "train-000000.tar"), shardshuffle=False)
    for ours, theirs in zip(pipeline(out, shuffle=False), stock, strict=True):
        members = {name: data for name, data in theirs.items() if not name.startswith("__")}
        assert members.keys() == {"wav", "mel.npy", "pages.tar", "cls", "number.npy"}
        assert {name: ours[name] for name in members} == members


def test_a_list_refuses_other_classes_and_a_dataset_with_tokens(tmp_path):
    write(tmp_path / "three", range(3))
    write(tmp_path / "two", range(2))
    with pytest.raises(DatasetError, match=r"the content of cls is the classes ant, owl"):
        Loader([tmp_path / "three/out", tmp_path / "two/out"], 2)
    write_rows(tmp_path / "tokens", ["a"], {}, tokenizer=GPT2, sequence={"mode": "ragged", "length": 4})
    with pytest.raises(DatasetError, match="the main sequence of tokens is"):
        Loader([tmp_path / "three/out", tmp_path / "tokens/out"], 2)
