"""Compare the guarded fast path with AutoTokenizer on a large text: python -m tests.compare_tokenizers [NAME]...

Run it before adding a pipeline shape to the allow-list, and for a new release of gigatoken. Beside real text in many
languages, it tries every Unicode character in several settings, and seeded random strings of awkward pieces.

It has found no difference in 330,000 texts or more for each of the released GPT-2, Pythia, SmolLM2, RoBERTa and Gemma,
and for vocabularies that were trained with the other families' steps (tests/support/families.py).
"""

import json
import random
import tempfile
import unicodedata
from pathlib import Path

import click

from tests.support.families import FAMILIES, installed_texts, save_trained
from tests.wdsprep.support import GEMMA, GPT2, PYTHIA, SMOL, auto
from train_io.ragged import Ragged
from wdsprep.cli import tune_process
from wdsprep.tokenizing.backend import BackendError
from wdsprep.tokenizing.guard import GuardedGigatoken
from wdsprep.tokenizing.resolve import resolve_tokenizer

DOWNLOADED = [GPT2, PYTHIA, SMOL, "FacebookAI/roberta-base", GEMMA]
PIECES = [
    *" \t\n\r\x0b\x1c\x85\u00a0\u2028\u3000'’.,!/$>▁aAzſKǅʰé1٣²東ーか🙂\u0301\u0323\x04",
    *("  ", "'s", "'LL", "'ſ", "123", "</", "<0x41>", "<think>", "<|x|>", "<s>", "<bos>", "<mask>"),
]


def differences(name, texts, parse_specials=False):
    """The texts whose ids are not AutoTokenizer's. One at which the guard gives up counts too."""
    tokenizer, found = resolve_tokenizer(name), []
    assert GuardedGigatoken.objection(tokenizer) is None
    backend = GuardedGigatoken(tokenizer, parse_specials)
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
    setting = "a{0}'s 1{0}'t !{0}'d {0}A \n{0}\u0323 e\u0301{0} {1}"
    return [setting.format(chr(point), unicodedata.normalize("NFD", chr(point))) for point in code_points]


def _used_planes():
    points = range(0x110000)
    return [c for c in points if not 0xD800 <= c < 0xE000 and (c < 0x34000 or c >> 12 == 0xE0 or c % 97 == 0)]


@click.command()
@click.argument("names", nargs=-1)
@click.option("--megabytes", default=10, help="Of this computer's manual pages and translations.")
@click.option("--jsonl", multiple=True, type=click.File("rb"), help='More text, in a "text" column.')
def main(names, megabytes, jsonl):
    """NAMES are families, whose vocabularies are then trained, Hub names or folders. By default, all."""
    tune_process()
    real = installed_texts(megabytes) + [json.loads(line)["text"] for file in jsonl for line in file]
    awkward = awkward_texts(100_000)
    texts, failed = real + unicode_texts(_used_planes()) + awkward, False
    real_size, size = (sum(len(text.encode()) for text in each) for each in (real, texts))
    print(f"{len(texts):,} texts, {size:,} bytes, of which {real_size:,} are real text", flush=True)
    for name in names or [*FAMILIES, *DOWNLOADED]:
        with tempfile.TemporaryDirectory() as scratch:
            trained = name in FAMILIES and save_trained(Path(scratch), FAMILIES[name], real[::2] + awkward[:20_000])
            source = str(trained or name)
            wrong = differences(source, texts) + differences(source, awkward, parse_specials=True)
        auto.cache_clear()
        print(f"{name}: {len(wrong)} differ {wrong[:5]!a:.600}", flush=True)
        failed |= bool(wrong)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
