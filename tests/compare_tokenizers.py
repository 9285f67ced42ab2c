"""Compare the fast back ends with AutoTokenizer on a large text: python -m tests.compare_tokenizers [NAME]...

Run it before adding a pipeline to allow_list.py or independent_words.py, and for a new release of gigatoken. Beside
real text in many languages, it tries every Unicode character in several settings, and random strings of awkward pieces.

It has found no difference in 330,000 texts or more for each of the released tokenizers below, for CLIP's, and for
vocabularies that were trained with the other families' steps (tests/support/families.py).
"""

import json
import random
import tempfile
import unicodedata
from pathlib import Path

import click

from tests.support.encoders import ALL_MERGES, clip_tokenizer
from tests.support.families import FAMILIES, installed_texts, save_trained
from tests.support.real_models import ALBERT
from tests.wdsprep.support import BERT, GEMMA, GPT2, PYTHIA, SMOL, T5, XLMR, auto
from train_io.ragged import Ragged
from wdsprep.cli import tune_process
from wdsprep.tokenizing.backend import BackendError
from wdsprep.tokenizing.choice import FAST_BACKENDS
from wdsprep.tokenizing.resolve import resolve_tokenizer

DOWNLOADED = [GPT2, PYTHIA, SMOL, "FacebookAI/roberta-base", GEMMA, BERT, T5, XLMR, ALBERT]
DOWNLOADED += ["google-bert/bert-base-multilingual-cased", "sentence-transformers/all-mpnet-base-v2"]
PIECES = [
    *" \t\n\r\x0b\x1c\x85\u00a0\u2028\u3000'’.,!/$>▁aAzſKǅʰé1٣²東ーか🙂\u0301\u0323\x04",
    *("  ", "'s", "'LL", "'ſ", "123", "</", "<0x41>", "<think>", "<|x|>", "<s>", "<bos>", "<mask>"),
    # These may join or part words: controls that normalizers delete, and what forms a grapheme with a space.
    *"\x00\x0c\u200b\u200d\ufeff\u0600\u0341\u0e33\uff9e´Σ",
    *("\r\n", "``", "</s>", "[MASK]", "<|endoftext|>"),
]


def differences(name, texts, parse_specials=False):
    """The texts whose ids are not AutoTokenizer's. One at which the guard gives up counts too."""
    tokenizer, found = resolve_tokenizer(name), []
    (fast,) = (each for each in FAST_BACKENDS if each.objection(tokenizer) is None)
    backend = fast(tokenizer, parse_specials)
    # AutoTokenizer's own Rust object, set up by a call. Going through its Python would take twice as long.
    auto(name)("", split_special_tokens=not parse_specials)
    encode = auto(name).backend_tokenizer.encode_batch_fast
    for start in range(0, len(texts), 5000):
        batch = texts[start : start + 5000]
        expected = encode(batch, add_special_tokens=False)
        try:
            ids = backend.encode(Ragged.from_texts(batch))
        except BackendError as error:
            found.append(str(error))
        else:
            found += [text for row, text in enumerate(batch) if ids.row(row).tolist() != expected[row].ids]
    return found


def awkward_texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(PIECES, k=rng.randint(1, 20))) for _ in range(count)]


def unicode_texts(code_points):
    setting = "a{0}'s 1{0}'t !{0}'d {0}A \n{0}\u0323 e\u0301{0} {1} {0}\u0301 {0}\t{0}"
    return [setting.format(chr(point), unicodedata.normalize("NFD", chr(point))) for point in code_points]


def _used_planes():
    points = range(0x110000)
    return [c for c in points if not 0xD800 <= c < 0xE000 and (c < 0x34000 or c >> 12 == 0xE0 or c % 97 == 0)]


def _source(name, scratch, training_texts):
    if name == "CLIP":
        clip_tokenizer(ALL_MERGES).save_pretrained(scratch)
    elif name in FAMILIES:
        save_trained(Path(scratch), FAMILIES[name], training_texts)
    else:
        return name
    return scratch


@click.command()
@click.argument("names", nargs=-1)
@click.option("--megabytes", default=10, help="Of this computer's manual pages and translations.")
@click.option("--jsonl", multiple=True, type=click.File("rb"), help='More text, in a "text" column.')
def main(names, megabytes, jsonl):
    """NAMES are families, whose vocabularies are then trained, CLIP, Hub names or folders. By default, all."""
    tune_process()
    real = installed_texts(megabytes) + [json.loads(line)["text"] for file in jsonl for line in file]
    awkward = awkward_texts(100_000)
    texts, failed = real + unicode_texts(_used_planes()) + awkward, False
    real_size, size = (sum(len(text.encode()) for text in each) for each in (real, texts))
    print(f"{len(texts):,} texts, {size:,} bytes, of which {real_size:,} are real text", flush=True)
    for name in names or [*FAMILIES, "CLIP", *DOWNLOADED]:
        with tempfile.TemporaryDirectory() as scratch:
            source = _source(name, scratch, real[::2] + awkward[:20_000])
            wrong = differences(source, texts) + differences(source, awkward, parse_specials=True)
        auto.cache_clear()
        print(f"{name}: {len(wrong)} differ {wrong[:5]!a:.600}", flush=True)
        failed |= bool(wrong)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
