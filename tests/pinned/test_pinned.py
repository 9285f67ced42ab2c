"""A recipe's shards change only where somebody means them to, and then records them anew."""

import json
from pathlib import Path

import pytest

from tests.pinned.recipes import FULL_SIZE, RECIPES, record, save_inputs

RECORDED = json.loads(Path(__file__).with_name("checksums.json").read_text())


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pinned")
    save_inputs(folder)
    return folder


@pytest.mark.parametrize("name", RECIPES | FULL_SIZE)
def test_a_recipe_gives_the_recorded_shards(inputs, name, capsys):
    assert record(name, inputs) == RECORDED[name]
    if name == "pack":
        assert "merge:" in capsys.readouterr().err
