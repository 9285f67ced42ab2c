from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import wdsprep
from tests.wdsprep.support import BERT, column, recipe_for, samples_of, sentences, write
from wdsprep.commands.recipe_loading import parse_setting


def rows_with(values):
    return [{"text": f"row {number}", "x": value} for number, value in enumerate(values)]


def stored(tmp_path, values, name="score", source=None, **settings):
    manifest = write(tmp_path, rows_with(values), source=source, keep={name: {"number": "{x}", **settings}})
    return np.array([sample[name] for sample in samples_of(tmp_path / "out")]), manifest


@pytest.mark.parametrize(
    ("values", "settings", "expected"),
    [
        ([0.1, -3, "2.5e3"], {}, np.array([0.1, -3, 2500], "f4")),
        ([0.1, " 7 ", True], {"dtype": "float64"}, np.array([0.1, 7, 1], "f8")),
        ([2**63 - 1, -(2**53) - 1, 3.0], {"dtype": "int64"}, np.array([2**63 - 1, -(2**53) - 1, 3])),
        ([0, 255], {"dtype": "uint8"}, np.array([0, 255], "u1")),
        ([1, 0, False], {"name": "labels"}, np.array([1, 0, 0])),
        ([[1, 2.5], "[3, 4]"], {}, np.array([[1, 2.5], [3, 4]], "f4")),
        (["sport", " world", "sport"], {"classes": ["world", "sport"]}, np.array([1, 0, 1])),
        ([4, "1.0", "True"], {"classes": [1, 4, True]}, np.array([1, 0, 2])),
        (["R&amp;D"], {"classes": ["R&D", "R&amp;D"], "source": {"clean": "html"}}, np.array([1])),
        ([1 << 40, 1e30, 16_777_217.5], {}, np.array([1 << 40, 1e30, 16_777_218], "f4")),
        ([1_700_000_001], {"dtype": "float32"}, np.array([1.7e9], "f4")),
        ([["b", "a"], ["a", "a"]], {"classes": ["a", "b"], "dtype": "int8"}, np.array([[1, 0], [0, 0]], "i1")),
    ],
)
def test_numbers_are_stored_in_their_type(tmp_path, values, settings, expected):
    np.testing.assert_array_equal(stored(tmp_path, values, **settings)[0], expected, strict=True)


@pytest.mark.parametrize(
    ("good", "bad", "settings", "message"),
    [
        (1, 0.5, {"name": "labels"}, "has a fraction that int64 cannot hold. Add dtype: float32"),
        (1, 256, {"dtype": "uint8"}, "does not fit uint8"),
        (1, -1, {"dtype": "uint8"}, "does not fit uint8"),
        (1, 1e39, {}, "does not fit float32"),
        (1, 1_700_000_001, {}, "float32 would round. Add dtype: int64"),
        (1, 1_700_000_001.0, {}, "float32 would round. Add dtype: int64"),
        (1, "inf", {}, "is not finite"),
        (1, "1,5", {}, "holds no number"),
        (1, [1], {}, "since they hold single values"),
        ([1, 2], [1, 2, 3], {}, "since they hold lists of 2"),
        ([1, 2], [1, None], {}, "holds no number in 'null'"),
        (
            "world",
            "sports",
            {"classes": ["world", "sport"]},
            "is 'sports', which is not among its classes. Add it there",
        ),
        ("world", 1, {"classes": ["world", "sport"]}, "numbers already, remove classes"),
    ],
)
def test_a_value_that_cannot_be_stored_is_a_located_bad_row(tmp_path, good, bad, settings, message):
    values, manifest = stored(tmp_path, [bad, good, good], source={"on_error": "skip"}, **settings)
    assert (len(values), manifest.sources["a"].dropped) == (2, {"bad_row": 1})
    assert "a.jsonl:1: keep." in manifest.sources["a"].bad_rows[0]
    assert message in manifest.sources["a"].bad_rows[0]


def test_a_mistyped_class_that_ends_the_write_gets_a_guess(tmp_path):
    with pytest.raises(wdsprep.WdsprepError, match=r"a\.jsonl:1: keep\.score is 'sports', .* correct it to sport"):
        stored(tmp_path, ["sports", "world"], classes=["world", "sport"])


def test_by_default_a_bad_number_ends_the_write_and_blank_ones_are_counted_once_allowed(tmp_path):
    with pytest.raises(wdsprep.WdsprepError, match=r"a.jsonl:2: keep.labels is '0.5', .* dtype"):
        stored(tmp_path, [1, 0.5], "labels")
    rows, keep = rows_with([None, 2, "", 3]), {"score": {"number": "{x}"}}
    with pytest.raises(wdsprep.WdsprepError, match=r"2 of 4 rows \(50%\) were dropped as blank"):
        write(tmp_path, rows, keep=keep)
    manifest = write(tmp_path, rows, keep=keep, allow=["blank"])
    assert (column(tmp_path / "out", "score"), manifest.sources["a"].dropped) == ([2, 3], {"blank": 2})


def test_float32_columns_of_parquet_keep_every_bit(tmp_path):
    vectors = np.random.default_rng(0).standard_normal((50, 3)).astype("f4") ** 9
    table = pa.table({"text": sentences(50), "one": vectors[:, 0], "three": list(vectors)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    keep = {name: {"number": f"{{{name}}}"} for name in ("one", "three")}
    wdsprep.write(recipe_for(tmp_path, [], source={"files": f"{tmp_path}/a.parquet"}, keep=keep), tmp_path / "out")
    assert column(tmp_path / "out", "one") == vectors[:, 0].tolist()
    assert column(tmp_path / "out", "three") == vectors.tolist()


def test_numbers_stay_with_their_rows_and_the_manifest_counts_those_that_are_kept(tmp_path, small_units):
    rows = [{"text": f"row {n % 450}", "n": n % 450, "topic": "abc"[n % 450 % 7 % 3]} for n in range(500)]
    keep = {"text": "{text}", "n": {"number": "{n}"}, "topic": {"number": "{topic}", "classes": list("cbad")}}
    manifest = write(tmp_path, rows, "pad", 8, keep=keep, dedup=True, shuffle=True, limit={"train": 400})
    found = [(sample["text"], sample["n"], "cbad"[sample["topic"]]) for sample in samples_of(tmp_path / "out")]
    assert sorted(found) == sorted(tuple(row.values()) for row in rows[:400])
    assert manifest.summaries["topic"].classes == {**Counter(row["topic"] for row in rows[:400]), "d": 0}
    histogram = manifest.summaries["n"].histogram
    assert histogram.counts == np.histogram(range(400), len(histogram.counts))[0].tolist()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"keep": {"labels": "{x}"}}, "only a number, an array or tokens can replace"),
        ({"keep": {"x": {"number": "{x}", "classes": ["a", "a"]}}}, "one name twice"),
        ({"keep": {"x": {"number": "{x}", "dtype": "int"}}}, "keep.x.dtype is 'int', but it should be 'int8'"),
        ({"keep": {"x": {"number": "{y}"}}}, "keep.x uses {y}, but the columns"),
        ({"keep": {"x": {"tokens": {"prompt": "{x}"}}}}, "have a prompt and a target"),
        ({"keep": {"x": {"tokens": "{x}"}, "x_labels": "{x}"}}, "keep.x_labels: the loader has a field of that name"),
        ({"keep": {"x": {"image": "{x}"}}, "mode": "pad", "output": {"group": 4}}, "remove output.group"),
        (
            {
                "source": {"prompt": "{text}", "target": "{x}"},
                "keep": {"x": {"tokens": {"prompt": "{text}", "target": "{x}"}}},
                "mode": "pad",
                "sequence": {"prompt_length": 4},
            },
            "Remove sequence.prompt_length",
        ),
        ({"source": {"pair": "{x}"}, "mode": "fit"}, "pair needs one document a row"),
        ({"filter": {"similarity": {"of": ["a", "b"], "min": 0.2}}}, "must name two entries of embed"),
        ({"filter": {"similarity": {"of": ["a", "b"], "minimum": 0.2}}}, "filter.similarity.minimum is not a key"),
        ({"embed": {"a": {"model": "m", "image": "{x}", "text": "{x}"}}}, "an image has no text"),
    ],
)
def test_a_recipe_with_fields_that_cannot_work_is_refused(tmp_path, keys, message):
    with pytest.raises(wdsprep.RecipeError) as raised:
        write(tmp_path, rows_with([1]), **keys)
    assert message in str(raised.value)


def test_yaml_takes_every_kind_on_one_line(tmp_path):
    recipe_for(tmp_path, [{"text": "Hi", "x": "no", "chat": [{"role": "assistant", "content": "No."}]}])
    (tmp_path / "r.yaml").write_text(
        "tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct\n"
        "sources: {a: {files: a.jsonl, pair: {x}}}\n"
        "sequence: {mode: ragged, length: 64}\n"
        "keep:\n"
        "  answer: {number: {x}, classes: [yes, no]}\n"
        "  plain: {tokens: {x}, length: 4}\n"
        "  rejected: {tokens: {messages: chat}}\n"
        "  other:\n"
        "    tokens: {prompt: Say, target: {x}}\n"
    )
    shown = str(wdsprep.preview(tmp_path / "r.yaml"))
    assert [text for text in ("answer: no (1)", "No.<|im_end|>", "Hino", "other:") if text not in shown] == []
    assert "of type" not in shown  # This tokenizer gives no token_type_ids.


def test_a_preview_tells_a_pairs_token_types(tmp_path):
    recipe = recipe_for(tmp_path, [{"text": "Hi", "x": "no"}], source={"pair": "{x}"}, tokenizer=BERT)
    assert "3 of type 0, then 2 of type 1" in str(wdsprep.preview(recipe))


def test_set_adds_a_kept_field_with_its_keys():
    assert parse_setting('keep.y={number: "{s}", dtype: int8}') == ("keep.y", {"number": "{s}", "dtype": "int8"})
    assert parse_setting("keep.y={number}: {s}") == ("keep.y", "{number}: {s}")


def test_a_class_that_is_stored_as_a_float_is_shown_by_its_name(tmp_path):
    stored(tmp_path, ["sport"], classes=["world", "sport"], dtype="float32")
    assert "sport (1)" in str(wdsprep.show(tmp_path / "out")[0])
