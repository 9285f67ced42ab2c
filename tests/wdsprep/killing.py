"""Kill a real write with SIGKILL at a chosen moment, and check its rerun.

    python -m tests.wdsprep.killing RECIPE.json OUT SCRATCH LOG PATTERN N WORKERS

writes until the Nth change to a stored file that matches PATTERN. `make test-kills` runs a hundred of these.
"""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import wdsprep
from tests.support.devices import ThreadForProcess
from tests.wdsprep.support import files_of, jsonl, pages, recipe_for, sentences, shrink, sources_of
from wdsprep.execution import device_process
from wdsprep.storage.folder import Folder


def watch(set_attribute, log, pattern=None, nth=0):
    """Log the moments before and after each change to a file, from all processes."""

    def moment(text):
        with open(log, "a") as file:
            file.write(text + "\n")
        if pattern and sum(bool(re.search(pattern, line)) for line in Path(log).read_text().splitlines()) >= nth:
            os.killpg(0, signal.SIGKILL)

    def watched(method):
        def call(self, name, *arguments):
            label = str(name) if isinstance(name, str | Folder) else " ".join(name := list(name))
            moment(f"before {method.__name__} {label}")
            result = method(self, name, *arguments)
            moment(f"after {method.__name__} {label}")
            return result

        return call

    def watched_rename(source, target, rename=os.replace):
        if "/replacement/" in str(source) and "/replacement/" not in str(target):
            moment(f"before rename {source}")
        rename(source, target)

    set_attribute(os, "replace", watched_rename)
    for method in (Folder.write, Folder.publish, Folder.remove, Folder.remove_tree, Folder.move_from):
        set_attribute(Folder, method.__name__, watched(method))


def recipe_with_every_phase(folder):
    texts = sentences(330)
    recipe = recipe_for(
        folder, texts + texts[:40], "pack", 32, shuffle=True, dedup=True, output={"shard_size": 140_000}
    )
    recipe["sources"]["b"] = {"files": jsonl(folder / "b.jsonl", texts[:30]), "into": "validation"}
    return recipe


def recipe_of_a_growing_corpus(folder):
    """With near copies, an earlier dataset, a test split inside longer texts, and weights."""
    texts = pages(36, words=60)
    copies = [f"{text} Share" for text in texts]
    wdsprep.write(recipe_for(folder, texts[:6], dedup={"near": 0.8}), folder / "earlier")
    crawl, tests = texts[:3] + copies[3:6] + texts[6:30] + copies[6:9], [text[50:200] for text in texts[10:13]]
    sources = sources_of(
        folder, a=(crawl, {"repeat": 2.5}), b=(texts[30:], {"repeat": 0.5}), t=(tests, {"into": "test"})
    )
    keys = {"dedup": {"near": 0.8, "against": str(folder / "earlier")}, "decontaminate": "test", "shuffle": True}
    return recipe_for(folder, crawl, "fit", 128, sources=sources, **keys)


def finished_tasks(log):
    return set(re.findall(r"after write (\S+)\.done", log.read_text()))


def kill(recipe, folder, out, scratch, pattern, nth, workers=2):
    (folder / "recipe.json").write_text(json.dumps(recipe))
    arguments = [folder / "recipe.json", out, scratch or "", folder / "first.log", pattern, str(nth), str(workers)]
    killed = subprocess.run([sys.executable, "-m", __name__, *arguments], start_new_session=True, capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr.decode()


def kill_and_rerun(recipe, expected_files, folder, out, scratch, pattern, nth, workers=2):
    """Returns the tasks that were finished at the kill, and those that the rerun did."""
    kill(recipe, folder, out, scratch, pattern, nth, workers)
    is_read_again = False  # A finished dataset is compared with the files that its rows name.
    if "manifest.json" in files_of(out):
        is_read_again = any("rows_checksum" in each for each in wdsprep.verify(out).inputs.values())

    with pytest.MonkeyPatch.context() as patch:
        shrink(patch.setattr)
        watch(patch.setattr, folder / "second.log")
        wdsprep.write(recipe, out, workers=3, scratch=scratch)
    assert files_of(out) == expected_files
    assert not scratch or not files_of(scratch)
    before, after = finished_tasks(folder / "first.log"), finished_tasks(folder / "second.log")
    assert is_read_again or not before & after
    return before, after


if __name__ == "__main__":
    recipe, out, scratch, log, pattern, nth, workers = sys.argv[1:]
    shrink(setattr)
    device_process._launch = ThreadForProcess  # A new process would not be watched.
    watch(setattr, log, pattern, int(nth))
    wdsprep.write(recipe, out, workers=int(workers), scratch=scratch or None, overwrite=True)
