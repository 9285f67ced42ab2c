import copy

import pytest

from tests.support.images import COLOURS, drawn, encoded, photo
from tests.support.real_models import SMOLVLM, folder_or_skip
from tests.workflows.support import Written, save_rows
from tests.workflows.training import import_example, logged, run_example
from train_io import Loader

pytestmark = pytest.mark.slow


def turn(role, text, images=0):
    return {"role": role, "content": [*({"type": "image"} for _ in range(images)), {"type": "text", "text": text}]}


def write_chats(folder, chats, changes):
    """`chats` are pairs of messages and their images."""
    rows = []
    for number, (messages, images) in enumerate(chats):
        rows.append({"messages": messages, "images": [f"{number}-{place}.jpg" for place in range(len(images))]})
        for name, image in zip(rows[-1]["images"], images, strict=True):
            (folder / name).write_bytes(image)
    changes = changes | {"sources.chats.files": save_rows(folder / "chats.jsonl", rows)}
    return Written("image_chats.yaml", folder / "out", changes).folder, rows


def small_processor(**settings):
    """An image's tile has 64 pixels a side in place of 512, and so one token in place of 64."""
    from transformers import AutoProcessor

    folder = folder_or_skip(SMOLVLM, with_weights=False)
    sizes = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}, "image_seq_len": 1}
    return AutoProcessor.from_pretrained(folder, **sizes | settings)


def processors_own_batch(processor, rows, folder):
    """The labels are what follows each generation prompt, up to the line break that ends the turn."""
    import torch

    def inputs(chats, **options):
        return processor.apply_chat_template(chats, tokenize=True, return_dict=True, return_tensors="pt", **options)

    chats = [copy.deepcopy(row["messages"]) for row in rows]
    for chat, row in zip(chats, rows, strict=True):
        parts = [part for message in chat for part in message["content"] if part["type"] == "image"]
        for part, name in zip(parts, row["images"], strict=True):
            part["path"] = str(folder / name)
    batch = dict(inputs(chats, processor_kwargs={"padding": True}))
    batch["labels"] = torch.full_like(batch["input_ids"], -100)
    for number, chat in enumerate(chats):
        for answer in range(1, len(chat), 2):
            start = inputs(chat[:answer], add_generation_prompt=True)["input_ids"].shape[1]
            end = inputs(chat[: answer + 1])["input_ids"].shape[1] - 1
            batch["labels"][number, start:end] = batch["input_ids"][number, start:end]
    return batch


@pytest.mark.parametrize("splits_images", [False, True])
def test_smolvlms_loss_on_our_batches_is_that_on_its_own_processors(tmp_path, splits_images):
    import torch
    from transformers import AutoModelForImageTextToText

    question, answer = "What is this?", turn("assistant", "Fog.")
    chats = [
        # No image in the batch.
        ([turn("user", "Hello"), answer], []),
        ([turn("user", "And to drink?"), turn("assistant", "Café au lait.")], []),
        # In only one row.
        ([turn("user", question), answer], []),
        ([turn("user", question, 3), answer], [photo(0), photo(1), photo(2)]),
        # Unequal numbers.
        ([turn("user", question, 1), answer, turn("user", "And?", 1), turn("assistant", "Ice.")], [photo(3), photo(4)]),
        ([turn("user", question, 1), answer], [photo(5)]),
        # Rows of one shape, which the loader stacks.
        ([turn("user", question, 1), answer], [encoded(drawn("red", "circle"))]),
        ([turn("user", question, 1), answer], [encoded(drawn("blue", "square"))]),
    ]
    url, rows = write_chats(tmp_path, chats, {"sources.chats.into": "validation", "holdout": None, "shuffle": False})
    processor = small_processor(do_image_splitting=splits_images)
    model = AutoModelForImageTextToText.from_pretrained(folder_or_skip(SMOLVLM), dtype=torch.float32)

    loader = import_example("train_image_chats").make_loader(url, "validation", processor, batch_size=2, workers=2)
    for first, ours in zip(range(0, len(rows), 2), loader, strict=True):
        del ours["valid"]
        theirs = processors_own_batch(processor, rows[first : first + 2], tmp_path)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        with torch.no_grad():
            our_loss, their_loss = (model(**batch).loss.item() for batch in (ours, theirs))
        assert our_loss == pytest.approx(their_loss, rel=1e-6)


def test_the_recipe_holds_out_all_chats_about_an_image_and_a_share_of_those_without(tmp_path):
    chats = [
        ([turn("user", f"Question {number}?", len(images)), turn("assistant", "Yes.")], images)
        for number in range(60)
        for images in ([], [photo(number // 3)])
    ]
    url, _ = write_chats(tmp_path, chats, {"holdout": 0.5})
    train, validation = (next(iter(Loader(url, 120, split=split)))["images"] for split in ("train", "validation"))
    assert len(train) + len(validation) == 120
    assert set(map(tuple, train)) & set(map(tuple, validation)) == {()}


def test_the_example_learns_to_name_colours_on_two_ranks(tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(folder_or_skip(SMOLVLM, with_weights=False))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config.text_config.update(sizes | {"num_key_value_heads": 2, "head_dim": 16})
    config.vision_config.update(sizes | {"image_size": 64})
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "model")
    small_processor(do_image_splitting=False).save_pretrained(tmp_path / "model")

    chats = []
    for number in range(64):
        count, colour = number % 4, COLOURS[number // 4 % 2]
        images = [encoded(drawn(colour, "square", 30 + number))] * count
        question = "Which?" if count else f"Which? {number}"
        chats.append(([turn("user", question, count), turn("assistant", colour if count else "none")], images))
    # In steps of 2, the last has one row and one filler.
    url, _ = write_chats(tmp_path, chats, {"holdout": 0.2, "limit.train": 41})
    options = ["--epochs", 5, "--batch-size", 1, "--learning-rate", 0.01, "--workers", 1]
    run_example("train_image_chats", url, tmp_path / "run", "--model", tmp_path / "model", *options, ranks=2)
    losses = logged(tmp_path / "run", "eval_loss")
    assert losses[-1] < min(losses[0] / 2, 0.15)  # A blind model guesses one token of two in most rows: about 0.26.
