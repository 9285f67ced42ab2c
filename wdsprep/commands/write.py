"""`wdsprep write`: a recipe to a finished dataset."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from train_io.errors import DatasetError
from train_io.format.manifest import Manifest
from wdsprep.console import note, warn
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.execution.engines import Engine, LocalEngine, RayEngine
from wdsprep.execution.job import Job, fingerprint, prepare
from wdsprep.execution.resources import default_workers
from wdsprep.execution.tasks import Runner
from wdsprep.recipe.load import RecipeLike, load_recipe
from wdsprep.shaping.shape import Shape
from wdsprep.sources.types import Inputs
from wdsprep.stages.run import run_stages
from wdsprep.storage.folder import Folder
from wdsprep.storage.lease import Lease
from wdsprep.storage.output import Output
from wdsprep.storage.scratch import Scratch
from wdsprep.storage.spill import DamagedScratchError
from wdsprep.tokenizing.chat import chat_encoder_for
from wdsprep.tokenizing.guard import FastPathError, backend_for, why_not_fast


def write(
    recipe: RecipeLike,
    output: str | os.PathLike[str] | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    limit: int | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    device: str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    engine: Literal["local", "ray"] = "local",
) -> Manifest:
    """Write the dataset of a recipe, given as a path or a dict. Calling it again resumes, or finds nothing to do.

    `overrides` maps dotted keys to values, as `--set` does. Raises WdsprepError, or RecipeError for a wrong recipe.
    """
    if engine not in ("local", "ray") or (workers is not None and workers < 1):
        raise RecipeError(f"engine must be local or ray, and workers at least 1, not {engine!r} and {workers}.")
    loaded = load_recipe(recipe, overrides, limit)
    url = output or loaded.output.url
    if not url:
        raise RecipeError("there is no output. Give -o FOLDER, or add output: to the recipe.")
    if loaded.output.shard_size < 4096:
        warn(f"output.shard_size is {loaded.output.shard_size} bytes, a row or two. Add a unit, as in 256MB.")
    with _own_errors():
        shape, inputs = prepare(loaded, stream=engine == "ray" or limit is not None)
        folder, identity = Folder(url, loaded.output.storage_options), fingerprint(shape, inputs)
        if folder.local and os.path.isfile(folder.url):
            raise RecipeError(f"the output {folder} is a file. Give a folder.")
        space = Scratch(folder, os.fspath(scratch) if scratch else None, is_shared=engine == "ray")

        def attempt(fast: bool) -> Manifest:
            job = Job(shape, fast, folder, space.folder(identity, fast), Lease(folder))
            with contextlib.ExitStack() as stack:
                stack.callback(space.tidy)
                # Workers fork before the lease starts its thread, and end before the lease does.
                pool = stack.enter_context(contextlib.closing(_start_engine(job, engine, workers, device)))
                stack.enter_context(job.lease.held())
                stack.callback(pool.close)
                target = Output(folder)
                if manifest := target.finished(identity, overwrite):
                    note(f"Nothing to do: {folder} already holds this dataset, complete.")
                else:
                    manifest = _run(Runner(job, pool), target, space, inputs, identity)
                pool.close()
                space.clear()
                return manifest

        if _choose_fast_path(shape, space.distrusts_fast_path(identity)):
            try:
                return attempt(fast=True)
            except FastPathError as error:
                warn(f"{error}. Starting again with tokenizers, which is slower and right.")
                space.distrust_fast_path(identity)
        return attempt(fast=False)


def _run(runner: Runner, target: Output, space: Scratch, inputs: Mapping[str, Inputs], identity: str) -> Manifest:
    target.require_free([f"{split}-000000.tar" for split in runner.job.recipe.splits])
    space.warn_if_small(runner.job.shape, inputs)
    try:
        manifest = run_stages(runner, target, inputs, identity)
    except DamagedScratchError as error:
        space.clear()
        raise WdsprepError(f"the scratch file {error} is damaged. Run the same command again.") from None
    if runner.reused:
        note(f"Resumed: {runner.reused:,} tasks were finished already, and {runner.ran:,} ran now.")
    return manifest


@contextlib.contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except DatasetError as error:
        raise WdsprepError(f"{str(error).rstrip('.')}. Mend that, and run the same command again to go on.") from error


def _choose_fast_path(shape: Shape, distrusted: bool) -> bool:
    sources = shape.recipe.sources.values()
    if shape.pipeline is None or all(source.tokens for source in sources):
        return False
    if "strftime_now" in str(shape.pipeline.chat_template) and any(source.messages for source in sources):
        warn("the chat template reads today's date, so the ids depend on the day on which a row is tokenized.")
    reason = why_not_fast(shape.pipeline)
    if all(source.messages for source in sources):
        reason = "chats need the offsets of tokens"
    elif distrusted:
        reason = "it failed in an earlier run of this job"
    backend = "tokenizers" if shape.pipeline.json else "transformers"
    note(f"Tokenizing with {backend}, and not gigatoken: {reason}." if reason else "Tokenizing with gigatoken.")
    return not reason


def _start_engine(job: Job, engine: str, workers: int | None, device: str | None) -> Engine:
    shape, sources = job.shape, job.recipe.sources.values()
    if shape.pipeline:  # Loaded before the fork, so that workers share them and errors come early.
        if any(source.messages for source in sources):
            chat_encoder_for(shape.pipeline, shape.parse_specials)
        backend_for(shape.pipeline, shape.parse_specials, job.fast)
    if engine == "ray":
        return RayEngine(job, workers, device)
    return LocalEngine(job, workers or default_workers(), device)
