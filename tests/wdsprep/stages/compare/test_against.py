import shutil

import pytest
import xxhash

import wdsprep
from tests.wdsprep.support import BERT, column, files_of, ids_of, pages, recipe_for, sentences, sources_of
from train_io import DatasetError, Loader
from wdsprep.stages import publish
from wdsprep.stages.compare import keep_hashes

FOOTER = " Share this page."


def written(folder, name, texts, out=None, overwrite=False, **keys):
    (folder / f"{name}-input").mkdir(exist_ok=True)
    recipe = recipe_for(folder / f"{name}-input", texts, **keys)
    return wdsprep.write(recipe, out or folder / name, workers=2, overwrite=overwrite)


def stored_digests(url):
    data = b"".join(content for name, content in files_of(url).items() if name.startswith(".wdsprep/hashes/"))
    return sorted(data[start : start + 16] for start in range(0, len(data), 16))


def digests_of(texts):
    return sorted(xxhash.xxh3_128_digest(text.encode()) for text in texts)


@pytest.mark.parametrize("store", ["disk", pytest.param("s3", marks=[pytest.mark.s3, pytest.mark.slow])])
def test_a_later_write_drops_what_earlier_datasets_hold(request, tmp_path, small_units, monkeypatch, store):
    monkeypatch.setattr(keep_hashes, "DOCUMENTS_A_FILE", 100)
    root, texts = tmp_path if store == "disk" else request.getfixturevalue("bucket"), sentences(700, longest=4)
    written(tmp_path, "october", texts[:300], f"{root}/october", dedup=True, holdout=0.1, mode="pack", length=8)
    written(tmp_path, "november", texts[200:400], f"{root}/november", dedup={"against": f"{root}/october"})
    assert stored_digests(f"{root}/november") == digests_of(texts[300:400])
    both = {"against": [f"{root}/october", f"{root}/november"]}
    manifest = written(tmp_path, "december", texts + texts[-50:], f"{root}/december", dedup=both)
    assert column(f"{root}/december") == ids_of(texts[400:])
    assert manifest.sources["a"].dropped == {"against": 400, "duplicate": 50}
    examples = [(each.reason, each.text, each.matched_place) for each in manifest.dropped_examples]
    assert examples == [("against", text, f"{root}/october") for text in texts[:4]]


@pytest.mark.parametrize(
    "keys",
    [
        {"limit": {"train": 40}},
        {"source": {"repeat": 0.5}},
        {"source": {"repeat": 2.5}},
        {"filter": {"min_chars": 40}},
        {"sequence": {"overflow": "drop"}, "length": 20},
    ],
)
def test_a_dataset_keeps_the_hashes_of_just_the_documents_that_it_holds(tmp_path, small_units, keys):
    texts = sentences(150, longest=12)
    written(tmp_path, "out", texts + texts[:30], dedup=True, shuffle=True, **keys)
    rows = column(tmp_path / "out")
    held = [text for text, ids in zip(texts, ids_of(texts), strict=True) if ids in rows]
    assert stored_digests(tmp_path / "out") == digests_of(held)


def test_near_copies_go_too_where_both_writes_have_near(tmp_path, small_units):
    texts = pages(30)
    written(tmp_path, "old", texts[:20], dedup={"near": 0.9}, mode="pad", length=16, sequence={"overflow": "truncate"})
    new = texts[:5] + [text + FOOTER for text in texts[10:]]
    sources = sources_of(tmp_path, a=(new, {}), held=([texts[7] + FOOTER, "Unseen."], {"into": "test"}))
    manifest = written(tmp_path, "new", new, sources=sources, dedup={"near": 0.7, "against": [str(tmp_path / "old")]})
    assert column(tmp_path / "new") == ids_of(new[-10:])
    assert manifest.sources["a"].dropped == {"against": 5, "near_duplicate": 10}
    assert manifest.sources["held"].dropped == {"near_duplicate": 1}
    assert {(each.reason, each.matched_place) for each in manifest.dropped_examples} == {
        (reason, str(tmp_path / "old")) for reason in ("against", "near_duplicate")
    }
    assert "keeps only hashes" in wdsprep.report(tmp_path / "new", tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"dedup": True}, "without dedup.near"), ({"dedup": {"near": 0.8}, "tokenizer": BERT}, "with another tokenizer")],
)
def test_signatures_that_cannot_be_compared_stop_a_write_and_if_allowed_exact_copies_still_go(tmp_path, keys, cause):
    first, second = pages(2)
    written(tmp_path, "old", [first, second], **keys)
    texts, dedup = [first, second + FOOTER], {"near": 0.8, "against": str(tmp_path / "old")}
    with pytest.raises(wdsprep.WdsprepError, match=rf"old was written {cause}, so only exact copies.*\[against\]"):
        written(tmp_path, "new", texts, dedup=dedup)
    written(tmp_path, "new", texts, dedup=dedup, allow=["against"])
    assert column(tmp_path / "new") == ids_of([second + FOOTER])


def test_kept_sequences_match_in_any_order_and_other_parts_stop_a_write(tmp_path):
    rows = [{"text": "Question", "good": f"Yes {number}", "bad": f"No {number}"} for number in range(5)]
    good, bad = {"good": {"tokens": "{good}"}}, {"bad": {"tokens": "{bad}"}}
    written(tmp_path, "old", rows[:3], dedup=True, keep=good | bad)
    dedup = {"against": str(tmp_path / "old")}
    assert written(tmp_path, "new", rows, dedup=dedup, keep=bad | good).sources["a"].dropped == {"against": 3}
    changes = {
        "(a text, one kept sequence)": {"keep": good},
        "(a text, the kept sequence good, the kept sequence worse)": {"keep": good | {"worse": bad["bad"]}},
        "(a text, a pair, the kept sequence bad, the kept sequence good)": {
            "keep": good | bad,
            "source": {"pair": "{text}"},
        },
    }
    for number, (parts, keys) in enumerate(changes.items()):
        with pytest.raises(wdsprep.WdsprepError, match=r"allow: \[against\]") as caught:
            written(tmp_path, f"other{number}", rows, dedup=dedup, **keys)
        assert f"(a text, the kept sequence bad, the kept sequence good), and this recipe by {parts}" in str(
            caught.value
        )
        allowed = written(tmp_path, f"other{number}", rows, dedup=dedup, allow=["against"], **keys)
        assert allowed.sources["a"].dropped == {}


def test_a_split_that_it_emptied_is_passed_over_in_a_list_and_refused_alone(tmp_path):
    urls = [tmp_path / "old", tmp_path / "new"]
    for url, dedup in zip(urls, [True, {"against": str(urls[0])}], strict=True):
        sources = sources_of(tmp_path, a=([f"Only in {url.name}."], {}), quiz=(["One?", "Two?"], {"into": "test"}))
        written(tmp_path, url.name, [], sources=sources, dedup=dedup, allow=["empty_split"])
    loader = Loader(urls, 2, split="test")
    assert len(wdsprep.show(urls, split="test", state=loader.state_dict())) == 2
    assert [sorted(batch["input_ids"].tolist()) for batch in loader] == [sorted(ids_of(["One?", "Two?"]))]
    with pytest.raises(DatasetError, match=r"the split 'test' of .*new has no rows"):
        Loader(urls[1:], 2, split="test")


def test_a_dataset_that_cannot_serve_is_refused_before_any_work(tmp_path):
    written(tmp_path, "plain", ["one"])
    for name, message in {
        "plain": "plain keeps no hashes.*again with dedup: true, either with --overwrite",
        "absent": "dedup.against: .*absent has no manifest.json",
        "new": "dedup.against names the output",
    }.items():
        with pytest.raises(wdsprep.WdsprepError, match=message):
            written(tmp_path, "new", ["two"], dedup={"against": str(tmp_path / name)}, overwrite=True)
        assert not (tmp_path / "new").exists()


def test_a_path_is_relative_to_the_recipe(tmp_path):
    written(tmp_path, "old", ["one"], dedup=True)
    (tmp_path / "new.txt").write_text("one\ntwo\n")
    keys = "sources: {a: {files: new.txt}}\nsequence: {mode: ragged, length: 8}\ndedup:\n  against: old\n"
    (tmp_path / "r.yaml").write_text(f"tokenizer: openai-community/gpt2\n{keys}")
    assert wdsprep.write(tmp_path / "r.yaml", tmp_path / "new").sources["a"].dropped == {"against": 1}


def test_the_other_dataset_counts_by_its_content_and_not_its_place(tmp_path, capsys):
    texts = sentences(30)
    written(tmp_path, "old", texts[:10], dedup=True)
    written(tmp_path, "new", texts, dedup={"against": str(tmp_path / "old")})
    shutil.move(tmp_path / "old", tmp_path / "moved")
    recipe = recipe_for(tmp_path, [], dedup={"against": str(tmp_path / "moved")})
    recipe["sources"]["a"]["files"] = str(tmp_path / "new-input/a.jsonl")
    wdsprep.write(recipe, tmp_path / "new")
    assert "Nothing to do" in capsys.readouterr().err
    written(tmp_path, "moved", texts[:20], dedup=True, overwrite=True)
    with pytest.raises(wdsprep.WdsprepError, match="another recipe, tokenizer or input"):
        wdsprep.write(recipe, tmp_path / "new")


def test_an_interrupted_write_starts_anew_if_the_other_dataset_has_changed(tmp_path, monkeypatch):
    texts = sentences(30)
    written(tmp_path, "old", texts[:10], dedup=True)
    recipe = recipe_for(tmp_path, texts, dedup={"against": str(tmp_path / "old")})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(publish.OutputFolder, "complete", lambda *_: 1 / 0)
        wdsprep.write(recipe, tmp_path / "new")
    written(tmp_path, "old", texts[20:], dedup=True, overwrite=True)
    wdsprep.write(recipe, tmp_path / "new")
    assert column(tmp_path / "new") == ids_of(texts[:20])
    assert stored_digests(tmp_path / "new") == digests_of(texts[:20])


def test_an_overwrite_leaves_only_the_new_datasets_hashes(tmp_path):
    written(tmp_path, "out", ["one", "two"], dedup={"near": 0.8})
    written(tmp_path, "out", ["three"], dedup=True, overwrite=True)
    assert stored_digests(tmp_path / "out") == digests_of(["three"])
    written(tmp_path, "out", ["three"], overwrite=True)
    assert not (tmp_path / "out/.wdsprep/hashes").exists()


@pytest.mark.parametrize("damage", ["flipped", "missing"])
def test_damaged_hashes_fail_verify_and_a_later_write(tmp_path, damage):
    written(tmp_path, "old", ["one", "two"], dedup=True)
    (file,) = (tmp_path / "old/.wdsprep/hashes").iterdir()
    if damage == "missing":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(wdsprep.WdsprepError, match=rf"{file.name}.*only dedup.against needs"):
        wdsprep.verify(tmp_path / "old")
    with pytest.raises(wdsprep.WdsprepError, match=file.name):
        written(tmp_path, "new", ["one", "three"], dedup={"against": str(tmp_path / "old")})
    assert not (tmp_path / "new/manifest.json").exists()
