"""Fine-tune Whisper with Trainer, on the shards of configs/speech.yaml. It runs under torchrun too.

python examples/train_speech.py out/speech out/whisper

It prints the validation loss after each epoch. For sound that is not 16-bit WAV, put soundfile in `decode_wav`.
"""

import argparse
import functools
import io
import os
import wave
from typing import Any

import numpy as np
import torch
from scipy.signal import resample_poly
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor, Trainer, TrainingArguments

from train_io import Loader
from train_io.trainers import LoaderMixin

USES_GPUS = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Each process needs its own.


class LoaderTrainer(LoaderMixin, Trainer): ...


def decode_wav(wav: bytes, rate: int) -> np.ndarray:
    """One channel of `rate` samples a second, between -1 and 1."""
    with wave.open(io.BytesIO(wav)) as file:
        if file.getsampwidth() != 2:
            raise ValueError(f"a clip has {8 * file.getsampwidth()}-bit samples. Convert it to 16 bits.")
        frames = np.frombuffer(file.readframes(file.getnframes()), np.int16).reshape(-1, file.getnchannels())
        return resample_poly(frames.mean(axis=1) / 2**15, rate, file.getframerate())


def prepare_row(row: dict[str, Any], extractor: Any) -> dict[str, Any]:
    """Runs in the workers. The loader pads `labels` afterwards."""
    sound = decode_wav(row["wav"], extractor.sampling_rate)
    if len(sound) > extractor.n_samples:  # The extractor would cut it, and the model learn words that it did not hear.
        raise ValueError(f"a clip is over {extractor.chunk_length} s long. Split it, or leave it out.")
    features = extractor(sound, sampling_rate=extractor.sampling_rate).input_features[0]
    return {"input_features": features, "labels": row["labels"], "valid": row["valid"]}


def make_loader(url: str, split: str, processor: Any, batch_size: int, workers: int) -> Loader:
    prepare = functools.partial(prepare_row, extractor=processor.feature_extractor)
    return Loader(url, batch_size, split=split, shuffle=split == "train", sample_transform=prepare, num_workers=workers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("output", help="a folder for checkpoints and the model")
    parser.add_argument("--model", default="openai/whisper-tiny", help="one with the recipe's tokenizer")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=16, help="of each rank")
    parser.add_argument("--learning-rate", type=float, default=1e-5)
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
    processor = AutoProcessor.from_pretrained(options.model)
    train, validation = (
        make_loader(options.url, split, processor, options.batch_size, options.workers)
        for split in ("train", "validation")
    )
    trainer = LoaderTrainer(
        model=AutoModelForSpeechSeq2Seq.from_pretrained(options.model, dtype=torch.float32),
        args=arguments,
        train_dataset=train,
        eval_dataset=validation,
        processing_class=processor,
    )
    trainer.train(resume_from_checkpoint=options.resume)
    trainer.save_model()


if __name__ == "__main__":
    main()
