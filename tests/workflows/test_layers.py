"""The recipes with a base, each up to a model that learns."""

import io
import itertools
import re

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import wdsprep
from tests.support.encoders import reference_vectors, save_clip
from tests.support.images import (
    COLOURS,
    SHAPES,
    cosines,
    drawn,
    encoded,
    reference_image_vectors,
    save_tar,
    with_image_processor,
)
from tests.wdsprep.support import recipe_for, sentences
from tests.workflows.support import Written, tokenizer_of
from tests.workflows.training import run_example
from train_io import Loader

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("devices_in_threads")]

KINDS = list(itertools.product(COLOURS, SHAPES))
T5 = "google-t5/t5-small"


def losses_in(printed):
    return list(map(float, re.findall(r"loss (\S+)", printed)))


def indexed(folder, images, captions):
    wdsprep.index(save_tar(folder / "00000.tar", [*images, b"broken"], [*captions, "broken"]), folder / "photos")
    return {"base.url": str(folder / "photos")}


def test_another_tools_tars_get_clip_vectors_and_a_threshold_and_train_a_prior(tmp_path):
    clip = with_image_processor(save_clip(tmp_path / "clip", eos_token_id=2))
    drawings = list(itertools.product([40, 50], KINDS))
    images = [encoded(drawn(colour, shape, side)) for side, (colour, shape) in drawings]
    captions = [f"a {colour} {shape}" for _, (colour, shape) in drawings]
    models = dict.fromkeys(["embed.clip_embedding.model", "embed.image_embedding.model"], clip)
    Written("clip_vectors.yaml", tmp_path / "vectors", indexed(tmp_path, images, captions) | models)

    scores = cosines(reference_vectors(clip, captions), reference_image_vectors(clip, images))
    ordered = np.sort(scores)
    widest_gap = np.diff(ordered[:-4]).argmax()  # So that half precision moves no row across.
    threshold = float(ordered[widest_gap : widest_gap + 2].mean())
    Written("matching_pairs.yaml", tmp_path / "out", {"base": tmp_path / "vectors", "filter.similarity.min": threshold})
    (batch,) = Loader(tmp_path / "out", len(images), shuffle=False)
    assert batch["jpg"] == list(itertools.compress(images, scores > threshold))

    first, *_, last = losses_in(run_example("train_prior", tmp_path / "out", tmp_path / "prior.pt", "--epochs", 60))
    assert last < first / 2


@pytest.mark.parametrize(("mode", "ranks"), [("pack", 2), ("fit", 1)])
def test_a_student_learns_from_the_stored_top_k_of_packed_rows(tmp_path, mode, ranks):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=50257, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    config.initializer_range = 0.5  # So that the teacher prefers some tokens.
    torch.manual_seed(0)
    teacher = LlamaForCausalLM(config).eval()
    teacher.save_pretrained(tmp_path / "teacher")
    LlamaForCausalLM(config).save_pretrained(tmp_path / "student")
    wdsprep.write(recipe_for(tmp_path, sentences(40, longest=6), mode, 32), tmp_path / "base", workers=1)
    inputs = ["input_ids", *(["position_ids"] if mode == "fit" else [])]
    changes = {"embed.teacher.args": {"model": str(tmp_path / "teacher"), "k": 4}, "embed.teacher.inputs": inputs}
    Written("distillation.yaml", tmp_path / "out", changes | {"base": tmp_path / "base"})

    for batch in Loader(tmp_path / "out", 1, fields=[*inputs, "teacher_logits", "teacher_ids"]):
        logits, ids = batch.pop("teacher_logits"), batch.pop("teacher_ids")
        alone = teacher(**batch).logits.detach().log_softmax(-1)
        for expected in (alone.topk(4).values, alone.gather(-1, ids)):
            torch.testing.assert_close(logits, expected.half())

    options = ["--model", tmp_path / "student", "--epochs", 6, "--batch-size", 2, "--learning-rate", 0.05]
    options += ["--apart"] if mode == "fit" else []
    printed = run_example("train_distillation", tmp_path / "out", tmp_path / "run", *options, ranks=ranks)
    first, *_, last = losses_in(printed)
    assert last < 0.7 * first


def test_a_unet_learns_from_hidden_states_and_latents_in_buckets_on_two_ranks(tmp_path):
    from diffusers import AutoencoderKL
    from transformers import T5EncoderModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 6, "up_block_types": ["UpDecoderBlock2D"] * 6}
    vae = AutoencoderKL(block_out_channels=[4] * 6, norm_num_groups=2, **blocks).eval()
    vae.save_pretrained(tmp_path / "vae")
    sizes, buckets = [(50, 48), (90, 50), (40, 70)], [(256, 256), (320, 192), (192, 320)]
    rows = [(number % 3, *kind) for number, kind in enumerate(2 * KINDS)][:17]
    images = [encoded(drawn(colour, shape).resize(sizes[bucket])) for bucket, colour, shape in rows]
    captions = [f"a {'very ' * (number % 4)}{colour} {shape}" for number, (_, colour, shape) in enumerate(rows)]
    changes = indexed(tmp_path, images, captions) | {"embed.vae.args.model": str(tmp_path / "vae")}
    assert Written("text_to_image.yaml", tmp_path / "all", changes).dropped == {"bad_row": 1}

    t5, tokenizer, urls = T5EncoderModel.from_pretrained(T5), tokenizer_of(T5), []
    for bucket, size in enumerate(buckets):
        urls.append(tmp_path / f"bucket-{bucket}")
        Written("aspect_bucket.yaml", urls[-1], {"base": tmp_path / "all", "filter.where.vae_bucket": bucket})
        (batch,) = Loader(urls[-1], 32, shuffle=False)
        assert batch["jpg"] == images[bucket::3]
        assert batch["vae_latent"].shape[1:] == (4, size[1] // 32, size[0] // 32)
        for image, caption, latent, states in zip(*map(batch.get, ("jpg", "txt", "vae_latent", "t5")), strict=True):
            pixels = torch.tensor(np.asarray(ImageOps.fit(Image.open(io.BytesIO(image)), size))).permute(2, 0, 1)
            alone = vae.encode(pixels[None] / 127.5 - 1).latent_dist.mode()[0] * vae.config.scaling_factor
            torch.testing.assert_close(latent.float(), alone.detach(), rtol=0.01, atol=0.001)
            alone = t5(**tokenizer(caption.decode(), return_tensors="pt")).last_hidden_state[0]
            torch.testing.assert_close(states.float(), alone.detach(), rtol=0.01, atol=0.001)

    options = ["--width", 8, "--epochs", 15, "--batch-size", 3, "--learning-rate", 0.01]
    losses = losses_in(run_example("train_text_to_image", tmp_path / "run", *urls, *options, ranks=2))
    assert np.mean(losses[-3:]) < 0.7 * losses[0]
