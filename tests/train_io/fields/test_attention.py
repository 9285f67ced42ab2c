"""`model(**batch)` attends to a token's own context alone, or the loader refuses the fields."""

import numpy as np
import pytest
import torch

from tests.support.shards import write_counting, write_dataset
from tests.train_io.chats import CHAT_TOKENS, ids_of_chats, sensitive_model, write_chats
from train_io import Loader, Mix
from train_io.dataset import Dataset
from train_io.format.manifest import Sequence


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Two rows of three chats."""
    return write_chats(tmp_path_factory.mktemp("chats"), 6)


def logits_of_chats(batch):
    """Each chat's logits in the batch, and alone."""
    model, width = sensitive_model(), batch["input_ids"].shape[1] // CHAT_TOKENS * CHAT_TOKENS
    ids = batch["input_ids"][:, :width].reshape(-1, CHAT_TOKENS)
    return model(**batch).logits[:, :width].reshape(len(ids), CHAT_TOKENS, -1), model(ids).logits


@pytest.mark.parametrize(
    "settings",
    [{}, {"fields": ["input_ids", "labels", "position_ids"]}, {"flatten": True}, {"sample_transform": dict}],
    ids=str,
)
def test_packed_chats_do_not_see_each_other(chats, settings):
    [batch] = Loader(chats, 2, **settings)
    ids = batch["input_ids"][batch["input_ids"] > 0].reshape(6, -1)
    assert sorted(ids.tolist()) == sorted(ids_of_chats(chats.parent, 6))
    torch.testing.assert_close(*logits_of_chats(batch), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (["input_ids", "labels"], "Leave fields out; or name position_ids, and no attention_mask"),
        (["input_ids", "attention_mask", "labels"], "Leave fields out"),
        (["input_ids", "targets"], "Leave fields out"),
        (["input_ids", "attention_mask", "loss_mask"], "Leave fields out"),
        (["input_ids", "attention_mask", "labels", "position_ids"], "Remove attention_mask from fields"),
    ],
)
def test_fields_with_which_they_would_are_refused_unless_that_is_meant(chats, fields, message):
    for read in (lambda **settings: Loader(chats, 2, **settings), lambda **settings: Dataset(chats, **settings)):
        with pytest.raises(ValueError, match=f"would attend to each other.* {message}.* attend_across to True"):
            read(fields=fields)
    [batch] = Loader(chats, 2, fields=fields, attend_across=True)
    assert not torch.allclose(*logits_of_chats(batch), atol=1e-3)


def test_one_dataset_of_chats_in_a_mix_is_enough(tmp_path):
    ids, sequence = np.ones((2, 4), np.uint16), Sequence("pack", 4)
    answers = write_dataset(tmp_path / "a", {"input_ids": ids, "loss_mask": ids.astype(np.uint8)}, sequence=sequence)
    mix = Mix({answers: 1, write_counting(tmp_path / "b", [2]): 1}, 4)
    assert {"position_ids", "use_cache"} <= next(iter(Loader(mix, 2))).keys()
    with pytest.raises(ValueError, match="would attend to each other"):
        Loader(mix, 2, fields=["input_ids", "labels"])


def test_attending_across_by_default_gives_a_mask_and_no_positions(chats):
    [batch] = Loader(chats, 2, attend_across=True)
    assert set(batch) == {"input_ids", "attention_mask", "loss_mask", "labels", "valid"}


def test_plain_packed_text_is_one_stream_until_positions_are_named(uneven):
    assert list(next(iter(Loader(uneven, 2)))) == ["input_ids", "labels", "valid"]
    assert next(iter(Loader(uneven, 2, fields=["input_ids", "position_ids"])))["use_cache"] is False


@pytest.mark.parametrize(
    ("sequence", "where"),
    [
        (Sequence("pad", 4, pad_id=0, padding_side="left"), "on the left"),
        (Sequence("ragged", 4, pad_id=0, padding_side="left"), "on the left"),
        (Sequence("pad", 4, pad_id=0, prompt_length=2), "after the prompt"),
    ],
)
def test_padding_before_a_token_needs_its_mask(tmp_path, sequence, where):
    ids = np.ones((2, 4), np.uint16)
    is_ragged = sequence.mode == "ragged"
    columns = {"input_ids": list(ids)} if is_ragged else {"input_ids": ids, "attention_mask": ids.astype(np.uint8)}
    url, fields = write_dataset(tmp_path, columns, sequence=sequence), ["input_ids", "labels"]
    with pytest.raises(ValueError, match=f"input_ids of .* is padded {where}.* Add attention_mask to fields"):
        Loader(url, 2, fields=fields)
    assert "attention_mask" in next(iter(Loader(url, 2)))
    for settings in ({"flatten": True}, {"attend_across": True}):
        assert len(list(Loader(url, 2, fields=fields, **settings))) == 1
