"""`filter.where`, `filter.similarity` and `limit` on a base."""

import json
import random

import numpy as np
import pytest

import wdsprep
from tests.support.encoders import reference_vectors, save_clip
from tests.support.images import cosines, photo, reference_image_vectors, save_tar, with_image_processor
from tests.support.media import save_members
from tests.support.shards import npy
from tests.wdsprep.layers.support import ROWS, evaluated, of_number, stored, write_base, write_layer
from tests.wdsprep.support import recipe_for, samples_of, sentences, sources_of
from train_io import Loader
from train_io.format.choices import decode_choice, encode_choice
from wdsprep import RecipeError, WdsprepError
from wdsprep.commands.recipe_loading import parse_setting


@pytest.mark.parametrize(
    ("where", "is_kept"),
    [
        ("{number: {min: 10, max: 2e1}}", lambda n: 10 <= n <= 20),
        ("{number: [3, 80, 500]}", lambda n: n in (3, 80)),
        ("{new_score: {min: 0.3, max: 0.7}}", lambda n: 3 <= n % 10 <= 7),  # Neither is exact in float32.
        ("{new_score: [0.1]}", lambda n: n % 10 == 1),
        ("{new_even: true, word: [w0, w1]}", lambda n: n % 4 == 0),
        ("{animal: [dog, owl]}", lambda n: n % 3 > 0),
        ("{animal: 1}", lambda n: n % 3 == 1),
        ("{animal: {max: 1}}", lambda n: n % 3 < 2),
        ("{stars: [1]}", lambda n: n % 5 == 0),
        ("{stars: {min: 4}}", lambda n: 1 + n % 5 >= 4),
        ("{word: {min: w2}}", lambda n: n % 4 >= 2),
        ("{source: a, __key__: train_000000000007}", lambda n: n == 7),
    ],
)
def test_where_keeps_the_rows_that_match_and_counts_the_rest(tmp_path, with_columns, where, is_kept):
    (tmp_path / "r.yaml").write_text(f"base: {with_columns}\nfilter: {{where: {where}}}\noutput: out")
    counts, expected = wdsprep.write(tmp_path / "r.yaml", workers=1).sources["base"], [*filter(is_kept, range(ROWS))]
    assert stored(tmp_path / "out") == expected
    assert (counts.read, counts.documents, counts.dropped) == (ROWS, len(expected), {"where": ROWS - len(expected)})
    assert not list((tmp_path / "out").glob("*.tar"))


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"anmal": ["cat"]}, "names anmal.*Did you mean animal"),
        ({"animal": ["Cat"]}, "the classes are cat, dog, owl. Did you mean cat"),
        ({"stars": [0]}, "the classes are 1, 2, 3, 4, 5"),
        ({"source": ["b"]}, "the sources are a"),
        ({"number": {"min": "ten"}}, "has 'ten', but number holds numbers"),
        ({"number": {"min": 5, "max": 3}}, "Swap them"),
        ({"number": {"from": 5}}, "must be a range"),
        ({"number": []}, "must be a range"),
        ({"number.x": [1]}, "holds no JSON"),
        ({"new_grid": {"min": 0}}, "not one number, class or text"),
        ({"__tokens__": {"max": 5}}, "does not have"),
        ({"word": {"min": 3}}, r"row 0 of the split train .* a range of numbers, and word is 'w0'"),
        ({"number": {"min": 500}}, "no rows of .* were kept: 90 dropped as where"),
    ],
)
def test_a_wrong_condition_names_its_cause(tmp_path, with_columns, where, message):
    with pytest.raises(WdsprepError, match=message):
        write_layer(with_columns, tmp_path / "out", where)


def test_rows_that_the_base_rules_out_are_not_computed_and_only_kept_ones_are_stored(tmp_path, base):
    entry = of_number(args={"log": str(tmp_path / "log")})
    out = write_layer(base, tmp_path / "out", {"new_score": {"min": 0.5}, "animal": "dog"}, embed={"new": entry})
    assert set(map(int, (tmp_path / "log").read_text().split())) == set(range(1, ROWS, 3))
    expected = [n for n in range(1, ROWS, 3) if n % 10 >= 5]
    assert [sample["new_twice"] / 2 for sample in samples_of(out)] == stored(out) == expected
    assert wdsprep.info(out)["dropped"] == {"where": ROWS - len(expected)}


def test_a_bound_counts_as_the_value_that_bfloat16_makes_of_it(tmp_path, base):
    embed = {"new": evaluated("(number % 10 / 10).bfloat16()")}
    out = write_layer(base, tmp_path / "out", {"new": {"min": 0.7, "max": 0.8}}, embed=embed)
    assert {n % 10 for n in stored(out)} == {7, 8}


def test_a_shard_that_a_filter_empties_is_left_out(tmp_path, base):
    out = write_layer(base, tmp_path / "out", {"new": [1, 88]}, embed={"new": evaluated("number")})
    assert stored(out) == [1, 88]
    assert set(json.loads((out / "sizes.json").read_text())) == {tar.name for tar in out.glob("*.tar")}


@pytest.mark.parametrize("embed", [{}, {"new": evaluated("number % 2")}])
def test_a_limit_keeps_the_first_rows_that_pass(tmp_path, base, embed):
    where = {"animal": ["cat", "dog"]} | ({"new": 0} if embed else {})
    manifest = wdsprep.write({"base": base, "embed": embed, "filter": {"where": where}}, tmp_path, limit=17, workers=1)
    assert stored(tmp_path) == [n for n in range(ROWS) if n % 3 < 2 and not (embed and n % 2)][:17]
    assert sum(manifest.sources["base"].dropped.values()) == ROWS - 17
    assert manifest.sources["base"].dropped["limit"] > 0


def test_a_split_that_is_left_without_rows_stops_the_write(tmp_path):
    base = write_base(tmp_path, holdout=0.2)
    where = {"number": stored(base)[:3]}
    with pytest.raises(WdsprepError, match=r"no row of the split validation.*allow: \[empty_split\]"):
        write_layer(base, tmp_path / "out", where)
    above = write_layer(write_layer(base, tmp_path / "out", where, allow="empty_split"), tmp_path / "above")
    assert [split.samples for split in wdsprep.verify(above).splits.values()] == [3, 0]


@pytest.mark.parametrize("mode", ["pad", "ragged", "fit", "pack"])
def test_a_subset_counts_its_own_tokens_and_documents(tmp_path, mode):
    recipe = recipe_for(tmp_path, sentences(40, longest=8), mode, 40)
    recipe["sources"] |= sources_of(tmp_path, b=(sentences(40, 1, longest=8), {}))
    wdsprep.write(recipe, base := tmp_path / "base", workers=1)

    def tokens(sample):
        return int(sample["attention_mask"].sum()) if "attention_mask" in sample else len(sample["input_ids"])

    kept = [sample for sample in samples_of(base) if sample["source"] == 1 and tokens(sample) >= 9]
    split = wdsprep.info(write_layer(base, tmp_path / "out", {"source": "b", "__tokens__": {"min": 9}}))["splits"][
        "train"
    ]
    assert (split["samples"], split["tokens"]) == (len(kept), sum(map(tokens, kept)))
    assert split["padding"] == (0 if mode == "ragged" else 40 * len(kept) - split["tokens"])
    ends = sum(np.count_nonzero(sample["input_ids"][: tokens(sample)] == 50256) for sample in kept)
    assert abs(split["documents"] - (ends if mode in ("fit", "pack") else len(kept))) <= (mode == "pack")


def test_a_subset_counts_its_own_classes_and_has_an_array_of_one_shape_as_a_tensor(tmp_path, with_columns):
    out = write_layer(with_columns, tmp_path / "out", {"animal": "owl", "number": {"max": 20}})
    loader = Loader(out, 7, shuffle=False)
    assert loader.manifest.summaries["animal"].classes == {"cat": 0, "dog": 0, "owl": 7}
    assert loader.manifest.summaries["new_twice"].values == dict.fromkeys(range(4, 41, 6), 1)
    assert next(iter(loader))["new_steps"][:, 0, 0].tolist() == [np.float16(n / 3) for n in range(2, 21, 3)]
    assert isinstance(next(iter(Loader([out, with_columns], 7)))["new_steps"], list)


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    folder, members = tmp_path_factory.mktemp("tars"), {}
    for n in range(40):
        facts = {"size": {"width": 100 + n}, "tags": ["a", f"t{n % 2}"], "day": f"2024-01-{n:02d}"} if n else {}
        members |= {f"{n}.json": json.dumps(facts).encode(), f"{n}.cls": b"%d\n" % n}
        members |= {f"{n}.a.npy": npy(np.array([1.0, 0])), f"{n}.b.npy": npy(np.array([[n, 20]], np.float16))}
        members |= {f"{n}.score.npy": npy(np.float32(n / 100))} if n else {}
    wdsprep.index(save_members(folder / "0.tar", members), folder)
    return folder


@pytest.mark.parametrize(
    ("setting", "expected", "blank"),
    [
        ("filter.where.json.size.width.min=130", range(30, 40), 1),
        ("filter.where.json.size.width=[101, 102]", [1, 2], 1),
        ("filter.where.json.tags.1=t1", range(1, 40, 2), 1),
        ("filter.where.json.day.max=2024-01-03", [1, 2, 3], 1),
        ("filter.where.score.max=0.3", range(1, 31), 1),
        ("filter.where.score=0.3", [30], 1),
        ("filter.where.cls.max=10", range(11), 0),
        ("filter.where.cls=[7]", [7], 0),
        ("filter.similarity={of: [a, b], min: 0.6}", range(15, 40), 0),
    ],
)
def test_another_tools_members_and_their_json_choose_rows(tmp_path, tars, setting, expected, blank):
    manifest = wdsprep.write({"base": tars}, tmp_path, overrides=dict([parse_setting(setting)]), workers=1)
    assert stored(tmp_path, "__key__") == list(map(str, expected))
    assert manifest.sources["base"].dropped.get("blank", 0) == blank


@pytest.mark.parametrize("name", ["json.size.width", "cls"])
def test_a_mistyped_bound_never_compares_numbers_as_texts(tmp_path, tars, name):
    with pytest.raises(RecipeError, match=f"has '1k', but {name} holds numbers"):
        write_layer(tars, tmp_path, {name: {"min": "1k"}})


def test_similarity_needs_two_vectors_of_one_width(tmp_path, tars):
    for other, message in (("cls", "not a vector"), ("wide", "their vectors have 2 and 3 values")):
        embed, similarity = {"wide": evaluated("torch.ones(len(a), 3)", "a")}, {"of": ["a", other], "min": 0}
        with pytest.raises(RecipeError, match=message):
            write_layer(tars, tmp_path / "out", embed=embed, filter={"similarity": similarity})


@pytest.mark.slow
def test_our_models_embed_another_tools_tars_and_a_threshold_chooses_among_them(tmp_path):
    clip = with_image_processor(save_clip(tmp_path / "clip"))
    images, captions = [photo(n) for n in range(30)], [f"photo {n} " * (1 + 50 * (n == 3)) for n in range(30)]
    wdsprep.index(
        save_tar(tmp_path / "0.tar", [*images, b"", images[0]], [*captions, "broken", " "]), tmp_path / "tars"
    )
    embed = {"text": {"model": clip, "text": "{json.number}: {txt}"}, "image": {"model": clip, "image": "{jpg}"}}
    skipping = {"url": tmp_path / "tars", "on_error": "skip"}
    vectors = write_layer(skipping, tmp_path / "vectors", embed=embed)
    texts = [f"{n}: {caption.strip()}" for n, caption in enumerate(captions)]
    expected = reference_vectors(clip, texts), reference_image_vectors(clip, images)
    np.testing.assert_allclose([stored(vectors, "text"), stored(vectors, "image")], expected, atol=1e-4)
    facts = wdsprep.info(vectors)
    assert (facts["dropped"], facts["models"]["text"]["truncated_texts"]) == ({"bad_row": 1, "blank": 1}, 1)

    scores = cosines(*expected)
    least = float(np.sort(scores)[9:11].mean())
    similar = {"similarity": {"of": ["text", "image"], "min": least}}
    chosen = write_layer(vectors, tmp_path / "chosen", filter=similar)
    at_once = write_layer(skipping, tmp_path / "at_once", embed=embed, filter=similar)
    assert (
        stored(chosen, "__key__") == stored(at_once, "__key__") == [f"{n:09d}" for n in np.flatnonzero(scores > least)]
    )
    assert sum(wdsprep.info(chosen)["summaries"]["filter.similarity"]["histogram"]["counts"]) == 30
    assert "Just below the median" in str(wdsprep.preview({"base": vectors}))

    other = {"other": {"model": save_clip(tmp_path / "other", seed=1), "text": "{txt}"}}
    with pytest.raises(WdsprepError, match=r"allow: \[two_models\]"):
        write_layer(vectors, tmp_path / "x", embed=other, filter={"similarity": {"of": ["other", "image"], "min": 0}})
    with pytest.raises(RecipeError, match="needs a text or an image that names a field"):
        write_layer(vectors, tmp_path / "x", embed={"other": clip})


def test_a_choice_gives_back_any_of_its_rows():
    rng = random.Random(0)
    for _ in range(300):
        kept = np.array(sorted(rng.sample(range(5, 90), rng.randint(1, 85))))
        wanted = np.array(sorted(rng.choices(range(len(kept)), k=rng.randint(1, 9))))
        assert decode_choice(*encode_choice(kept), wanted).tolist() == kept[wanted].tolist()
