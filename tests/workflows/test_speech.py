import io
import re
import subprocess
import sys
import wave

import numpy as np
import pytest

from tests.support.real_models import WHISPER, folder_or_skip
from tests.workflows.support import CONFIGS, Written, save_rows
from tests.workflows.training import import_example, logged, run_example

pytestmark = pytest.mark.slow

RATE = 16_000


def tone(pitch, seconds, rate=RATE):
    return np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate) / 2


def wav_of(*channels, rate=RATE, sample_bytes=2):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((len(channels), sample_bytes, rate, 0, "NONE", ""))
        writer.writeframes((np.stack(channels, axis=1) * 2 ** (8 * sample_bytes - 1)).astype(f"<i{sample_bytes}"))
    return file.getvalue()


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Saved by the command in the recipe's comment."""
    folder = tmp_path_factory.mktemp("speech")
    (code,) = re.findall(r'python -c "(.*?)"', (CONFIGS / "speech.yaml").read_text(), re.DOTALL)
    subprocess.run([sys.executable, "-c", code.replace("\n#", "\n")], cwd=folder, check=True)
    return str(folder / "out/whisper_tokenizer")


def write_clips(folder, tokenizer, clips, changes):
    """`clips` are pairs of a WAV file and its transcript."""
    rows = [{"file_name": f"{number}.wav", "sentence": sentence} for number, (_, sentence) in enumerate(clips)]
    for row, (wav, _) in zip(rows, clips, strict=True):
        (folder / row["file_name"]).write_bytes(wav)
    changes = changes | {"tokenizer": tokenizer, "sources.clips.files": save_rows(folder / "metadata.jsonl", rows)}
    return Written("speech.yaml", folder / "out", changes).folder


def test_whispers_loss_on_our_batch_is_that_on_its_own_processors(tmp_path, tokenizer):
    import torch
    from scipy.io import wavfile
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    sentences = ["Low tide.", " A café, at 5 o'clock, by the harbour wall.", "Yes"]
    clips = [(wav_of(tone(200 * number, number)), sentence) for number, sentence in enumerate(sentences, 1)]
    url = write_clips(
        tmp_path, tokenizer, clips, {"sources.clips.into": "validation", "holdout": None, "shuffle": False}
    )
    whisper = folder_or_skip(WHISPER)
    processor = WhisperProcessor.from_pretrained(whisper, language="en", task="transcribe")
    (ours,) = import_example("train_speech").make_loader(url, "validation", processor, batch_size=3, workers=1)
    del ours["valid"]

    # As the collator of transformers' own example for speech recognition does it.
    sounds = [wavfile.read(tmp_path / f"{number}.wav")[1] / 2**15 for number in range(3)]
    features = processor(audio=sounds, sampling_rate=RATE, return_tensors="pt").input_features
    targets = processor.tokenizer(sentences, padding=True, return_tensors="pt")
    labels = targets.input_ids.masked_fill(targets.attention_mask == 0, -100)[:, 1:]
    theirs = {"input_features": features, "labels": labels}

    torch.testing.assert_close(ours, theirs)
    model = WhisperForConditionalGeneration.from_pretrained(whisper)
    with torch.no_grad():
        our_loss, their_loss = (model(**batch).loss.item() for batch in (ours, theirs))
    assert our_loss == pytest.approx(their_loss, rel=1e-6)


@pytest.mark.parametrize("rate", [8000, 44_100])
def test_the_example_resamples_and_mixes_the_channels(rate):
    decode_wav = import_example("train_speech").decode_wav
    sound = decode_wav(wav_of(tone(300, 1, rate), tone(500, 1, rate), rate=rate), RATE)
    inner = slice(100, -100)  # The filter rings at the ends.
    np.testing.assert_allclose(sound[inner], (tone(300, 1) + tone(500, 1))[inner] / 2, atol=2e-3)


@pytest.mark.parametrize(("seconds", "sample_bytes", "problem"), [(30.1, 2, "over 30 s"), (1, 4, "32-bit")])
def test_the_example_refuses_a_clip_that_it_would_cut_or_misread(seconds, sample_bytes, problem):
    from transformers import WhisperFeatureExtractor

    prepare_row = import_example("train_speech").prepare_row
    with pytest.raises(ValueError, match=problem):
        prepare_row({"wav": wav_of(tone(300, seconds), sample_bytes=sample_bytes)}, WhisperFeatureExtractor())


def test_the_example_learns_to_name_tones(tmp_path, tokenizer):
    import torch
    from transformers import (
        AutoTokenizer,
        WhisperConfig,
        WhisperFeatureExtractor,
        WhisperForConditionalGeneration,
        WhisperProcessor,
    )

    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = WhisperConfig(d_model=32, max_source_positions=50, decoder_start_token_id=50258, init_std=0.1, **sizes)
    WhisperForConditionalGeneration(config).save_pretrained(tmp_path / "model")
    one_second = WhisperFeatureExtractor(chunk_length=1)
    WhisperProcessor(one_second, AutoTokenizer.from_pretrained(tokenizer)).save_pretrained(tmp_path / "model")

    pitches = {"low": 200, "very high": 3000}
    clips = [(wav_of(tone(pitch + step, 0.9)), name) for step in range(40) for name, pitch in pitches.items()]
    url = write_clips(tmp_path, tokenizer, clips, {"holdout": 0.2})
    options = ["--epochs", 6, "--batch-size", 4, "--learning-rate", 0.01, "--workers", 1]
    run_example("train_speech", url, tmp_path / "run", "--model", tmp_path / "model", *options)
    losses = logged(tmp_path / "run", "eval_loss")
    assert losses[-1] < np.log(2) / 6 / 2 < losses[0]  # A deaf model must guess one of a row's five or six tokens.
