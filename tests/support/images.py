"""Drawn images, good and broken, in the layouts that people have them in."""

import io
import json
import random
import struct
import tarfile
import zlib

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from tests.support.encoders import reference_vectors

COLOURS = ["red", "green", "blue", "yellow"]
SHAPES = ["circle", "square", "triangle"]


def encoded(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def drawn(colour, shape, side=64):
    image = Image.new("RGB", (side, side), "white")
    draw, low, high = ImageDraw.Draw(image), side // 6, side - side // 6
    if shape == "triangle":
        draw.polygon([(side // 2, low), (low, high), (high, high)], colour)
    else:
        (draw.ellipse if shape == "circle" else draw.rectangle)([low, low, high, high], colour)
    return image


def blurred_noise(seed, size=(48, 32)):
    cells = np.random.default_rng(seed).integers(256, size=(4, 6, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC)


def photo(seed):
    """Distinct JPEGs of several sizes."""
    sides = random.Random(seed)
    return encoded(blurred_noise(seed, (sides.randint(20, 90), sides.randint(20, 90))))


def unusual_images():
    """Every format and colour mode that we take, by name."""
    image, turned = blurred_noise(0), Image.Exif()
    turned[0x0112] = 6  # To be turned a quarter clockwise.
    with_alpha = image.copy()
    with_alpha.putalpha(Image.linear_gradient("L").resize(image.size))
    return {
        "jpeg": encoded(image),
        "progressive": encoded(image, progressive=True),
        "trailing bytes": encoded(image) + b"\0" * 99,
        "grey": encoded(image.convert("L")),
        "cmyk": encoded(image.convert("CMYK")),
        "turned": encoded(image, exif=turned),
        "png": encoded(image, "PNG"),
        "palette": encoded(image.quantize(16), "PNG"),
        "palette with transparency": encoded(image.quantize(16), "PNG", transparency=0),
        "alpha": encoded(with_alpha, "PNG"),
        "grey with alpha": encoded(with_alpha.convert("LA"), "PNG"),
        "one bit": encoded(image.convert("1"), "PNG"),
        "webp": encoded(image, "WEBP"),
        "webp with alpha": encoded(with_alpha, "WEBP", lossless=True),
    }


def png_of(*chunks):
    framed = (
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data)) for kind, data in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def png_with_garbage_pixels(width=8, height=8):
    """Its chunks are whole, so only decoding shows the damage."""
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return png_of((b"IHDR", header), (b"IDAT", b"not deflated"), (b"IEND", b""))


def broken_images():
    """Each with what the message says of it."""
    image = blurred_noise(1)
    jpeg, png, webp = (encoded(image, format) for format in ("JPEG", "PNG", "WEBP"))
    with_thumbnail = encoded(image, comment=photo(1))
    return [
        (b"", "is empty"),
        (jpeg[:-40], "is a JPEG that is cut short"),
        (with_thumbnail[:-40], "is a JPEG that is cut short"),
        (jpeg[:100], "is cut short or damaged"),
        (png[:-20], "is cut short or damaged"),
        (png[:60] + bytes([png[60] ^ 1]) + png[61:], "is cut short or damaged"),
        (webp[:-4], "is a WebP that is cut short"),
        (png_with_garbage_pixels(10_000, 9000), "has 10,000 x 9,000 pixels, over the limit"),
        (b"<html>Not found</html>", "is no image that Pillow decodes, as it starts with b'<html>"),
    ]


def save_tar(path, images, captions, mode="w"):
    """As img2dataset writes one: an image, a caption and a JSON member for each key."""
    with tarfile.open(path, mode) as tar:
        for number, (image, caption) in enumerate(zip(images, captions, strict=True)):
            members = {"jpg": image, "json": json.dumps({"number": number}).encode(), "txt": caption.encode()}
            for suffix, data in members.items():
                member = tarfile.TarInfo(f"{number:09d}.{suffix}")
                member.size, member.mtime = len(data), 1.5
                tar.addfile(member, io.BytesIO(data))
    return str(path)


def image_recipe(source, **more):
    return {
        "tokenizer": "openai-community/gpt2",
        "sources": {"a": source},
        "sequence": {"mode": "pad", "length": 8},
        "keep": {"photo": {"image": "{jpg}"}, "caption": "{text}"},
        "shuffle": False,
        **more,
    }


def with_image_processor(folder):
    """Gives a tiny model of encoders.py the processor of its kind."""
    from transformers import CLIPImageProcessorPil, SiglipImageProcessorPil

    square = {"height": 16, "width": 16}
    with open(f"{folder}/config.json") as file:
        is_clip = json.load(file)["model_type"] == "clip"
    clip = CLIPImageProcessorPil(size={"shortest_edge": 19}, crop_size=square)
    (clip if is_clip else SiglipImageProcessorPil(size=square)).save_pretrained(folder)
    return folder


def reference_image_vectors(name, images):
    """What transformers gives for each image alone, once it is upright."""
    import torch
    from transformers import AutoImageProcessor, AutoModel

    processor, model = AutoImageProcessor.from_pretrained(name, backend="pil"), AutoModel.from_pretrained(name).eval()
    inputs = [processor(ImageOps.exif_transpose(Image.open(io.BytesIO(data))), return_tensors="pt") for data in images]
    with torch.no_grad():
        return np.concatenate([model.get_image_features(**each).pooler_output.numpy() for each in inputs])


def recipe_over_tars(folder, model=None):
    """Shuffled, over tars with copies and a broken image. With a `model`, it embeds, and drops half the rows."""
    images, captions = [photo(number) for number in range(60)], [f"photo number {number}" for number in range(60)]
    for tar in range(3):  # Each repeats the start of the next.
        rows = slice(20 * tar, 20 * tar + 23)
        save_tar(folder / f"{tar}.tar", [*images[rows], b""], [*captions[rows], "broken"])
    source = {"shards": f"{folder}/*.tar", "on_error": "skip"}
    recipe = image_recipe(source, shuffle=True, dedup=True, output={"shard_size": 60_000})
    if model:
        recipe["embed"] = {"of_text": {"model": model}, "of_image": {"model": model, "image": "{jpg}"}}
        scores = np.sort(cosines(reference_vectors(model, captions), reference_image_vectors(model, images)))
        recipe["filter"] = {"similarity": {"of": ["of_text", "of_image"], "min": float(scores[29:31].mean())}}
    return recipe


def cosines(first, second):
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
