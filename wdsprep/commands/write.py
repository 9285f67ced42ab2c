"""`wdsprep write`: a recipe to a finished dataset."""

import contextlib
import errno
import functools
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from train_io.errors import DatasetError
from train_io.format.manifest import Manifest
from train_io.reading.bases import Opened, whole_manifest
from train_io.store import DEFAULT_PATIENCE
from wdsprep.commands.recipe_loading import RecipeLike, load_recipe
from wdsprep.commands.rerun import copy_as_far_as_before, discard_stale_work, finished_dataset, work_name
from wdsprep.console import note, warn
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.execution.device_process import head_start
from wdsprep.execution.engine import Engine
from wdsprep.execution.job import AnyJob, Job
from wdsprep.execution.local_engine import LocalEngine
from wdsprep.execution.ray_engine import RayEngine
from wdsprep.execution.tasks import Runner
from wdsprep.fields.row_spec import RowSpec
from wdsprep.layers.job import LayerJob, LayerSpec, pointer_to_base
from wdsprep.layers.run import write_layer
from wdsprep.recipe.layer import LayerRecipe
from wdsprep.recipe.public import public_recipe
from wdsprep.recipe.schema import KeptText, Recipe
from wdsprep.sources import Inputs
from wdsprep.sources.objects.copies import RowCopies, copying_rows
from wdsprep.stages.plan import fingerprint, load_env_file, plan, scratch_bytes
from wdsprep.stages.read import MoreRowsNeeded
from wdsprep.stages.run import run_stages
from wdsprep.storage.examples import with_examples
from wdsprep.storage.folder import Folder, open_output, refuse_hub_repository
from wdsprep.storage.lease import Lease
from wdsprep.storage.output import OutputFolder
from wdsprep.storage.replacement import finish_replacement, waiting_replacement
from wdsprep.storage.scratch import Scratch
from wdsprep.storage.slices import DamagedScratchError
from wdsprep.tokenizing.backend import Backend, BackendError, Reference, ShortcutError
from wdsprep.tokenizing.choice import BackendChoice

ENGINES: dict[str, Callable[..., Engine]] = {"local": LocalEngine, "ray": RayEngine}
SHORTCUTS = "the shortcuts for chats"  # As a failure of theirs is recorded.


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
    patience: float = DEFAULT_PATIENCE,
) -> Manifest:
    """Write the dataset of a recipe, given as a path or a dict. Calling it again resumes, or finds nothing to do.

    A dict may hold objects: a source's `rows`, a tokenizer, and any callable as a function.
    `overrides` maps dotted keys to values, as `--set` does. Raises WdsprepError, or RecipeError for a wrong recipe.
    """
    if engine not in ENGINES or (workers is not None and workers < 1):
        raise RecipeError(f"engine must be local or ray, and workers at least 1, not {engine!r} and {workers}.")
    loaded = load_recipe(recipe, overrides, limit)
    url = output or loaded.output.url
    if not url:
        raise RecipeError("there is no output. Give -o FOLDER, or add output: to the recipe.")
    if loaded.output.shard_size < 4096:
        warn(f"output.shard_size is {loaded.output.shard_size} bytes, a row or two. Add a unit, as in 256MB.")
    folder = open_output(url, loaded.output.storage_options, patience)
    refuse_hub_repository(os.fspath(scratch or ""))
    start_engine = functools.partial(ENGINES[engine], workers=workers, device=device)
    open_scratch = functools.partial(Scratch, folder, chosen=scratch, is_shared=engine == "ray")
    load_env_file()  # First, since a device's process inherits the environment.
    writing = _Writing(folder, start_engine, open_scratch, overwrite)
    with _own_errors(), head_start() if loaded.embed and engine == "local" else contextlib.nullcontext():
        if isinstance(loaded, LayerRecipe):
            return _write_on_base(loaded, writing, patience, limit)
        for source in loaded.sources.values():
            source.set_patience(patience)
        return _write_from_sources(loaded, writing, stream=engine == "ray" or limit is not None)


class _Writing(NamedTuple):
    """What the command's options settle."""

    output: Folder
    start_engine: Callable[[AnyJob], Engine]
    open_scratch: Callable[[str], Scratch]
    overwrite: bool


def _write_from_sources(recipe: Recipe, writing: _Writing, stream: bool) -> Manifest:
    with _copying_rows(recipe, writing) as copies:
        try:
            spec, inputs = plan(recipe, writing.output, stream, copies)
        except WdsprepError as error:
            return _finish_without_inputs(recipe, writing.output, writing.open_scratch, error)
        if not recipe.limit:
            for copy in copies.values():
                copy.finish()
        elif copies and not writing.overwrite:
            copy_as_far_as_before(copies, writing.output)
        while True:
            try:
                return _write_inputs(spec, inputs | {name: copy.inputs() for name, copy in copies.items()}, writing)
            except MoreRowsNeeded as needed:
                copies[needed.source].extend_to(2 * len(copies[needed.source].files) + 1)


@contextlib.contextmanager
def _copying_rows(recipe: Recipe, writing: _Writing) -> Iterator[RowCopies]:
    if not any(source.rows for source in recipe.sources.values()):
        yield {}
        return
    space = writing.open_scratch("rows")
    try:
        with copying_rows(recipe, space.folder(uuid.uuid4().hex)) as copies:
            yield copies
    finally:
        space.tidy()


def _write_inputs(spec: RowSpec, inputs: Mapping[str, Inputs], writing: _Writing) -> Manifest:
    recipe = spec.recipe
    identity = fingerprint(spec, inputs)
    space = writing.open_scratch(work_name(identity, recipe, inputs))

    def attempt(choice: BackendChoice) -> Manifest:
        backend = _main_backend(spec, choice)
        spec.takes_chat_shortcuts = SHORTCUTS not in choice.failed
        lease = Lease(writing.output)
        job = Job(spec, identity, backend, lease.output(), _work_folder(space, choice), lease)
        with _as_only_writer(job, space, writing.start_engine) as engine:
            finished = finished_dataset(job, engine, inputs, writing.overwrite)
            return with_examples(finished or _write_anew(job, engine, inputs, space))

    return _until_right(attempt, spec, space)


def _write_on_base(recipe: LayerRecipe, writing: _Writing, patience: float, limit: int | None) -> Manifest:
    spec = LayerSpec(recipe, writing.output, patience, limit)
    pointer, identity = pointer_to_base(spec.base, writing.output), spec.fingerprint()
    space = writing.open_scratch(identity)

    def attempt(choice: BackendChoice) -> Manifest:
        lease = Lease(writing.output)
        job = LayerJob(spec, identity, pointer, lease.output(), _work_folder(space, choice), lease)
        with _as_only_writer(job, space, writing.start_engine) as engine:
            return with_examples(write_layer(job, engine, writing.overwrite))

    return whole_manifest([Opened(writing.output, _until_right(attempt, spec, space)), *spec.base.chain])


def _until_right(attempt: Callable[[BackendChoice], Manifest], spec: RowSpec | LayerSpec, space: Scratch) -> Manifest:
    """Where a fast path finds itself wrong, the write starts again without it. All fast back ends count as one."""
    while True:
        choice = BackendChoice(space.failed_backends())
        for embedding in spec.text_embeddings:
            embedding.choose_backend(choice)
        try:
            return attempt(choice)
        except BackendError as error:
            failed = [SHORTCUTS] if isinstance(error, ShortcutError) else sorted(choice.fast_names)
            if not failed:
                raise
            warn(f"{error}. Starting again without {' and '.join(failed)}.")
            for name in failed:
                space.note_failure(name)


def _work_folder(space: Scratch, choice: BackendChoice) -> Folder:
    """After each failure it is another, since nothing that was made before can be trusted."""
    return space.folder(f"attempt-{len(choice.failed) + 1}")


@contextlib.contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, DatasetError, WdsprepError) as error:
        if os.strerror(errno.EMFILE) in str(error):  # It can strike anywhere, and come wrapped in any error.
            raise WdsprepError(
                "this process may not open enough files. Raise the limit, as with ulimit -n 4096, or lower --workers; "
                "then run the same command again to go on."
            ) from error
        if not isinstance(error, DatasetError):
            raise
        raise WdsprepError(f"{str(error).rstrip('.')}. Mend that, and run the same command again to go on.") from error


def _finish_without_inputs(
    recipe: Recipe, output: Folder, open_scratch: Callable[[str], Scratch], missing: WdsprepError
) -> Manifest:
    """An overwrite that stopped while its shards were moving into place needs its inputs no more."""
    try:
        waiting = waiting_replacement(output)
    except DatasetError:
        waiting = None
    if waiting is None:
        raise missing
    space = open_scratch(waiting.fingerprint)
    lease = Lease(output)
    with lease.held():
        finish_replacement(lease.output())
        space.clear()
    space.tidy()
    warn(f"finished an interrupted --overwrite of {output}, from the inputs as they were then.")
    if waiting.recipe != public_recipe(recipe):  # That may not be the dataset that is asked for now.
        raise missing
    warn(str(missing))
    return waiting


def _main_backend(spec: RowSpec, choice: BackendChoice) -> Backend | None:
    recipe, tokenizer = spec.recipe, spec.tokenizer
    if tokenizer is None:
        return None
    if all(source.tokens for source in recipe.sources.values()):
        return Reference.load(tokenizer, recipe.parses_specials)
    if recipe.has_chats:
        from wdsprep.tokenizing.chats.encoder import chat_encoder_for

        chat_encoder_for(tokenizer, recipe.parses_specials)  # Before the workers fork, so that they share it.
    # A rendered chat spells out its template's control tokens.
    only_chats = all(source.messages or source.tokens for source in recipe.sources.values())
    only_chats &= all(isinstance(entry, KeptText) or bool(entry.message_columns) for entry in recipe.keep.values())
    return choice.choose(tokenizer, recipe.parses_specials or only_chats)


@contextlib.contextmanager
def _as_only_writer(job: AnyJob, space: Scratch, start_engine: Callable[[AnyJob], Engine]) -> Iterator[Engine]:
    """Holds the output, and clears the scratch files once the write has succeeded."""
    with contextlib.ExitStack() as stack:
        stack.callback(space.tidy)
        # Workers fork before the lease starts its thread, and end before the lease does.
        engine = stack.enter_context(contextlib.closing(start_engine(job)))
        stack.enter_context(job.lease.held())
        stack.callback(engine.close)
        try:
            yield engine
        except DamagedScratchError as error:
            space.clear()
            raise WdsprepError(f"{error}. Run the same command again.") from None
        engine.close()
        space.clear()


def _write_anew(job: Job, engine: Engine, inputs: Mapping[str, Inputs], space: Scratch) -> Manifest:
    discard_stale_work(job, inputs)
    runner, recipe, output = Runner(job, engine), job.recipe, OutputFolder(job.output)
    output.require_free([f"{split}-000000.tar" for split in recipe.splits])
    if not recipe.limit:
        space.warn_if_smaller_than(scratch_bytes(job.spec, inputs, engine.cores()))
    manifest = run_stages(runner, inputs, output)
    if runner.reused:
        note(f"Resumed: {runner.reused:,} tasks were finished already, and {runner.ran:,} ran now.")
    return manifest
