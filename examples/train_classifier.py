"""Fine-tune a classifier with Trainer, on the shards of configs/sentence_pairs.yaml. It runs under torchrun too.

python examples/train_classifier.py out/sentence_pairs out/bert

It prints the validation accuracy after each epoch, and saves a model that has the classes' names.
"""

import argparse
import os

import torch
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    EvalPrediction,
    Trainer,
    TrainingArguments,
    set_seed,
)

from train_io import Loader
from train_io.trainers import LoaderMixin

USES_GPUS = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Each process needs its own.


class LoaderTrainer(LoaderMixin, Trainer): ...


def accuracy(prediction: EvalPrediction) -> dict[str, float]:
    """The mixin gives each row once, and no filler."""
    return {"accuracy": float((prediction.predictions.argmax(1) == prediction.label_ids).mean())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("output", help="a folder for checkpoints and the model")
    parser.add_argument("--model", default="google-bert/bert-base-uncased", help="one with the recipe's tokenizer")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32, help="of each rank")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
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
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    fields = [*tokenizer.model_input_names, "labels"]  # BERT takes token_type_ids, and RoBERTa does not.
    train = Loader(options.url, options.batch_size, fields=fields)
    classes = dict(enumerate(train.manifest.summaries["labels"].classes))
    set_seed(arguments.seed)  # For the new head.
    trainer = LoaderTrainer(
        model=AutoModelForSequenceClassification.from_pretrained(options.model, id2label=classes),
        args=arguments,
        train_dataset=train,
        eval_dataset=Loader(options.url, options.batch_size, split="validation", fields=fields),
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )
    trainer.train(resume_from_checkpoint=options.resume)
    trainer.save_model()


if __name__ == "__main__":
    main()
