"""`holdout`, `dedup` and `decontaminate` go by what a row says, and not by what a recipe adds to all rows."""

import random
import time
import unicodedata

import pytest

import wdsprep
from tests.wdsprep.support import BERT, SMOL, pages, recipe_for, samples_of, sources_of, write
from tests.wdsprep.tokenizing.chats.support import assistant, user
from wdsprep import WdsprepError

RULES = " ".join(f"Rule {n}: obey section {n * 7}." for n in range(30))
LABELS = {"labels": {"number": "{y}", "classes": ["bad", "good"]}}


def kept(folder, split="train", field="id"):
    return [sample[field] for sample in samples_of(folder / "out", split)]


def test_all_answers_to_a_prompt_are_held_out_together_under_any_template_or_as_chats(tmp_path):
    rows = [{"id": f"Question {n}?", "a": f"answer {k}"} for n in range(60) for k in range(3)]
    system = {"role": "system", "content": "Be brief."}
    chats = [
        row | {"m": [system, user(row["id"]), assistant(row["a"]), user("And?"), assistant("No.")]} for row in rows
    ]
    sources = sources_of(
        tmp_path,
        bare=(rows, {"prompt": "{id}", "target": " {a}"}),
        worded=(rows, {"prompt": "Q: {id}\nA:", "target": " {a}"}),
        chats=(chats, {"messages": "m"}),
    )
    write(tmp_path, [], tokenizer=SMOL, sources=sources, holdout=0.2, keep={"id": "{id}"})
    held_out = kept(tmp_path, "validation")
    assert set(held_out).isdisjoint(kept(tmp_path))
    assert 5 <= len(set(held_out)) == len(held_out) / 9 <= 20


def test_rows_without_a_prompt_of_their_own_are_held_out_by_their_text(tmp_path):
    manifest = write(tmp_path, pages(100, words=5), source={"prompt": "Write:", "target": " {text}"}, holdout=0.2)
    assert 8 <= manifest.splits["validation"].samples <= 32


def test_the_day_changes_neither_a_chats_split_nor_its_copies(tmp_path, monkeypatch):
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    prompt = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    (tmp_path / "t.jinja").write_text("{{ strftime_now('%d %b') }}\n" + turns + prompt)
    rows = [{"id": str(n), "m": [user(f"q{n}"), assistant("a")]} for n in range(51)]
    keys = {"source": {"messages": "m"}, "tokenizer": {"name": SMOL, "chat_template": str(tmp_path / "t.jinja")}}
    days = []
    with monkeypatch.context() as patch:
        for day, zone in (("monday", "AAA12"), ("tuesday", "AAA-12")):  # They are a day apart.
            patch.setenv("TZ", zone)
            time.tzset()
            wdsprep.write(
                recipe_for(tmp_path, rows[:50], holdout=0.2, dedup=True, keep={"id": "{id}"}, **keys), tmp_path / day
            )
            days.append(samples_of(tmp_path / day, "validation"))
        later = write(tmp_path, rows, dedup={"against": [tmp_path / "monday"]}, **keys)
    time.tzset()
    assert days[0][0]["input_ids"].tolist() != days[1][0]["input_ids"].tolist()
    assert [each["id"] for each in days[0]] == [each["id"] for each in days[1]]
    assert later.sources["a"].dropped == {"against": 50}


def surviving(folder, tests, texts, test_keys=None, **keys):
    """Those of the training texts that decontaminate keeps."""
    filler = {"text": "x " * 9, "q": "x " * 9, "a": "x"}
    sources = sources_of(
        folder, web=(["clean " * 5, *texts], {}), t=([*tests, filler], {"into": "test", **(test_keys or {})})
    )
    keys = {"keep": {"id": "{text?}"}} | keys
    write(folder, [], length=keys.pop("length", 999), sources=sources, decontaminate=["test"], **keys)
    return kept(folder)[1:]


FRENCH = "Le médecin a déclaré que le résumé présenté à l'été dernier était très différent de la réalité observée"
SHORT = "who wrote the novel the master and margarita"
THAI = "ประเทศไทยมีประชากรประมาณหกสิบหกล้านคนและมีกรุงเทพมหานครเป็นเมืองหลวงซึ่งตั้งอยู่ริมแม่น้ำเจ้าพระยา"


@pytest.mark.parametrize(
    ("test", "copies", "others"),
    [
        (FRENCH, [unicodedata.normalize("NFD", FRENCH).upper(), FRENCH.replace("ré", "ré\u00ad")], [FRENCH[:50]]),
        (
            SHORT,
            [
                SHORT,
                f"Quiz: {SHORT.title()}? Bulgakov.",
                "".join(chr(ord(c) + 0xFEE0) if c != " " else c for c in SHORT),
            ],
            [SHORT[4:], SHORT[:-9] + "me"],
        ),
        ("Thank you!", ["thank you"], ["Thank you for the fish", "thank"]),
        (THAI, [f"บทนำ{THAI}จบ", THAI[20:]], [f"{THAI[:18]}น้อยกว่าประเทศจีนและอินเดียอย่างมากในปัจจุบันนี้"]),
    ],
    ids=["unicode forms", "short", "too short to quote", "thai"],
)
def test_decontaminate_finds_a_test_in_any_form_and_nothing_else(tmp_path, test, copies, others):
    assert surviving(tmp_path, [test], copies + others) == others


def test_a_tests_question_is_found_without_its_answer_or_its_template(tmp_path):
    tests, quoted = [{"q": SHORT, "a": "Bulgakov"}], f"Ask {SHORT} again"
    assert surviving(tmp_path, tests, [quoted], {"prompt": "Question: {q}\nAnswer:", "target": " {a}"}) == []
    assert surviving(tmp_path, tests, [quoted], {"text": "Question: {q}"}) == []


@pytest.mark.parametrize(
    ("test", "keys", "reason"),
    [
        ("ab cd ef gh ij", {"filter": {"min_chars": 16}}, "min_chars"),
        (FRENCH * 2, {"length": 50, "sequence": {"overflow": "drop"}}, "overflow"),
    ],
)
def test_a_test_that_a_filter_drops_is_still_kept_out_of_train(tmp_path, test, keys, reason):
    assert surviving(tmp_path, [test], [f"See {test[: len(FRENCH)]} here"], **keys) == []
    assert wdsprep.info(tmp_path / "out")["dropped"] == {reason: 1, "contaminated": 1}


def test_a_short_question_is_found_as_a_prompt_and_a_test_without_its_answer_counts(tmp_path):
    tests = [{"q": "Who wrote Hamlet?", "a": "Shakespeare"}, {"q": FRENCH, "a": None}]
    rows = [{"q": question, "a": "Somebody did."} for question in ("Who wrote Hamlet?", FRENCH, "Who wrote Faust?")]
    prompts = {"prompt": "Q: {q}", "target": " {a}"}
    sources = sources_of(tmp_path, web=(rows, prompts), t=(tests, prompts | {"into": "test"}))
    write(tmp_path, [], sources=sources, decontaminate=["test"], keep={"id": "{q}"})
    assert kept(tmp_path) == ["Who wrote Faust?"]


def test_a_text_called_label_is_one(tmp_path):
    write(tmp_path, [{"text": "film", "y": y} for y in ("bad", "good", "bad")], dedup=True, keep={"label": "{y}"})
    assert kept(tmp_path, field="label") == ["bad", "good"]


def questions():
    """The last is a near copy of the first."""
    texts = pages(40, words=60)
    return [{"q": text, "a": "Yes."} for text in [*texts, f"{texts[0]} too"]]


@pytest.mark.parametrize("form", ["template", "system prompt", "system column"])
def test_fixed_text_makes_no_near_copies_and_hides_none(tmp_path, form):
    system = {"role": "system", "content": RULES * 9}
    rows = [row | {"m": [system, user(row["q"]), assistant(row["a"])]} for row in questions()]
    source = {"prompt": RULES * 9 + "{q}", "target": " {a}"} if form == "template" else {"messages": "m"}
    if form == "system column":
        rows, source = [row | {"system": RULES * 9} for row in rows], {"prompt": "{system}\n{q}", "target": " {a}"}
    write(tmp_path, rows, length=4096, source=source, tokenizer=SMOL, dedup={"near": 0.8}, keep={"id": "{q}"})
    assert kept(tmp_path) == [row["q"] for row in rows[:-1]]


@pytest.mark.parametrize("is_long", [False, True])
def test_texts_that_the_tokenizer_cannot_spell_are_compared_by_their_characters(tmp_path, small_units, is_long):
    rng = random.Random(0)
    texts = [
        " ".join("".join(chr(0x1200 + rng.randrange(64)) for _ in range(4)) for _ in range(600 if is_long else 80))
        for _ in range(5)
    ]
    (tmp_path / "pages").mkdir()
    for number, text in enumerate([*texts, f"{texts[0]} more"]):
        (tmp_path / f"pages/{number}.md").write_text(text)
    keys = {"tokenizer": BERT, "dedup": {"near": 0.8}, "allow": ["unknown_tokens"]}
    assert write(tmp_path, [], "pack", 8, {"files": str(tmp_path / "pages")}, **keys).sources["a"].dropped == {
        "near_duplicate": 1
    }


@pytest.mark.parametrize("dedup", [True, {"near": 0.8}])
def test_rows_with_different_labels_are_no_copies_and_other_numbers_play_no_part(tmp_path, dedup):
    rows = [{"text": "great film", "y": verdict, "at": at} for at, verdict in enumerate(["bad", "good", "good"])]
    write(tmp_path, rows, dedup=dedup, keep=LABELS | {"at": {"number": "{at}"}})
    assert [(row["labels"], row["at"]) for row in samples_of(tmp_path / "out")] == [(0, 0), (1, 1)]


@pytest.mark.parametrize(
    ("earlier_keep", "left"),
    [(LABELS, ["b", "c"]), ({"labels": {"number": "{y}", "classes": ["good", "bad"]}}, ["b", "c"]), ({}, ["c"])],
    ids=["the same labels", "in another order", "no labels"],
)
def test_against_compares_labels_by_name_where_both_datasets_have_them(tmp_path, earlier_keep, left):
    earlier = [{"text": text, "y": verdict} for text, verdict in [("a", "bad"), ("a", "good"), ("b", "bad")]]
    wdsprep.write(recipe_for(tmp_path, earlier, dedup=True, keep=earlier_keep), tmp_path / "old")
    rows = [{"text": text, "y": "good"} for text in "abc"]
    write(tmp_path, rows, dedup={"against": [tmp_path / "old"]}, keep=LABELS | {"id": "{text}"})
    assert kept(tmp_path) == left


@pytest.mark.parametrize(
    ("earlier", "later", "cause"),
    [
        ({}, {"keep": {"reply": {"tokens": "{y}"}}}, r"knows a row by \(a text\)"),
        ({}, {"source": {"text": "Review: {text}"}}, "has other templates"),
        ({"source": {"text": "Q: {text}"}}, {"source": {"text": "Q:\n{text}"}}, "has other templates"),
        ({}, {"near": 0.8}, "without dedup.near"),
        ({"near": 0.8}, {"near": 0.8, "tokenizer": BERT}, "with another tokenizer"),
        ({"near": 0.8}, {"near": 0.8, "keep": LABELS}, "with other labels"),
    ],
)
def test_against_stops_where_it_cannot_match(tmp_path, earlier, later, cause):
    def recipe(keys, against):
        others = {key: value for key, value in keys.items() if key != "near"}
        rows = [{"text": f"text {len(against)}", "y": "good"}]
        return recipe_for(tmp_path, rows, dedup={"near": keys.get("near"), "against": against}, **others)

    wdsprep.write(recipe(earlier, []), tmp_path / "old")
    with pytest.raises(WdsprepError, match=rf"{cause}.*\[against\]"):
        wdsprep.preview(recipe(later, [tmp_path / "old"]))
    assert (
        wdsprep.write(recipe(later, [tmp_path / "old"]) | {"allow": "against"}, tmp_path / "out")
        .splits["train"]
        .samples
    )
