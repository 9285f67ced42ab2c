"""What the loader makes of the kept kinds, against transformers' own tokenizers and collators."""

import pytest
import torch

import wdsprep
from tests.support.images import image_recipe, photo, save_tar
from tests.wdsprep.fields.test_sequences import FIRSTS, ROWS, SECONDS, T5
from tests.wdsprep.support import BERT, GPT2, auto, ids_of, recipe_for, samples_of, write
from train_io import DatasetError, Loader, Mix, pipeline
from train_io.dataset import Dataset


def first_batch(url, size=8, **options):
    return next(iter(Loader(url, size, shuffle=False, **options)))


@pytest.mark.parametrize("mode", ["pad", "ragged"])
def test_t5_has_the_loss_that_its_own_collator_gives(tmp_path, mode):
    from transformers import AutoModelForSeq2SeqLM, DataCollatorForSeq2Seq

    write(tmp_path, ROWS, mode, 20, tokenizer=T5, keep={"labels": {"tokens": "{other}", "length": 14}})
    tokenizer, model = auto(T5), AutoModelForSeq2SeqLM.from_pretrained(T5).eval()
    rows = [tokenizer(text, truncation=True, max_length=20) for text in FIRSTS[:8]]
    for row, text in zip(rows, SECONDS, strict=False):
        row["labels"] = tokenizer(text_target=text, truncation=True, max_length=14)["input_ids"]
    batch = first_batch(tmp_path / "out")
    assert batch.keys() == {"input_ids", "attention_mask", "labels", "valid"}
    with torch.no_grad():
        expected = model(**DataCollatorForSeq2Seq(tokenizer, model)(rows)).loss
        assert model(**batch).loss.item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("mode", ["pad", "ragged"])
def test_bert_has_the_loss_that_its_own_collator_gives(tmp_path, mode):
    from transformers import AutoModelForSequenceClassification, DataCollatorWithPadding

    classes = ["entails", "neutral", "contradicts"]
    labelled = [row | {"label": classes[number % 3]} for number, row in enumerate(ROWS)]
    keep = {"labels": {"number": "{label}", "classes": classes}}
    write(tmp_path, labelled, mode, 24, source={"pair": "{other}"}, tokenizer=BERT, keep=keep)
    torch.manual_seed(0)
    tokenizer, model = auto(BERT), AutoModelForSequenceClassification.from_pretrained(BERT, num_labels=3).eval()
    rows = [tokenizer(FIRSTS[n], SECONDS[n], truncation=True, max_length=24) | {"label": n % 3} for n in range(8)]
    with torch.no_grad():
        expected = model(**DataCollatorWithPadding(tokenizer)(rows)).loss
        assert model(**first_batch(tmp_path / "out")).loss.item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("mode", ["pad", "ragged"])
@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"sample_transform": dict}, {"num_workers": 2}], ids=str)
def test_a_kept_sequence_has_its_own_mask_and_labels(tmp_path, mode, options):
    keep = {"rejected": {"tokens": {"prompt": "{text}", "target": " {other}"}, "length": 60}}
    write(tmp_path, ROWS, mode, 8, keep=keep)
    batch = first_batch(tmp_path / "out", **options)
    assert [name for name in batch if "rejected" in name] == ["rejected", "rejected_attention_mask", "rejected_labels"]
    width = batch["rejected"].shape[1]
    for row, (prompt, target) in enumerate(zip(ids_of(FIRSTS[:8]), SECONDS, strict=False)):
        ids = [*ids_of(f"{FIRSTS[row]} {target}"), auto(GPT2).eos_token_id]
        padding = width - len(ids)
        assert batch["rejected"][row].tolist() == ids + [auto(GPT2).eos_token_id] * padding
        assert batch["rejected_attention_mask"][row].tolist() == [1] * len(ids) + [0] * padding
        assert batch["rejected_labels"][row].tolist() == [-100] * len(prompt) + ids[len(prompt) :] + [-100] * padding


@pytest.mark.parametrize(
    ("entry", "filler"),
    [({"number": "{n}"}, -100), ({"tokens": "{n}"}, [-100]), ({"number": "{n}", "dtype": "float32"}, 7)],
)
def test_kept_labels_are_ignored_on_filler_unless_they_are_fractions(tmp_path, entry, filler):
    write(tmp_path, [{"text": "a", "n": 7}] * 3, keep={"labels": entry})
    batches = [batch for rank in range(2) for batch in Loader(tmp_path / "out", 1, rank=rank, world_size=2)]
    assert [batch["labels"][0].tolist() for batch in batches if not batch["valid"]] == [filler]
    assert sum(bool((batch["labels"] >= 0).all()) for batch in batches if batch["valid"]) == 3


def test_flatten_joins_the_token_types_too(tmp_path):
    write(tmp_path, ROWS, "pad", 64, source={"pair": "{other}"}, tokenizer=BERT)
    batch = first_batch(tmp_path / "out", 2, flatten=True, fields=["input_ids", "token_type_ids"])
    first, second = auto(BERT)(FIRSTS[:2], SECONDS[:2])["token_type_ids"]
    assert batch["token_type_ids"].tolist() == [first + second]


def test_every_reader_gives_the_bytes_of_the_images(tmp_path):
    images, out = [photo(number) for number in range(9)], tmp_path / "out"
    wdsprep.write(image_recipe({"shards": save_tar(tmp_path / "a.tar", images, list("abcdefghi"))}), out)
    assert [image for batch in Loader(out, 4, shuffle=False, num_workers=2) for image in batch["photo"]] == images
    assert [sample["photo.jpg"] for sample in pipeline(out, shuffle=False)] == images
    assert [Dataset(out)[8]["photo"], Dataset(out).row(3)["photo"]] == [images[8], images[3]]


def labelled_as(folder, entry, **source):
    folder.mkdir()
    keep = {"labels": entry} if entry else {}
    recipe = recipe_for(folder, [{"text": folder.name, "n": 1}], source=source, keep=keep)
    wdsprep.write(recipe | {"allow": ["minus_one"]}, folder / "out")
    return str(folder / "out")


@pytest.mark.parametrize(
    ("first", "second", "source", "message"),
    [
        ({"number": "{n}", "classes": [0, 1]}, {"number": "{n}", "classes": [1, 0]}, {}, "the classes (0, 1|1, 0) in"),
        ({"number": "{n}"}, {"number": "{n}", "dtype": "float32"}, {}, "fractions"),
        ({"number": "{n}"}, None, {}, "labels is (kept|derived) in one"),
        ({"tokens": "{n}"}, {"tokens": {"prompt": "a", "target": "{n}"}}, {}, "without a loss mask"),
        (None, None, {"pair": "{n}"}, "pair is (un)?used in one"),
    ],
)
def test_a_mix_refuses_fields_that_mean_different_things(tmp_path, first, second, source, message):
    urls = labelled_as(tmp_path / "a", first), labelled_as(tmp_path / "b", second, **source)
    with pytest.raises(DatasetError, match=message):
        Loader(Mix(dict.fromkeys(urls, 1), 4), 2)


def test_a_mix_widens_numbers_of_different_types(tmp_path):
    entries = {"a": {"number": "20{n}", "dtype": "uint8"}, "b": {"number": "-{n}", "dtype": "int8"}}
    urls = [labelled_as(tmp_path / name, entry) for name, entry in entries.items()]
    [batch] = Loader(Mix(dict.fromkeys(urls, 1), 2), 2)
    assert sorted(batch["labels"].tolist()) == sorted(int(samples_of(url)[0]["labels"]) for url in urls) == [-1, 201]
