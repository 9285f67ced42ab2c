import encodings
import hashlib
import random
from pathlib import Path

import numpy as np
import pytest

import wdsprep
from tests.wdsprep.support import (
    EOS,
    SMOL,
    column,
    documents_in,
    files_of,
    flat,
    ids_of,
    pages,
    recipe_for,
    sources_of,
    vocabulary_words,
    write,
)  # fmt: skip
from train_io.ragged import Ragged
from wdsprep.matching.minhash import halved, signature_of_stream, signatures_of, similarities
from wdsprep.stages.compare import near

NEAR = {"near": 0.8}
TRUNCATE = {"overflow": "truncate"}
FOOTER = " Share this page."


def nearest_earlier(texts):
    """For each text, its highest Jaccard similarity with one before it, over runs of seven ids."""
    shingles = [set(zip(*(ids[at:] for at in range(7)), strict=False)) for ids in ids_of(texts)]
    highest, holders = [], {}
    for number, own in enumerate(shingles):
        shared = np.bincount([other for shingle in own for other in holders.get(shingle, [])] or [0], minlength=1)
        others = [other for other in np.flatnonzero(shared) if other != number and own & shingles[other]]
        highest.append(max((shared[n] / (len(own) + len(shingles[n]) - shared[n]) for n in others), default=0))
        for shingle in own:
            holders.setdefault(shingle, []).append(number)
    return np.array(highest)


def dropped_of(folder, texts, threshold=0.8):
    rows = [{"text": text, "number": number} for number, text in enumerate(texts)]
    write(
        folder, rows, length=8, sequence=TRUNCATE, dedup={"near": threshold}, keep={"number": "{number}"}, shuffle=True
    )
    return ~np.isin(np.arange(len(texts)), list(map(int, column(folder / "out", "number"))))


def edited(text, share, rng):
    return " ".join(rng.choice(vocabulary_words()) if rng.random() < share else word for word in text.split(" "))


@pytest.mark.parametrize(
    ("threshold", "words"), [(0.8, 30), pytest.param(0.8, 400, marks=pytest.mark.slow), (0.6, 100)]
)
def test_planted_copies_go_and_texts_that_are_less_alike_stay(tmp_path, threshold, words):
    rng, originals = random.Random(0), pages(400, words=words)
    ends = [" ".join(text.split(" ")[: round(words * rng.uniform(0.3, 0.98))]) for text in originals[:200]]
    texts = originals + ends + [edited(text, rng.uniform(0, 0.12), rng) for text in originals[200:]]
    similarity, dropped = nearest_earlier(texts), dropped_of(tmp_path, texts, threshold)
    high, low = similarity >= threshold + 0.1, (similarity > 0.2) & (similarity < threshold - 0.2)
    assert min(high.sum(), low.sum()) > 30
    assert dropped[high].mean() >= 0.95
    assert dropped[low].mean() <= 0.01
    assert not dropped[: len(originals)].any()


@pytest.mark.slow
def test_natural_copies_go_and_texts_that_are_less_alike_stay(tmp_path):
    """Python's tables of encodings differ from each other by every amount."""
    files = [path.read_text("utf-8") for path in sorted(Path(encodings.__file__).parent.glob("*.py"))]
    texts = list(dict.fromkeys(text[start : start + 2500] for text in files for start in (0, 2500, 7500)))
    texts = [text for text in texts if len(text) > 200]
    similarity, dropped = nearest_earlier(texts), dropped_of(tmp_path, texts)
    assert min((similarity >= 0.9).sum(), (similarity < 0.6).sum()) > 25
    assert dropped[similarity >= 0.9].mean() >= 0.95
    assert dropped[similarity < 0.6].mean() <= 0.01


@pytest.mark.parametrize("length", [12, 60, 2000])
def test_signatures_estimate_the_similarity_as_well_as_128_separate_hashes(length):
    ids = np.random.default_rng(0).integers(50_000, size=(1000, length + 6 + length // 4)).astype(np.uint32)
    first, second = (signatures_of(Ragged.from_matrix(each.copy())) for each in (ids[:, : length + 6], ids))
    estimates = similarities(halved(first), halved(second))
    assert estimates.mean() == pytest.approx(0.8, abs=0.005)
    assert estimates.std() < 1.1 * (0.8 * 0.2 / 128) ** 0.5


def test_a_signature_is_the_same_alone_among_others_in_pieces_and_in_every_release():
    rows = [(np.arange(length) ** 2 % 50_021).astype(np.uint32) for length in (0, 3, 7, 40, 200_000, 1, 900)]
    together = signatures_of(Ragged.concat(list(map(Ragged.single, rows))))
    for row, signature in zip(rows, together, strict=True):
        assert signature.tolist() == signature_of_stream(np.array_split(row, 7)).tolist()
    assert hashlib.sha256(together.tobytes()).hexdigest()[:16] == "431116100c9c8402"


@pytest.mark.parametrize("mode", ["ragged", "pad", "fit"])
def test_a_held_out_copy_wins_and_then_the_earliest_with_any_workers(tmp_path, small_units, mode):
    texts = pages(40)
    first, second = texts[:30], [text + FOOTER for text in texts[20:]] + texts[:3]
    held_out = ["Today: " + text for text in texts[:5]]
    sources = sources_of(tmp_path, a=(first, {}), b=(second, {}), held=(held_out, {"into": "test"}))
    recipe = recipe_for(tmp_path, first, mode, 130, sources=sources, dedup=NEAR, shuffle=True, sequence={"eos": True})
    manifest = wdsprep.write(recipe, tmp_path / "out", workers=1)
    kept = documents_in(tmp_path / "out") if mode == "fit" else column(tmp_path / "out")
    expected = ids_of(texts[5:30] + [text + FOOTER for text in texts[30:]])
    assert sorted(list(ids[: ids.index(EOS)]) for ids in kept) == sorted(expected)
    drops = {name: counts.dropped for name, counts in manifest.sources.items()}
    assert drops == {"a": {"near_duplicate": 5}, "b": {"duplicate": 3, "near_duplicate": 10}, "held": {}}
    wdsprep.write(recipe, tmp_path / "again", workers=3)
    assert files_of(tmp_path / "out") == files_of(tmp_path / "again")


def test_no_near_copy_of_a_holdout_document_stays_in_training(tmp_path):
    texts = pages(60)
    write(tmp_path, texts + [text + FOOTER for text in texts], length=20, sequence=TRUNCATE, dedup=NEAR, holdout=0.3)
    train, validation = (column(tmp_path / "out", split=split) for split in ("train", "validation"))
    assert sorted(train + validation) == sorted(ids[:20] for ids in ids_of(texts))
    assert len(validation) > 22  # Either copy takes its page there.


def test_a_limit_counts_rows_after_near_copies(tmp_path, small_units):
    texts = pages(30)
    write(tmp_path, flat([text, text + FOOTER, text + "!"] for text in texts), dedup=NEAR, limit={"train": 20})
    assert column(tmp_path / "out") == ids_of(texts[:20])


def test_what_truncation_cuts_off_still_counts(tmp_path):
    (start,), ends = pages(1, words=20), pages(5, 1)
    manifest = write(tmp_path, [f"{start} {end}" for end in ends], "pad", 16, sequence=TRUNCATE, dedup=NEAR)
    assert manifest.splits["train"].samples == 5


def test_very_many_copies_of_one_page_do_not_swell_a_bucket(tmp_path, monkeypatch):
    bucket_bytes, exchange = [], near.exchange.exchange

    def watched(*arguments):
        buckets = exchange(*arguments)
        bucket_bytes.extend(sum(each.end - each.start for each in bucket.ranges) for bucket in buckets)
        return buckets

    monkeypatch.setattr(near.exchange, "exchange", watched)
    (page,) = pages(1, words=60)
    manifest = write(tmp_path, [f"{page} {number}" for number in range(20_000)], dedup=NEAR)
    assert manifest.splits["train"].samples == 1
    assert sum(bucket_bytes) < 20_000 * 16 * 82 / 4  # Only the bands that a copy's own number changed.


@pytest.mark.parametrize(
    "keys",
    [
        {"source": {"text": "{first}", "pair": "{second}"}},
        {"source": {"prompt": "{first}", "target": " {second}"}},
        {"source": {"prompt": "{first}", "target": " {second}"}, "mode": "pad", "sequence": {"prompt_length": 8}},
        {"source": {"text": "{first}"}, "keep": {"other": {"tokens": "{second}"}}},
        {"source": {"messages": "chat"}, "tokenizer": SMOL, "length": 400},
    ],
)
def test_every_sequence_of_a_row_counts(tmp_path, keys):
    a, b, c, d = pages(4)
    rows = [
        {"first": first, "second": second}
        | {"chat": [{"role": "user", "content": first}, {"role": "assistant", "content": second}]}
        for first, second in [(a, b), (a, c), (d, b), (a, b + FOOTER)]
    ]
    manifest = write(tmp_path, rows, **{"length": 300} | keys, dedup=NEAR)
    assert (manifest.splits["train"].samples, manifest.sources["a"].dropped) == (3, {"near_duplicate": 1})


@pytest.mark.parametrize("mode", ["pack", "pad"])
def test_long_documents_and_short_ones_are_compared_alike(tmp_path, small_units, mode):
    book, other = pages(2, words=2500)
    for name, text in {"1": book, "2": other, "3": "Preface. " + other}.items():
        (tmp_path / f"{name}.txt").write_text(text)
    sources = sources_of(tmp_path, a=([book + FOOTER], {}))
    sources["books"] = {"files": str(tmp_path / "*.txt"), "document": "file"}
    sequence = TRUNCATE if mode == "pad" else {}
    manifest = write(tmp_path, [book + FOOTER], mode, 100, sequence=sequence, sources=sources, dedup=NEAR)
    assert (manifest.sources["books"].documents, manifest.sources["books"].dropped) == (1, {"near_duplicate": 2})


def test_token_files_are_compared_without_a_tokenizer(tmp_path, small_units):
    for name, ids in {"1": range(5000), "2": range(40, 5000), "3": range(3000, 8000)}.items():
        np.save(tmp_path / f"{name}.npy", np.array(ids, np.uint16))
    sources = {"a": {"tokens": str(tmp_path / "*.npy")}}
    write(tmp_path, [], "pack", 1000, sources=sources, tokenizer=None, dedup=NEAR)
    assert flat(column(tmp_path / "out")) == [*range(5000), *range(3000, 8000)]


def test_the_report_shows_a_copy_beside_its_original_where_they_differ(tmp_path, small_units):
    texts = pages(12)
    copies = [*texts[:6], texts[6] + " <b>Share</b> this"]
    manifest = write(
        tmp_path, texts, sources=sources_of(tmp_path, a=(texts, {}), b=(copies, {})), length=200, dedup=NEAR
    )
    (example,) = manifest.dropped_examples
    assert (example.reason, example.place, example.matched_place) == ("near_duplicate", "b, in train", "a, in train")
    assert example.text.endswith(texts[6][-80:] + " <b>Share</b> this")
    assert example.matched_text.endswith(texts[6][-80:])
    assert 0.85 < example.score <= 1
    page = wdsprep.report(tmp_path / "out", tmp_path / "report.html").read_text()
    assert "&lt;b&gt;Share&lt;/b&gt; this" in page
    assert f"<header>matched a, in train</header>\n<pre>{example.matched_text}</pre>" in page


@pytest.mark.parametrize(
    ("dedup", "message"),
    [
        ({"near": 80}, r"dedup\.near is 80, but it should be less than or equal to 1\. Write it as in near: 0\.8"),
        ({"near": True}, r"dedup\.near is True, but it must be a number"),
        ({"naer": 0.8}, r"dedup\.naer is not a key\. Did you mean near\?"),
        ("near", r"dedup is 'near', .* Write it as in dedup: true, or dedup: \{near: 0\.8"),
    ],
)
def test_wrong_keys_of_dedup_are_explained(tmp_path, dedup, message):
    with pytest.raises(wdsprep.RecipeError, match=message):
        write(tmp_path, ["text"], dedup=dedup)


def test_near_can_be_set_on_a_recipe_with_plain_dedup_and_removed_from_one_without(tmp_path):
    (text,) = pages(1)
    recipe = recipe_for(tmp_path, [text, text, text + FOOTER])
    on = wdsprep.write(recipe | {"dedup": True}, tmp_path / "on", overrides={"dedup.near": 0.8})
    off = wdsprep.write(recipe, tmp_path / "off", overrides={"dedup.near": None})
    assert (on.splits["train"].samples, off.splits["train"].samples) == (1, 3)
