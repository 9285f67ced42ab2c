"""Compare the guarded fast path with AutoTokenizer on a large text: python -m tests.compare_tokenizers FILE.jsonl...

Run it before adding a pipeline shape to the allow-list, and for a new release of gigatoken. Beside the given texts it
tries every Unicode character in several settings, and seeded random strings of awkward pieces.
"""

import json
import random
import sys
import tempfile
import unicodedata
from pathlib import Path

from tests.writer.support import GPT2, PYTHIA, SMOL, ids_of
from train_io.ragged import Ragged
from wdsprep.tokenizing.allow_list import SPLIT_PATTERNS
from wdsprep.tokenizing.guard import GuardedGigatoken
from wdsprep.tokenizing.resolve import resolve_tokenizer

PIECES = [
    *" \t\n\r\x0b\x85\u00a0\u2028\u3000'’.,!aAzſKé1٣²東ー🙂\u0301\u0323\x04",
    "  ",
    "'s",
    "'LL",
    "'ſ",
    "123",
    "<think>",
    "<|x|>",
]


def split_pattern_tokenizers(folder, texts, vocab_size):
    """Tokenizers of the shapes that cannot be downloaded freely, with vocabularies trained here."""
    from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    for name, pattern in SPLIT_PATTERNS.items():
        tokenizer = Tokenizer(models.BPE(ignore_merges="Llama" in name))
        if "Qwen" in name:
            tokenizer.normalizer = normalizers.NFC()
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=vocab_size, initial_alphabet=alphabet, show_progress=False)
        tokenizer.train_from_iterator(texts, trainer)
        tokenizer.add_special_tokens(["<|x|>"])
        tokenizer.add_tokens(["<think>"])
        if "Llama" in name:  # Like the real one, it has whole words that no merge reaches.
            content = json.loads(tokenizer.to_str())
            del content["model"]["merges"][-vocab_size // 10 :]
            tokenizer = Tokenizer.from_str(json.dumps(content))
        PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder / name)
        yield str(folder / name)


def differences(name, texts):
    pipeline = resolve_tokenizer(name)
    assert pipeline.slow_because is None
    backend, found = GuardedGigatoken(pipeline, False), []
    for start in range(0, len(texts), 5000):
        batch = texts[start : start + 5000]
        ids, expected = backend.encode(Ragged.from_texts(batch)), ids_of(batch, name, add_special_tokens=False)
        found += [text for row, text in enumerate(batch) if ids.row(row).tolist() != expected[row]]
    return found


def made_up_texts():
    points = [
        c for c in range(0x110000) if not 0xD800 <= c < 0xE000 and (c < 0x34000 or c >> 12 == 0xE0 or c % 97 == 0)
    ]
    setting = "a{0}'s 1{0}'t !{0}'d {0} \n{0}\u0323 e\u0301{0} {1}"
    rng = random.Random(0)
    awkward = ["".join(rng.choices(PIECES, k=rng.randint(1, 20))) for _ in range(100_000)]
    return [setting.format(chr(c), unicodedata.normalize("NFD", chr(c))) for c in points] + awkward


if __name__ == "__main__":
    real = [json.loads(line)["text"] for path in sys.argv[1:] for line in Path(path).read_bytes().splitlines()]
    texts, failed = real + made_up_texts(), False
    with tempfile.TemporaryDirectory() as scratch:
        trained = list(split_pattern_tokenizers(Path(scratch), real[::8] + texts[-20_000:], 30_000))
        for name in [*trained, GPT2, PYTHIA, SMOL, "FacebookAI/roberta-base"]:
            wrong = differences(name, texts)
            size = sum(len(text.encode()) for text in texts) / 1e6
            print(f"{name}: {len(wrong)} of {len(texts):,} texts ({size:.0f} MB) differ {wrong[:3]!a:.400}", flush=True)
            failed |= bool(wrong)
    sys.exit(failed)
