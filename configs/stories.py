"""The `map` function of rocstories.yaml: it finds a story's sentences, in whichever columns they are.

It takes the first of these layouts that has enough sentences. Letter case does not matter, and an empty cell is no
sentence. Other rows are dropped, as `short_story` or, where no layout fits, `no_story`.

1. sentence1 to sentence5.
2. InputSentence1 to 4, and the RandomFifthSentenceQuiz1 or 2 that AnswerRightEnding names, or else the first.
3. prompt and continuation, joined and split by pysbd, so that "Mr." ends no sentence.
4. story, text or full_text, split in the same way.
"""

import itertools
from collections.abc import Iterator
from typing import Any

try:
    import pysbd
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("stories.py splits sentences with pysbd. Run: pip install pysbd") from error


def split(row: dict[str, Any], prompt: int, target: int) -> dict[str, str] | str:
    """The first `prompt` sentences and the next `target` ones, or the reason to drop the row."""
    if prompt < 1 or target < 1:
        raise ValueError(f"prompt is {prompt} and target is {target}, but each must be at least 1 sentence")
    cells = {name.strip().lower(): text for name, value in row.items() if (text := _text(value))}
    reason = "no_story"
    for sentences in _candidates(cells):
        if len(sentences) >= prompt + target:
            return {"prompt": " ".join(sentences[:prompt]), "target": " ".join(sentences[prompt : prompt + target])}
        if sentences:
            reason = "short_story"
    return reason


def _text(value: Any) -> str:
    is_missing = value is None or value != value  # Tables hold a missing value as null or as NaN.
    return "" if is_missing else " ".join(str(value).split())


def _candidates(cells: dict[str, str]) -> Iterator[list[str]]:
    def present(*names: str) -> list[str]:
        return [cells[name] for name in names if name in cells]

    yield present(*(f"sentence{number}" for number in range(1, 6)))

    answer = cells.get("answerrightending", "").removesuffix(".0")
    endings = present(*(f"randomfifthsentencequiz{number}" for number in ([answer] if answer else "12")))
    yield present(*(f"inputsentence{number}" for number in range(1, 5))) + endings[:1]

    if len(halves := present("prompt", "continuation")) == 2:
        yield _sentences(" ".join(halves))
    yield from map(_sentences, present("story", "text", "full_text"))


def _sentences(text: str) -> list[str]:
    # pysbd leaves out a sentence that holds one of its private symbols, so we take only the places to cut from it.
    spans = pysbd.Segmenter(language="en", char_span=True).segment(text)
    cuts = sorted({0, *(span.end for span in spans), len(text)})
    return [sentence for start, end in itertools.pairwise(cuts) if (sentence := text[start:end].strip())]
