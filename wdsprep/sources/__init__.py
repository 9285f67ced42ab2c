"""From a recipe's sources to the texts of their documents. docs/sources.md is the manual.

`find_inputs` lists each source's files, `divide_into_parts` gives the parts of a file that can be read alone, and
`read_documents`, `read_text` or `read_tokens` reads a part.
"""

from wdsprep.sources.documents import read_documents
from wdsprep.sources.formats.parts import divide_into_parts, read_text
from wdsprep.sources.formats.tokens import read_tokens
from wdsprep.sources.inputs import find_inputs
from wdsprep.sources.types import Documents, InputFile, Inputs, Part

__all__ = [
    "Documents",
    "InputFile",
    "Inputs",
    "Part",
    "divide_into_parts",
    "find_inputs",
    "read_documents",
    "read_text",
    "read_tokens",
]
