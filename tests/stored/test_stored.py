"""What a release stored opens in every later one."""

import json
import shutil
from pathlib import Path

import pytest

import wdsprep
from tests.stored import make_states
from tests.stored.make import loader_for
from tests.writer.support import samples_of
from train_io import DatasetError, Loader
from train_io.format.manifest import FORMAT_VERSION
from train_io.state import STATE_VERSION

HERE = Path(__file__).parent
VERSIONS = [HERE / f"v{version}" for version in range(1, FORMAT_VERSION + 1)]


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", ["pack", "fit", "ragged"])
def test_a_stored_dataset_opens_whole(folder, name):
    manifest = wdsprep.verify(folder / name)
    for split in manifest.splits:
        stored = [sample["input_ids"].tolist() for sample in samples_of(folder / name, split)]
        rows = [row for group in stored for row in group] if manifest.group > 1 else stored
        loaded = [batch["input_ids"][0].tolist() for batch in Loader(folder / name, 1, split=split, shuffle=False)]
        assert loaded == [row[: manifest.sequence.length] for row in rows] != []
    assert "seven" in "".join(map(str, wdsprep.show(folder / name, count=99)))


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", ["pack", "fit", "ragged", "foreign", "mix"])
def test_a_stored_state_goes_on_with_the_same_batches(folder, name):
    saved, loader = json.loads((folder / "states.json").read_text())[name], loader_for(folder, name)
    loader.load_state_dict(saved["state"])
    batches = loader.forever()
    assert [next(batches)["input_ids"].tolist() for _ in saved["next"]] == saved["next"]


@pytest.mark.parametrize("version", range(1, STATE_VERSION + 1))
def test_a_stored_state_of_a_large_batch_keeps_its_order_into_the_next_epoch(tmp_path, version):
    states = json.loads((make_states.FOLDER / f"v{version}.json").read_text())
    for name, loader in make_states.loaders_in(tmp_path).items():
        loader.load_state_dict(states[name]["state"])
        assert make_states.next_rows(loader.forever(), 20) == states[name]["next"]
        assert loader.state_dict()["version"] == version


def test_a_newer_format_is_refused(tmp_path):
    shutil.copytree(VERSIONS[-1] / "pack", tmp_path / "pack")
    manifest = tmp_path / "pack/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(DatasetError, match="Upgrade wdsprep"):
        wdsprep.info(tmp_path / "pack")
