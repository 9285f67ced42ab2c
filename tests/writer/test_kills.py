import os
import random

import pytest

import wdsprep
from tests.writer.killing import kill_and_rerun, recipe_with_every_phase, watch
from tests.writer.support import files_of, shrink

PHASES = {
    "read": ("after write read.*done", 3),
    "dedup": ("before write dedup.*done", 1),
    "merge": ("after write merge", 2),
    "arrange": ("after write arrange.*done", 2),
    "shards": ("after publish train", 3),
    "manifest": ("before publish manifest", 1),
    "clean-up": ("after publish manifest", 1),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    recipe = recipe_with_every_phase(folder)
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch.setattr)
        watch(patch.setattr, folder / "log")
        wdsprep.write(recipe, folder / "out", workers=1)
    return recipe, files_of(folder / "out"), (folder / "log").read_text().count("after")


def places(request, tmp_path, store):
    if store == "disk":
        return str(tmp_path / "out"), None
    bucket = request.getfixturevalue("bucket")
    return f"{bucket}/out", f"{bucket}/scratch" if store == "s3 with scratch" else str(tmp_path / "scratch")


@pytest.mark.parametrize("store", ["disk", pytest.param("s3", marks=[pytest.mark.s3, pytest.mark.slow])])
@pytest.mark.parametrize("phase", PHASES)
def test_a_kill_in_each_phase_loses_no_finished_task(request, tmp_path, clean, store, phase):
    before, after = kill_and_rerun(*clean[:2], tmp_path, *places(request, tmp_path, store), *PHASES[phase])
    assert before
    assert bool(after) == (phase not in ("manifest", "clean-up"))


@pytest.mark.s3
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("WDSPREP_KILLS", 3))))
def test_a_kill_at_a_seeded_moment_gives_the_bytes_of_a_clean_run(request, tmp_path, clean, seed):
    store = ["disk", "s3", "s3 with scratch"][seed % 3]
    moment = random.Random(seed).randint(1, 2 * clean[2] - 8)
    kill_and_rerun(*clean[:2], tmp_path, *places(request, tmp_path, store), ".", moment)
