import re
import runpy
import threading

import numpy as np
import pytest

from tests.support.encoders import clip_tokenizer, reference_vectors, save_clip
from tests.support.processes import wait_until
from tests.workflows.support import GPT2, ROOT, Written, padded, parquet, save_repository, stand_in, tokenizer_of
from wdsprep import WdsprepError

pytestmark = pytest.mark.usefixtures("devices_in_threads")

LAST_INSIDE, FIRST_OUTSIDE = "<last>", "<outside>"
# Each pair as the source has it, and then cleaned, or the reason to drop it.
PAIRS = [
    (("Hello , world .", "Xin chào , thế giới ."), ("Hello, world.", "Xin chào, thế giới.")),
    (("", "Trống"), "blank"),
    (("It &apos;s 5 &lt; 6 &amp; &#91;so&#93;", "Ghi chú : caf&eacute;"), ("It's 5 < 6 & [so]", "Ghi chú: café")),
    (("cat " * 76, "Quá dài"), "embed_overflow"),
    (("cat " * 74 + "dog", "Vừa đủ"), ("cat " * 74 + "dog", "Vừa đủ")),
    (("No translation", " "), "blank"),
    (("He said &quot; go &quot; twice", "Anh nói &quot; đi &quot; ."), ('He said "go" twice', 'Anh nói "đi".')),
    (("One too high", f"a{FIRST_OUTSIDE}"), "vocab_size"),
    (("The highest id", f"a{LAST_INSIDE}"), ("The highest id", f"a{LAST_INSIDE}")),
    (("Cut off in time", "dài " * 200 + FIRST_OUTSIDE), ("Cut off in time", "dài " * 200 + FIRST_OUTSIDE)),
]
KEPT = [cleaned for _, cleaned in PAIRS if not isinstance(cleaned, str)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A CLIP, and a tokenizer that has <pad>, and tokens with the ids 50,255 and 50,256."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = ["<s>", "<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"unused{number}" for number in range(len(tokens), 50255)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_tokens([LAST_INSIDE, FIRST_OUTSIDE])
    assert backend.token_to_id(FIRST_OUTSIDE) == 50256
    folder = tmp_path_factory.mktemp("tokenizer")
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<s>").save_pretrained(folder)
    clip = save_clip(tmp_path_factory.mktemp("clip"), eos_token_id=2)  # As in OpenAI's checkpoints.
    return {"tokenizer.name": str(folder), "embed.clip_embedding.model": clip}


def source(folder, pairs):
    rows = [{"translation": {"en": english, "vi": vietnamese}} for english, vietnamese in pairs]
    return stand_in(
        "pairs", save_repository(folder, train=rows, test=[{"translation": {"en": "Unused", "vi": "Không"}}])
    )


@pytest.fixture(scope="module")
def written(tmp_path_factory, models):
    pairs = source(tmp_path_factory.mktemp("pairs"), [raw for raw, _ in PAIRS])
    exact = {"embed.clip_embedding.precision": "float32"}
    lossy = {"sequence.overflow": "truncate", "allow": ["blank"]}
    return Written("clip_translation.yaml", tmp_path_factory.mktemp("out"), models | pairs | exact | lossy)


def test_each_row_keeps_its_cleaned_text_with_every_entity_undone_and_opening_quotes_apart(written):
    assert sorted((row["en"], row["vi"]) for row in written.rows()) == sorted(KEPT)


def test_tokens_and_embedding_belong_to_the_same_pair_without_a_gpu(written, models):
    rows, tokenizer = written.rows(), tokenizer_of(models["tokenizer.name"], pad_token="<pad>")
    assert written.tokens() == [padded(tokenizer, row["vi"], 128) for row in rows]
    expected = reference_vectors(models["embed.clip_embedding.model"], [row["en"] for row in rows])
    np.testing.assert_allclose([row["clip_embedding"] for row in rows], expected, atol=2e-5)


def test_the_limits_of_77_tokens_and_50256_ids_are_exact(written):
    assert max(len(clip_tokenizer()(row["en"])["input_ids"]) for row in written.rows()) == 77
    assert max(row["input_ids"].max() for row in written.rows()) == 50255


def test_each_reason_to_drop_has_its_own_count(written):
    assert written.dropped == {"blank": 2, "embed_overflow": 1, "vocab_size": 1}


def test_the_recipes_own_source_is_the_train_split_of_the_hubs_converted_copy(tmp_path, models, hub):
    hub.publish("IWSLT/mt_eng_vietnamese", {"mt_eng_vietnamese.py": "A script."})
    folders = ["iwslt2015-en-vi/train", "iwslt2015-en-vi/test", "iwslt2015-vi-en/train"]
    files = {f"{name}/0000.parquet": parquet([{"translation": {"en": name, "vi": "Một"}}]) for name in folders}
    commit = hub.publish("IWSLT/mt_eng_vietnamese", files, "refs/convert/parquet")
    written = Written("clip_translation.yaml", tmp_path / "out", models)
    assert [row["en"] for row in written.rows()] == folders[:1]
    assert written.manifest.inputs["pairs"]["revision"] == commit


def test_a_tokenizer_without_the_pad_token_is_refused(tmp_path, models):
    changes = models | source(tmp_path / "pairs", KEPT) | {"tokenizer.name": GPT2}
    with pytest.raises(WdsprepError, match="<pad>"):
        Written("clip_translation.yaml", tmp_path / "out", changes)


def test_embeddings_are_saved_as_they_are_made_so_a_crash_loses_only_the_latest(tmp_path, models, monkeypatch):
    from wdsprep.embedding.embedders import Embedder

    calls, embed = [], Embedder.embed

    def failing_after_the_first_segment(self, ids, *options):
        if options:  # Not the trial of the weights.
            if not (has_crashed or first.acquire(blocking=False)):
                wait_until(lambda: list((tmp_path / "out").rglob("embed-*.done")), "the first vectors")
                raise WdsprepError("the GPU is gone")
            calls.append(len(ids))
        return embed(self, ids, *options)

    first, has_crashed = threading.Lock(), False
    monkeypatch.setattr(Embedder, "embed", failing_after_the_first_segment)
    monkeypatch.setattr("wdsprep.stages.arrange.EMBEDDED_ROWS_A_SEGMENT", 16)
    changes = models | source(tmp_path / "pairs", [(str(number), "Số") for number in range(60)])
    with pytest.raises(WdsprepError, match="the GPU is gone"):
        Written("clip_translation.yaml", tmp_path / "out", changes)
    has_crashed = True
    assert Written("clip_translation.yaml", tmp_path / "out", changes).manifest.splits["train"].samples == 60
    assert sum(calls) == 60


@pytest.mark.slow
def test_the_example_learns_to_use_the_embedding(tmp_path, models, capsys):
    words = {"cat": "mèo", "dog": "chó", "fish": "cá", "bird": "chim", "tea": "trà", "rice": "gạo", "sun": "nắng"}
    Written("clip_translation.yaml", tmp_path / "out", models | source(tmp_path / "pairs", words.items()))
    main = runpy.run_path(ROOT / "examples/train_clip_conditioned.py")["main"]
    main([str(tmp_path / "out"), "--steps", "100", "--vocab-size", "300"])
    first, *_, own, other = map(float, re.findall(r"\d+\.\d+", capsys.readouterr().out))
    assert own < first / 20 and other > 3 * own
