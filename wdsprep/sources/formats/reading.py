"""Handing a part to the reader of its format."""

from collections.abc import Iterator, Sequence

from wdsprep.recipe.schema import Source
from wdsprep.sources.formats import columnar, delimited, json_lines, json_stream, tars, text
from wdsprep.sources.formats.sniffing import sniff
from wdsprep.sources.rows import Rows
from wdsprep.sources.types import Part


def read_rows(source: Source, part: Part, fields: Sequence[str] | None, *, survey: bool = False) -> Iterator[Rows]:
    """The rows of a part, with at least the columns that `fields` need, or with all for None.

    A `survey` asks only which columns there are: a table answers with all of them, and no rows.
    """
    content = sniff(source, part.file)
    match content.format:
        case "jsonl":
            return json_lines.read(content, part)
        case "json":
            return json_stream.read(content)
        case "csv" | "tsv":
            return delimited.read(content, fields, survey)
        case "parquet":
            return columnar.read_parquet(content, part, fields, survey)
        case "arrow":
            return columnar.read_arrow(content, part, fields, survey)
        case "text":
            return text.read(content, part, survey)
        case "tar":
            return tars.read(content, fields)
    return iter([])
