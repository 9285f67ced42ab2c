import numpy as np
import pytest
from transformers import GemmaTokenizer

from tests.support.encoders import edit_json, reference_vectors, save_siglip, sentence_vectors
from tests.wdsprep.embedding.conftest import MINILM, TEXTS, recipe
from tests.workflows.support import Written, gpt2, padded

pytestmark = pytest.mark.usefixtures("devices_in_threads")


def test_several_embeddings_stay_with_their_rows_among_blank_overlong_and_filtered_ones(tmp_path, clip, siglip):
    good = [{"text": f"document {number}: {text}", "title": text[:60]} for number, text in enumerate(TEXTS)]
    bad = [
        {"text": " ", "title": "no text"},
        {"text": "a title over the limit", "title": "word " * 76},
        {"text": "tiny", "title": "filtered"},
        {"text": "no title at all", "title": None},
        good[0] | {"title": "a copy"},
    ]
    rows = [row for pair in zip(good, bad, strict=False) for row in pair] + good[len(bad) :]
    embed = {"clip": {"model": clip, "text": "{title}", "overflow": "drop"}, "siglip": siglip, "minilm": MINILM}
    keys = {"embed": embed, "keep": {"text": "{text}", "title": "{title}"}, "filter": {"min_chars": 5}, "dedup": True}
    changes = {"output.shard_size": "30KB", "allow": ["blank"]}
    written = Written(recipe(tmp_path, rows, **keys), tmp_path / "out", changes, workers=2)

    stored = written.rows()
    texts, titles = [row["text"] for row in stored], [row["title"] for row in stored]
    assert sorted(zip(texts, titles, strict=True)) == sorted((row["text"], row["title"]) for row in good)
    assert written.dropped == {"blank": 2, "embed_overflow": 1, "min_chars": 1, "duplicate": 1}
    assert len(written.manifest.shardlist) > 1
    assert written.tokens() == [padded(gpt2(), text, 16, split_special_tokens=True) for text in texts]
    expected = {
        "clip": reference_vectors(clip, titles),
        "siglip": reference_vectors(siglip, texts),
        "minilm": sentence_vectors(MINILM, texts),
    }
    for name, vectors in expected.items():
        np.testing.assert_allclose([row[name] for row in stored], vectors, atol=2e-5, err_msg=name)
    recorded = {name: (model["pooling"], model["normalize"]) for name, model in written.manifest.models.items()}
    assert recorded == {"clip": ("eos", False), "siglip": ("last_position", False), "minilm": ("mean", True)}
    assert len(written.manifest.models["minilm"]["revision"]) == 40


@pytest.mark.parametrize("layout", [{"output.group": 3}, {"sequence.mode": "ragged"}])
def test_the_loader_gives_truncated_normalised_half_precision_vectors_as_floats(tmp_path, clip, layout):
    from train_io import Loader

    embed = {"vector": {"model": clip, "normalize": True, "dtype": "float16"}}
    Written(recipe(tmp_path, [{"text": text} for text in TEXTS], embed=embed, shuffle=False), tmp_path / "out", layout)
    (batch,) = Loader(str(tmp_path / "out"), batch_size=len(TEXTS), shuffle=False)
    expected = reference_vectors(clip, TEXTS)
    assert batch["vector"].is_floating_point()
    np.testing.assert_allclose(batch["vector"], expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-3)


def test_siglip_2_gets_lower_case_although_its_tokenizer_ignores_that_setting(tmp_path):
    model = save_siglip(tmp_path / "model")
    for file in ("spiece.model", "tokenizer_config.json"):
        (tmp_path / "model" / file).unlink()
    letters = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *"abcdefghijklmnopqrstuvwxyzACT"]
    vocab = {letter: number for number, letter in enumerate(letters)}
    GemmaTokenizer(vocab=vocab, merges=[], model_input_names=["input_ids"]).save_pretrained(model)
    texts, fingerprints = ["A CAT", "a cat", "Two Cats"], []
    for lowers in (False, True):
        edit_json(tmp_path / "model/tokenizer_config.json", do_lower_case=lowers)
        written = Written(
            recipe(tmp_path, [{"text": text} for text in texts], embed={"v": model}, shuffle=False),
            tmp_path / str(lowers),
            {},
        )
        expected = reference_vectors(model, [text.lower() for text in texts] if lowers else texts)
        np.testing.assert_allclose([row["v"] for row in written.rows()], expected, atol=2e-5)
        assert np.allclose(expected[0], expected[1]) == lowers
        fingerprints.append(written.manifest.models["v"]["fingerprint"])
    assert [fingerprint.endswith("-lower-case") for fingerprint in fingerprints] == [False, True]
