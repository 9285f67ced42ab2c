"""Loaders as the datasets of Hugging Face's Trainer, Seq2SeqTrainer and TRL's SFTTrainer."""

from train_io.trainers.mixin import LoaderMixin

__all__ = ["LoaderMixin"]
