"""Reading a source through the public functions of wdsprep.sources."""

from collections import Counter
from dataclasses import dataclass, field

from wdsprep.recipe.schema import Recipe
from wdsprep.sources import divide_into_parts, find_inputs, read_documents


def recipe_for(source, **settings):
    sequence = {"mode": "pack" if "tokens" in source else "pad", "length": 8}
    source = {key: str(value) if hasattr(value, "__fspath__") else value for key, value in source.items()}
    return Recipe.model_validate({"tokenizer": "unused", "sources": {"s": source}, "sequence": sequence, **settings})


@dataclass
class Result:
    columns: dict = field(default_factory=dict)
    chats: list = field(default_factory=list)
    places: list = field(default_factory=list)
    dropped: Counter = field(default_factory=Counter)
    bad_rows: list = field(default_factory=list)

    @property
    def texts(self):
        return self.columns.get("text", [])

    @property
    def lines(self):
        return [int(place.rpartition(":")[2].removeprefix("row ")) for place in self.places]


def read(files=None, *, size=1 << 30, download=True, recipe=None, **source):
    """Everything that a source gives, when its files are cut into parts of `size`."""
    recipe = recipe_for(source | ({"files": files} if files else {}), **(recipe or {}))
    result = Result()
    for file in find_inputs(recipe, download=download)["s"].files:
        for part in divide_into_parts(recipe.sources["s"], file, size):
            for documents in read_documents(recipe, "s", part):
                for key, texts in documents.texts.items():
                    assert (str(texts.type), texts.null_count, len(texts)) == ("large_string", 0, documents.count)
                    result.columns.setdefault(key, []).extend(texts.to_pylist())
                result.chats += documents.chats.get("text", [])
                result.places += map(documents.locate, range(documents.count))
                result.dropped += documents.dropped
                result.bad_rows += documents.bad_rows
    return result
