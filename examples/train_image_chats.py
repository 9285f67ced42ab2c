"""Fine-tune SmolVLM with Trainer, on the shards of configs/image_chats.yaml. It runs under torchrun too.

python examples/train_image_chats.py out/image_chats out/smolvlm

It learns the assistant's answers, and prints the validation loss after each epoch. Another family of models needs its
own `ANSWER_START`, `TURN_END` and padding of images.
"""

import argparse
import functools
import io
import json
import os
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer, TrainingArguments

from train_io import Loader
from train_io.trainers import LoaderMixin

IGNORED = -100
ANSWER_START, TURN_END = "\nAssistant:", "<end_of_utterance>"
USES_GPUS = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Each process needs its own.


class LoaderTrainer(LoaderMixin, Trainer): ...


def labels_of_answers(input_ids: Tensor, messages: list[dict[str, Any]], tokenizer: Any) -> Tensor:
    """SmolVLM's template does not mark the answers, so they are found by the token that ends each turn."""
    labels, start = torch.full_like(input_ids, IGNORED), 0
    ends = torch.where(input_ids == tokenizer.convert_tokens_to_ids(TURN_END))[0] + 1
    for message, end in zip(messages, ends.tolist(), strict=True):
        if message["role"] == "assistant":
            answer = slice(start + len(tokenizer.tokenize(ANSWER_START)), end)
            labels[answer] = input_ids[answer]
        start = end
    return labels


def prepare_row(row: dict[str, Any], processor: Any) -> dict[str, Any]:
    """Runs in the workers. The processor cuts each image into tiles, and puts their tokens into the text."""
    messages = json.loads(row["messages"])
    images = [ImageOps.exif_transpose(Image.open(io.BytesIO(image))) for image in row["images"]]
    text = processor.apply_chat_template(messages)
    inputs = processor(text=text, images=images or None, return_tensors="pt")
    prepared = {name: values[0] for name, values in inputs.items()}
    prepared["labels"] = labels_of_answers(prepared["input_ids"], messages, processor.tokenizer)
    return {"pixel_values": None, "pixel_attention_mask": None, "valid": row["valid"]} | prepared


def pad_batch(batch: dict[str, Any], pad_id: int) -> dict[str, Any]:
    """A field comes as a tensor if its rows have one shape, and otherwise as a list. The model skips tiles of zeros."""
    padded = {"valid": batch.pop("valid")}
    for name, rows in batch.items():
        present = [row for row in rows if row is not None]
        if present:  # Or no row has an image.
            rows = [present[0][:0] if row is None else row for row in rows]
            padding = {"input_ids": pad_id, "labels": IGNORED}.get(name, 0)
            padded[name] = pad_sequence(rows, batch_first=True, padding_value=padding)
    return padded


def make_loader(url: str, split: str, processor: Any, batch_size: int, workers: int) -> Loader:
    return Loader(
        url,
        batch_size,
        split=split,
        shuffle=split == "train",
        sample_transform=functools.partial(prepare_row, processor=processor),
        transform=functools.partial(pad_batch, pad_id=processor.tokenizer.pad_token_id),
        num_workers=workers,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("output", help="a folder for checkpoints and the model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=4, help="of each rank")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--workers", type=int, default=4, help="processes that run the processor, for each rank")
    parser.add_argument("--resume", metavar="CHECKPOINT")
    options = parser.parse_args()

    arguments = TrainingArguments(
        options.output,
        num_train_epochs=options.epochs,
        learning_rate=options.learning_rate,
        eval_strategy="epoch",
        save_total_limit=2,
        ddp_find_unused_parameters=True,  # A batch without images does not reach the vision tower.
        use_cpu=not USES_GPUS,
        report_to="none",
    )
    processor = AutoProcessor.from_pretrained(options.model)
    train, validation = (
        make_loader(options.url, split, processor, options.batch_size, options.workers)
        for split in ("train", "validation")
    )
    trainer = LoaderTrainer(
        model=AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32),
        args=arguments,
        train_dataset=train,
        eval_dataset=validation,
        processing_class=processor,
    )
    trainer.train(resume_from_checkpoint=options.resume)
    trainer.save_model()


if __name__ == "__main__":
    main()
