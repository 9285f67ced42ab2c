import os
import random

import pytest

import wdsprep
from tests.support.encoders import save_clip
from tests.support.images import recipe_over_tars, with_image_processor
from tests.support.media import recipe_without_tokens
from tests.wdsprep.killing import kill_and_rerun, recipe_of_a_growing_corpus, recipe_with_every_phase, watch
from tests.wdsprep.support import files_of, shrink

KILLS = int(os.environ.get("WDSPREP_KILLS", 3))
PHASES = {
    "read": ("after write read.*done", 3),
    "dedup": ("before write dedup.*done", 1),
    "merge": ("after write merge", 2),
    "arrange": ("after write arrange.*done", 2),
    "shards": ("after publish train", 3),
    "manifest": ("before publish manifest", 1),
    "clean-up": ("after publish manifest", 1),
}


def written_cleanly(folder, recipe):
    """The recipe, its files, and the number of changes to files that every store has."""
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch.setattr)
        watch(patch.setattr, folder / "log")
        wdsprep.write(recipe, folder / "out", workers=1)
    changes = [line for line in (folder / "log").read_text().splitlines() if line.startswith("after")]
    return recipe, files_of(folder / "out"), sum(not line.startswith("after remove prepare") for line in changes)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return written_cleanly(folder, recipe_with_every_phase(folder))


@pytest.fixture(scope="module")
def growing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("growing")
    written = written_cleanly(folder, recipe_of_a_growing_corpus(folder))
    assert wdsprep.info(folder / "out")["dropped"] == {
        "against": 3,
        "near_duplicate": 6,
        "contaminated": 3,
        "repeat": 3,
    }
    return written


@pytest.fixture(scope="module")
def with_images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    return written_cleanly(folder, recipe_over_tars(folder))


@pytest.fixture(scope="module")
def without_tokens(tmp_path_factory):
    folder = tmp_path_factory.mktemp("without_tokens")
    return written_cleanly(folder, recipe_without_tokens(folder))


@pytest.fixture(scope="module")
def with_filter(tmp_path_factory, devices_in_threads):
    folder = tmp_path_factory.mktemp("filter")
    return written_cleanly(folder, recipe_over_tars(folder, with_image_processor(save_clip(folder / "clip"))))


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


@pytest.mark.slow
@pytest.mark.parametrize("task", ["near", "repeat", "hashes"])
def test_a_kill_after_comparing_documents_loses_no_finished_task(tmp_path, growing, task):
    before, after = kill_and_rerun(*growing[:2], tmp_path, str(tmp_path / "out"), None, f"after write {task}.*done", 1)
    assert any(name.startswith(task) for name in before)
    assert after


@pytest.mark.s3
@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset", "seed"),
    [
        *(("clean", seed) for seed in range(KILLS)),
        *(("growing", seed) for seed in range(KILLS // 3)),
        *(("with_images", seed) for seed in range(KILLS)),
        *(("without_tokens", seed) for seed in range(KILLS)),
        *(("with_filter", seed) for seed in range(1, 1 + KILLS // 3)),  # Fewer, as each imports torch.
    ],
)
def test_a_kill_at_a_seeded_moment_gives_the_bytes_of_a_clean_run(request, tmp_path, dataset, seed):
    recipe, files, changes = request.getfixturevalue(dataset)
    store = ["disk", "s3", "s3 with scratch"][seed % 3]
    moment = random.Random(seed).randint(1, 2 * changes - 8)
    kill_and_rerun(recipe, files, tmp_path, *places(request, tmp_path, store), ".", moment)


@pytest.mark.slow
def test_finished_image_vectors_survive_a_kill(request, tmp_path, with_filter):
    where = places(request, tmp_path, "disk")
    before, after = kill_and_rerun(*with_filter[:2], tmp_path, *where, "after write embed.*done", 2)
    assert sum(task.startswith("embed") for task in before) >= 2
    assert any(task.startswith("embed") for task in after)
