"""Reading a part as batches of documents.

A read task spills, and meets its quota, only at the end of a batch, so where batches end decides the stored bytes and
can never change. It depends on all earlier rows. Cutting a part into chunks and finding those ends must therefore
happen in order, and are cheap; parsing and rendering a chunk can be done ahead, in any process.
"""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from wdsprep.errors import WdsprepError
from wdsprep.recipe.schema import Recipe
from wdsprep.sources import limits
from wdsprep.sources.documents import Converter, joined
from wdsprep.sources.formats.registry import FORMATS, ColumnParser
from wdsprep.sources.formats.sniffing import sniff
from wdsprep.sources.joint_blocks import JointBlocks
from wdsprep.sources.render.columns import true_names
from wdsprep.sources.rows import Block, RowBatch, Unparsed, parsed
from wdsprep.sources.types import Documents, Part


def read_documents(
    recipe: Recipe, name: str, part: Part, *, trial: bool = False, any_text: bool = False
) -> Iterator[Documents]:
    """The documents of one part of the source `name`, some at a time. A `trial`'s batches start small.

    `any_text` is as for `Converter`.

    Under `on_error: fail`, the rows before a bad one still arrive, so a reader that stops there never meets the error.
    """
    reader = PartReader(recipe, name, part, trial=trial, any_text=any_text)
    progress = reader.start()
    for chunk in reader.chunks():
        yield from reader.documents(chunk, progress)


class _Rendered(NamedTuple):
    mapped: RowBatch
    documents: Documents | None  # None if a bad row ends the run.


@dataclass
class Chunk:
    """Neighbouring blocks, of about a batch in all."""

    blocks: list[Block | _Rendered] = field(default_factory=list)
    error: WdsprepError | None = None  # What ended the reading after them.
    joint: JointBlocks | None = None  # In place of the blocks, once they are parsed together.


@dataclass
class Progress:
    """All that a chunk must know of those before it."""

    has_columns: bool  # Whether the file is known to have those that the recipe uses.
    full_batch_rows: int  # What a trial's batches grow to.
    most_rows: int  # Of the unfinished batch, as are the next two.
    rows: int = 0
    nbytes: int = 0

    def ends_batch(self) -> bool:
        """If the batch is full, start the next."""
        if self.rows < self.most_rows and self.nbytes < limits.BATCH_BYTES:
            return False
        self.most_rows, self.rows, self.nbytes = min(2 * self.most_rows, self.full_batch_rows), 0, 0
        return True


class PartReader:
    """The steps of `read_documents`, for a caller that shares them among processes."""

    def __init__(self, recipe: Recipe, name: str, part: Part, *, trial: bool = False, any_text: bool = False) -> None:
        self._part, self._trial, self._source = part, trial, recipe.sources[name]
        named = true_names(recipe, name, part.file) if part.true_names is None else part.true_names
        self._converter, self._sniffed = (
            Converter(recipe, name, named, part.file, any_text=any_text),
            sniff(self._source, part.file),
        )
        self._batch_rows = limits.IMAGE_BATCH_ROWS if recipe.image_templates else limits.BATCH_ROWS
        self.chunks_travel = self._sniffed is not None and FORMATS[self._sniffed.format].blocks_travel
        self._column_parser = self._find_column_parser()

    def _find_column_parser(self) -> ColumnParser | None:
        # A trial may run before the workers fork, when Arrow must start no thread. A chat's other columns matter too.
        if self._sniffed is None or self._trial or self._source.messages:
            return None
        make, paths = FORMATS[self._sniffed.format].column_parser, self._converter.needed_paths
        return make(paths) if make and paths else None

    def start(self) -> Progress:
        # The first part vouches for its file's columns, so that the verdict does not depend on the cuts.
        first_rows = min(limits.FIRST_TRIAL_ROWS, self._batch_rows) if self._trial else self._batch_rows
        return Progress(self._part.start > 0, self._batch_rows, first_rows)

    def chunks(self) -> Iterator[Chunk]:
        # A map function can make rows of any size, and a trial may need no more than the first block.
        most_bytes = limits.BLOCK_BYTES // 2 if self._source.map else limits.BATCH_BYTES
        wanted_bytes = 0 if self._trial else most_bytes
        chunk, rows, nbytes = Chunk(), 0, 0
        try:
            for block in self._blocks():
                chunk.blocks.append(block)
                rows += block.lines if isinstance(block, Unparsed) else block.count
                nbytes += block.nbytes
                if nbytes >= wanted_bytes or rows >= self._batch_rows:
                    yield chunk
                    wanted_bytes = min(2 * nbytes, most_bytes)
                    chunk, rows, nbytes = Chunk(), 0, 0
        except WdsprepError as error:
            chunk.error = error
        if chunk.blocks or chunk.error:
            yield chunk

    def _blocks(self) -> Iterator[Block]:
        if self._sniffed is None:
            return
        blocks = FORMATS[self._sniffed.format].read(self._sniffed, self._part, self._converter.needed_paths)
        if not self._source.image_templates:
            yield from blocks
            return
        for rows in map(parsed, blocks):  # A short line can name a large image.
            yield from (rows.slice(start, start + self._batch_rows) for start in range(0, rows.count, self._batch_rows))

    def rendered_ahead(self, chunk: Chunk) -> Chunk:
        """The same chunk, with all the work done that needs no `Progress`. This step may be left out."""
        done = Chunk(error=chunk.error, joint=self._joint(chunk))
        if done.joint:
            return done
        for number, block in enumerate(chunk.blocks):
            assert not isinstance(block, _Rendered)
            unmapped = pickle.dumps(block) if self._source.map else None  # A map may change the rows that it gets.
            try:
                if (rows := parsed(block)).count:
                    mapped = self._converter.mapped(rows)
                    done.blocks.append(_Rendered(mapped, self._converter.rendered(mapped)))
            except WdsprepError:  # It is met again in its turn, unless the rows before it meet the quota.
                done.blocks += [pickle.loads(unmapped) if unmapped else block, *chunk.blocks[number + 1 :]]
                break
        return done

    def documents(self, chunk: Chunk, progress: Progress) -> Iterator[Documents]:
        """The chunk's documents, with their `batch_ends`. A trial's come a batch at a time. It updates `progress`."""
        held: list[Documents] = []
        try:
            for block in self._blocks_in_turn(chunk, progress):
                for documents in self._pieces(block, progress):
                    held.append(documents)
                    if self._trial and documents.batch_ends:
                        yield joined(held)
                        held = []
            if chunk.error:
                raise chunk.error
        except WdsprepError:
            if held:
                yield joined(held)
            raise
        if held:
            yield joined(held)

    def _joint(self, chunk: Chunk) -> JointBlocks | None:
        parser = self._column_parser
        return JointBlocks.of(chunk.blocks, parser, self._converter) if parser else None

    def _blocks_in_turn(self, chunk: Chunk, progress: Progress) -> Sequence[Block | _Rendered]:
        joint = chunk.joint or self._joint(chunk)
        if joint is None:
            return chunk.blocks
        if joint.counts_as_one_block(progress.most_rows - progress.rows, limits.BATCH_BYTES - progress.nbytes):
            return [_Rendered(joint.rows, joint.documents)]
        return joint.one_by_one()

    def _pieces(self, block: Block | _Rendered, progress: Progress) -> Iterator[Documents]:
        """The block's documents, cut where a batch has its fill of rows."""
        converter, is_mapped = self._converter, isinstance(block, _Rendered)
        rows, whole = block if isinstance(block, _Rendered) else (parsed(block), None)
        start = 0
        while start < rows.count:
            piece = rows.slice(start, start + progress.most_rows - progress.rows)
            start += piece.count
            mapped = piece if is_mapped else converter.mapped(piece)
            progress.has_columns = progress.has_columns or converter.check_columns(mapped, self._part.file)
            for documents in [whole] if whole and piece is rows else converter.up_to_bad_row(mapped):
                progress.rows += piece.count
                progress.nbytes += max(piece.nbytes, sum(texts.nbytes for texts in documents.texts.values()))
                documents.batch_ends = [documents.count] if progress.ends_batch() else []
                yield documents
