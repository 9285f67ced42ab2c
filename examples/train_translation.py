"""Fine-tune T5 with Seq2SeqTrainer, on the shards of configs/translation.yaml. It runs under torchrun too.

python examples/train_translation.py out/translation out/t5

It prints the validation loss after each epoch, and three translations at the end.
"""

import argparse
import os

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, Seq2SeqTrainer, Seq2SeqTrainingArguments

from train_io import Loader
from train_io.trainers import LoaderMixin

USES_GPUS = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Each process needs its own.
FIELDS = ["input_ids", "attention_mask", "labels"]


class LoaderTrainer(LoaderMixin, Seq2SeqTrainer): ...


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("output", help="a folder for checkpoints and the model")
    parser.add_argument("--model", default="google-t5/t5-small", help="one with the recipe's tokenizer")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=32, help="of each rank")
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    parser.add_argument("--resume", metavar="CHECKPOINT")
    options = parser.parse_args()

    arguments = Seq2SeqTrainingArguments(
        options.output,
        num_train_epochs=options.epochs,
        learning_rate=options.learning_rate,
        eval_strategy="epoch",
        save_total_limit=2,
        use_cpu=not USES_GPUS,
        report_to="none",
    )
    model, tokenizer = (
        AutoModelForSeq2SeqLM.from_pretrained(options.model),
        AutoTokenizer.from_pretrained(options.model),
    )
    validation = Loader(options.url, options.batch_size, split="validation", shuffle=False, fields=FIELDS)
    trainer = LoaderTrainer(
        model=model,
        args=arguments,
        train_dataset=Loader(options.url, options.batch_size, fields=FIELDS),
        eval_dataset=validation,
        processing_class=tokenizer,
    )
    trainer.train(resume_from_checkpoint=options.resume)
    trainer.save_model()

    if trainer.is_world_process_zero():
        batch = next(iter(validation))
        sources, mask = (batch[name][:3].to(model.device) for name in ("input_ids", "attention_mask"))
        translations = model.eval().generate(input_ids=sources, attention_mask=mask, max_new_tokens=128)
        for pair in zip(sources, translations, strict=True):
            print(" -> ".join(tokenizer.decode(ids, skip_special_tokens=True) for ids in pair))


if __name__ == "__main__":
    main()
