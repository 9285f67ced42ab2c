"""For the workflows whose example trains: their recipe for local files, and the example as real processes."""

import importlib
import json
import os
import re
import subprocess
import sys

import pytest
import yaml

from tests.train_io.helpers import torchrun
from tests.workflows.support import CONFIGS, ROOT, parquet


def recipe_for_own_files(name, folder, block=0):
    """Saves the workflow's recipe, with the keys that its comments give for local files. Those go in folder/data."""
    text = (CONFIGS / f"{name}.yaml").read_text()
    commented = re.findall(r"^#   sources:\n(?:#   .*\n)+", text, re.MULTILINE)[block]
    recipe = yaml.safe_load(text) | yaml.safe_load(re.sub(r"(?m)^#", "", commented))
    path = folder / "configs" / f"{name}.yaml"
    path.parent.mkdir()
    path.write_text(yaml.safe_dump(recipe, sort_keys=False))
    return path


def publish_splits(hub, dataset, config, **splits):
    """As `push_to_hub` lays them out: a Parquet file for each split, and a card that names them."""
    paths = {split: f"{config}/{split}-00000-of-00001.parquet" for split in splits}
    data_files = [{"split": split, "path": f"{config}/{split}-*"} for split in splits]
    card = f"---\n{yaml.safe_dump({'configs': [{'config_name': config, 'data_files': data_files}]})}---\n"
    hub.publish(dataset, {"README.md": card} | {paths[split]: parquet(rows) for split, rows in splits.items()})


def import_example(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        return importlib.import_module(name)


def run_example(name, *arguments, ranks=1):
    """What it prints."""
    command = [ROOT / f"examples/{name}.py", *arguments]
    if ranks > 1:
        return torchrun(ranks, *command)
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # As torchrun sets it. More threads crawl on busy cores.
    done = subprocess.run(
        [sys.executable, *map(str, command)], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


def logged(output, metric):
    """Each value of it that a Trainer has logged, by its last checkpoint."""
    last = max(output.glob("checkpoint-*"), key=lambda path: int(path.name.removeprefix("checkpoint-")))
    history = json.loads((last / "trainer_state.json").read_text())["log_history"]
    return [entry[metric] for entry in history if metric in entry]
