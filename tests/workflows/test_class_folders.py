import json

import pytest

from tests.support.images import COLOURS, SHAPES, drawn, encoded, photo
from tests.workflows.support import Written
from tests.workflows.training import logged, recipe_for_own_files, run_example
from train_io import Loader

pytestmark = pytest.mark.slow


def save_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With a head for other classes, as a pretrained one has."""
    import torch
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessorPil

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("vit")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ViTForImageClassification(ViTConfig(image_size=16, patch_size=8, num_labels=10, **sizes)).save_pretrained(folder)
    ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    return str(folder)


def test_the_recipe_keeps_each_image_as_it_is_under_its_folders_place_in_sorted_order(tmp_path):
    classes = ["dog", "Zebra", "cat", "sea lion"]
    train = {f"{classes[number % 4]}/{number}.JPEG": photo(number) for number in range(10, 30)}
    train["cat/drawn.png"] = encoded(drawn("red", "circle"), "PNG")
    validation = {"dog/0.jpg": photo(1), "sea lion/0.jpg": photo(2)}  # Fewer classes, which keep their numbers.
    save_files(tmp_path / "train", train | {"cat/broken.jpg": b"<html>", "dog/leaked.jpg": photo(1)})
    save_files(tmp_path / "val", validation)
    folders = {"sources.train.files": f"{tmp_path}/train/*/*", "sources.validation.files": f"{tmp_path}/val/*/*"}
    written = Written("class_folders.yaml", tmp_path / "out", folders)

    for split, files in {"train": train, "validation": validation}.items():
        expected = [(image, sorted(classes).index(name.partition("/")[0])) for name, image in files.items()]
        (batch,) = Loader(written.folder, 32, split=split)
        assert sorted(zip(batch["jpg"], batch["cls"].tolist(), strict=True)) == sorted(expected)
    assert written.dropped == {"bad_row": 1, "duplicate": 1}


def test_the_example_learns_the_classes_of_unsplit_folders_and_saves_their_names(tmp_path, model):
    files = {
        f"{colour}/{shape}{side}.jpg": encoded(drawn(colour, shape, side))
        for colour in COLOURS
        for shape in SHAPES
        for side in range(40, 50)
    }
    save_files(tmp_path / "data/pets", files)
    Written(recipe_for_own_files("class_folders", tmp_path), tmp_path / "out", {})
    options = ["--model", model, "--epochs", 5, "--batch-size", 8, "--learning-rate", 0.005, "--workers", 1]
    run_example("train_image_classifier", tmp_path / "out", tmp_path / "run", *options)
    losses = logged(tmp_path / "run", "eval_loss")
    assert losses[-1] < losses[0] / 2
    assert logged(tmp_path / "run", "eval_accuracy")[-1] > 0.9
    assert list(json.loads((tmp_path / "run/config.json").read_text())["id2label"].values()) == sorted(COLOURS)
