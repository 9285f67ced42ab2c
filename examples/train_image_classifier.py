"""Fine-tune an image classifier with Trainer, on the shards of configs/class_folders.yaml. It runs under torchrun too.

python examples/train_image_classifier.py out/class_folders out/vit

It prints the validation accuracy after each epoch, and saves a model that has the classes' names.
"""

import argparse
import functools
import io
import os
import random
from typing import Any

import torch
from PIL import Image, ImageOps
from transformers import (
    AutoImageProcessor,
    AutoModelForImageClassification,
    EvalPrediction,
    Trainer,
    TrainingArguments,
    set_seed,
)

from train_io import Loader
from train_io.trainers import LoaderMixin

USES_GPUS = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Each process needs its own.


class LoaderTrainer(LoaderMixin, Trainer): ...


def cropped_and_flipped(image: Image.Image) -> Image.Image:
    """The loader seeds `random` for each row."""
    width, height = (round(size * random.uniform(0.7, 1)) for size in image.size)
    left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
    image = image.crop((left, top, left + width, top + height))
    return ImageOps.mirror(image) if random.random() < 0.5 else image


def prepare_row(row: dict[str, Any], processor: Any, augment: bool) -> dict[str, Any]:
    """Runs in the workers. By `valid`, the mixin leaves filler out of the loss."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(row["jpg"]))).convert("RGB")
    pixels = processor(cropped_and_flipped(image) if augment else image, return_tensors="pt").pixel_values[0]
    return {"pixel_values": pixels, "labels": row["cls"], "valid": row["valid"]}


def make_loader(url: str, split: str, processor: Any, batch_size: int, workers: int) -> Loader:
    prepare = functools.partial(prepare_row, processor=processor, augment=split == "train")
    return Loader(url, batch_size, split=split, shuffle=split == "train", sample_transform=prepare, num_workers=workers)


def accuracy(prediction: EvalPrediction) -> dict[str, float]:
    """The mixin gives each row once, and no filler."""
    return {"accuracy": float((prediction.predictions.argmax(1) == prediction.label_ids).mean())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("output", help="a folder for checkpoints and the model")
    parser.add_argument("--model", default="google/vit-base-patch16-224")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32, help="of each rank")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--workers", type=int, default=4, help="processes that decode, for each rank")
    parser.add_argument("--resume", metavar="CHECKPOINT")
    options = parser.parse_args()

    arguments = TrainingArguments(
        options.output,
        num_train_epochs=options.epochs,
        learning_rate=options.learning_rate,
        eval_strategy="epoch",
        save_total_limit=2,
        use_cpu=not USES_GPUS,
        report_to="none",
    )
    processor = AutoImageProcessor.from_pretrained(options.model)
    train, validation = (
        make_loader(options.url, split, processor, options.batch_size, options.workers)
        for split in ("train", "validation")
    )
    classes = dict(enumerate(train.manifest.summaries["cls"].classes))
    set_seed(arguments.seed)  # For the new head.
    trainer = LoaderTrainer(
        model=AutoModelForImageClassification.from_pretrained(
            options.model, id2label=classes, ignore_mismatched_sizes=True
        ),
        args=arguments,
        train_dataset=train,
        eval_dataset=validation,
        processing_class=processor,
        compute_metrics=accuracy,
    )
    trainer.train(resume_from_checkpoint=options.resume)
    trainer.save_model()


if __name__ == "__main__":
    main()
