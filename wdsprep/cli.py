"""The command line. It imports a verb's code only to run it, so that `--help` is quick."""

import contextlib
import faulthandler
import gc
import io
import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import click

import wdsprep
from train_io.errors import DatasetError, printable, redact
from train_io.store import DEFAULT_PATIENCE
from wdsprep.errors import RecipeError, WdsprepError

_TOKEN_FILES = (".npy", ".bin")
_debugging = False


def _note_debug(_context: click.Context, _option: click.Parameter, given: bool) -> None:
    global _debugging
    _debugging |= given


_debug = click.option("--debug", is_flag=True, expose_value=False, callback=_note_debug, help="Show tracebacks.")
_set = click.option(
    "--set", "settings", multiple=True, metavar="KEY=VALUE", help="Edit the recipe: sequence.length=512."
)
_patience = click.option(
    "--patience", default=DEFAULT_PATIENCE, metavar="S", show_default=True, help="Seconds to wait for a failing store."
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(wdsprep.__version__)
@_debug
def cli() -> None:
    """Turn text, images, sound and arrays into WebDataset tar shards."""


def _verb(function: Callable[..., None]) -> click.Command:
    return cli.command()(_debug(function))


def _echo(result: object) -> None:
    click.echo(printable(str(result)))


def _overrides(settings: tuple[str, ...]) -> dict[str, Any]:
    from wdsprep.commands.recipe_loading import parse_setting

    return dict(map(parse_setting, settings))


def _echo_summary(manifest: Any) -> None:
    from wdsprep.commands.info import facts_of, summary

    _echo(summary(facts_of(manifest)))


@_verb
@click.argument("inputs", nargs=-1, required=True, metavar="RECIPE.yaml | FILE...")
@click.option("-o", "--output", metavar="URL", help="A folder, or s3://bucket/prefix.")
@click.option("--tokenizer", metavar="NAME", help="With FILE...: a Hub name or a folder.")
@click.option("--pad", type=int, metavar="L", help="With FILE...: one document a row, padded to L.")
@click.option("--pack", type=int, metavar="L", help="With FILE...: one stream, cut into rows of L.")
@click.option("--text", metavar="TEMPLATE", help="With FILE...: a document's template.  [default: {text}]")
@_set
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Keep only the first N rows of each split.")
@click.option("--overwrite", is_flag=True, help="Replace a finished dataset.")
@click.option("--workers", type=click.IntRange(1), metavar="N", help="Processes.  [default: all cores]")
@click.option("--device", metavar="D", help="For embeddings: cpu, mps, cuda or cuda:0,cuda:1.  [default: the best]")
@click.option("--scratch", metavar="URL", help="Where unfinished work is kept.")
@click.option("--engine", type=click.Choice(["local", "ray"]), default="local", show_default=True)
@_patience
def write(
    inputs: tuple[str, ...],
    tokenizer: str | None,
    pad: int | None,
    pack: int | None,
    text: str | None,
    settings: tuple[str, ...],
    **options: Any,
) -> None:
    """Write shards from a recipe, or from files. Run it again to resume."""
    recipe: Any = inputs[0]
    if len(inputs) > 1 or any(flag is not None for flag in (tokenizer, pad, pack, text)):
        if inputs[0].lower().endswith((".yaml", ".yml")):
            raise RecipeError(
                "give one recipe, and edit it with --set: --tokenizer, --pad, --pack and --text are for files."
            )
        if (pad is None) == (pack is None):
            raise RecipeError("give one of --pad L and --pack L.")
        kind = "tokens" if all(name.lower().endswith(_TOKEN_FILES) for name in inputs) else "files"
        if kind == "files" and tokenizer is None:
            raise RecipeError("give a tokenizer, as in --tokenizer openai-community/gpt2.")
        sequence = {"mode": "pack", "length": pack} if pad is None else {"mode": "pad", "length": pad}
        recipe = {"tokenizer": tokenizer, "sources": {"data": {kind: inputs, "text": text}}, "sequence": sequence}
    _echo_summary(wdsprep.write(recipe, overrides=_overrides(settings), **options))


@_verb
@click.argument("recipe")
@_set
@click.option("-n", "--count", type=click.IntRange(1), default=3, show_default=True, help="Rows to show.")
def preview(recipe: str, settings: tuple[str, ...], count: int) -> None:
    """Show a recipe's first rows and estimate its size. Writes nothing."""
    _echo(wdsprep.preview(recipe, overrides=_overrides(settings), count=count))


@_verb
@click.argument("url")
@click.option("--json", "as_json", is_flag=True, help="Print everything, as JSON.")
def info(url: str, as_json: bool) -> None:
    """Show a dataset's splits, fields and counts, and what was dropped."""
    from wdsprep.commands.info import summary

    facts = wdsprep.info(url)
    _echo(json.dumps(facts, indent=2) if as_json else summary(facts))


@_verb
@click.argument("arguments", nargs=-1, required=True, metavar="URL [KEY] | URL... --state FILE")
@click.option("--split", help="[default: train]")
@click.option("--state", metavar="FILE", help="A loader's state, or a checkpoint that holds one.")
@click.option("-n", "--count", type=click.IntRange(1), help="Rows to show.  [default: 3, or with --state one step]")
def show(arguments: tuple[str, ...], split: str | None, state: str | None, count: int | None) -> None:
    """Decode the first rows, one by key or number, or the step after a state."""
    if state is not None:
        samples = wdsprep.show(arguments, split=split, count=count, state=state)
    elif len(arguments) <= 2:
        samples = wdsprep.show(*arguments, split=split, count=count)
    else:
        raise click.UsageError("Give one URL and at most one key. Several URLs go with --state.")
    _echo("\n\n".join(map(str, samples)))


@_verb
@click.argument("url")
def verify(url: str) -> None:
    """Check every byte against the manifest."""
    manifest = wdsprep.verify(url)
    size = sum(shard.filesize for shard in manifest.all_shards)
    if manifest.base:
        _echo("OK: the dataset and all that it is built on match their manifests.")
    else:
        _echo(f"OK: all {size:,} bytes of the shards match the manifest.")


@_verb
@click.argument("patterns", nargs=-1, required=True, metavar="PATTERN...")
@click.option("-o", "--output", required=True, metavar="URL", help="The tars' folder, or any other.")
@click.option("--split", default="train", show_default=True)
@click.option("--overwrite", is_flag=True, help="Index the split anew.")
def index(patterns: tuple[str, ...], output: str, split: str, overwrite: bool) -> None:
    """Give another tool's tars a manifest. They stay unchanged."""
    _echo_summary(wdsprep.index(list(patterns), output, split=split, overwrite=overwrite))


@_verb
@click.argument("url")
@click.option("-o", "--output", required=True, metavar="FILE.html")
def report(url: str, output: str) -> None:
    """Write one HTML page of lengths, sources, drops and samples."""
    _echo(wdsprep.report(url, output))


@_verb
@click.argument("url")
@click.option("-o", "--output", required=True, metavar="URL", help="A folder, or s3://bucket/prefix.")
@click.option(
    "--format", type=click.Choice(["parquet", "megatron", "flat", "tars"]), default="parquet", show_default=True
)
@click.option("--drop", multiple=True, metavar="FIELD", help="Leave out a field.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier export.")
@_patience
def export(url: str, output: str, **options: Any) -> None:
    """Write a dataset in the files that another trainer reads."""
    from wdsprep.console import counted, size_text

    sizes = wdsprep.export(url, output, **options)
    _echo(f"{counted(len(sizes), 'file')}, {size_text(sum(sizes.values()))} in {redact(output)}")


def _fail(message: str, status: int) -> int:
    if _debugging:
        import traceback

        click.echo(printable(redact(traceback.format_exc())), err=True)
    click.echo(f"wdsprep: {message}", err=True)
    return status


def _run() -> int:
    try:
        return cli.main(prog_name="wdsprep", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        return _fail("interrupted. A write keeps its finished work: run the same command again to go on.", 1)
    except (WdsprepError, DatasetError) as error:
        return _fail(str(error), 2 if isinstance(error, RecipeError) else 1)
    except Exception as error:
        return _fail(printable(redact(f"unexpected {type(error).__name__}: {error}. --debug shows where.")), 1)


def tune_process() -> None:
    gc.set_threshold(100_000)  # Importing and parsing make many objects and few cycles.
    # Workers use one core each, so NumPy's thread pool would only slow the start. torch does not read this.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")


def main() -> None:
    tune_process()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Data must print on a terminal that is not UTF-8.
        sys.stdout.reconfigure(errors="backslashreplace")
    faulthandler.enable()  # A crash in native code, as under a map function, then shows its line.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Schedulers send it before they kill.
    status = _run()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    # Freeing a vocabulary takes a tenth of a short run, and threads that embed or download cannot be stopped.
    os._exit(status)
