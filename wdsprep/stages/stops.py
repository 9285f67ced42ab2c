"""Whether a source has lost, or holds, so much that nobody is likely to mean it. Then the write stops."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from wdsprep.console import drops_text, warn
from wdsprep.counts import OWN_REASONS, Finding, Tally
from wdsprep.fields.classes import is_numeral, loose_form
from wdsprep.fields.row_spec import RowSpec
from wdsprep.recipe.allow import AllowWord, Problem
from wdsprep.recipe.schema import Recipe
from wdsprep.recipe.values import VALIDATION
from wdsprep.sources.render.templates import parse_templates

# The greatest share of a source that may be dropped for a reason, or have a finding.
MOST_SHARE: dict[AllowWord, float] = {
    "blank": 0.1,
    "bad_row": 0.1,
    "cut_pair": 0.1,
    "unlabelled": 0.1,
    "nothing_to_learn": 0.5,
    "truncation": 0.5,
    "unknown_tokens": 0.1,
    "control_tokens": 0.5,
    "json_text": 0.5,
    "unread_column": 0,
    "stop_token": 0,
    "minus_one": 0,
}
HARMLESS_ROWS = 1  # One lost row shows no pattern, however small its source.
_FINDINGS_SHOWN = 3
_SAMPLE_MARGIN = 1.5  # A sample must be so far over a limit, since the whole source may be just under it.
_WORTH_A_WARNING = 0.1  # Of a source's rows, under a reason that the recipe asks for.
_MAP_RETURNS_TEXT = 'To keep them, have the map function return a dict, as in {"text": text}. A string drops the row.'
_MEMBERS_APART = "If they do have it, their members are not adjacent: make the tars again with `tar --sort=name`."


def advice_on(recipe: Recipe, name: str, tally: Tally) -> str:
    """The cause and the fix of a source's commonest drop."""
    reason = max(tally.dropped, key=tally.dropped.__getitem__)
    return _advice(recipe, name, tally, reason)


def problems_of(recipe: Recipe, name: str, tally: Tally, *, is_sample: bool = False) -> list[Problem]:
    """Those of a source that the recipe does not allow."""
    margin = _SAMPLE_MARGIN if is_sample else 1
    place = f"sources.{name}" + (", in its first rows" if is_sample else "")
    return [
        (word, f"{place}: {text}")
        for word, share, text in _shares(recipe, name, tally)
        if share > margin * MOST_SHARE[word] and not _is_meant(recipe, word)
    ]


def is_certain(word: AllowWord) -> bool:
    """Whether a problem in a sample is sure to be one of the whole source."""
    return MOST_SHARE[word] == 0


def _shares(recipe: Recipe, name: str, tally: Tally) -> Iterator[tuple[AllowWord, float, str]]:
    """Each with the sentences that describe it."""
    rows = tally.read - tally.empty_rows
    for word in MOST_SHARE:
        lost = tally.dropped.get(word, 0) - (tally.empty_rows if word == "blank" else 0)
        if lost > HARMLESS_ROWS:
            yield (
                word,
                lost / rows,
                f"{_amount(lost, rows)} were dropped as {word}. {_advice(recipe, name, tally, word)}",
            )
    alike: dict[tuple[AllowWord, str], list[Finding]] = defaultdict(list)  # Such as those of different control tokens.
    for finding, _ in Counter(tally.findings).most_common():
        if finding.word:
            alike[finding.word, finding.among].append(finding)
    for (word, among), findings in alike.items():
        share = sum(tally.findings[finding] for finding in findings) / tally.totals[among]
        yield word, share, " ".join(_described(finding, tally) for finding in findings[:_FINDINGS_SHOWN])


def _is_meant(recipe: Recipe, word: AllowWord | None) -> bool:
    return word in recipe.allow or (word == "truncation" and "overflow" in recipe.sequence_settings.model_fields_set)


def _amount(count: int, total: int, noun: str = "rows") -> str:
    return f"{count:,} of {total:,} {noun} ({count / total:.0%})"


def _described(finding: Finding, tally: Tally) -> str:
    return f"{_amount(tally.findings[finding], tally.totals[finding.among], finding.among)} {finding.problem}"


def empty_columns(recipe: Recipe, tallies: Mapping[str, Tally]) -> Iterator[Problem]:
    """The values that may be blank and always are, as a mistyped name would be.

    A template that all sources share needs a value in only one of them. A source without a tally may have any.
    """
    filled: Counter[tuple[str, str]] = Counter()
    for name in recipe.sources:
        is_known = name in tallies and tallies[name].totals.get("rows")
        for template in parse_templates(recipe, name).values():
            for path in template.paths if template.role == "kept text" else sorted(template.optional):
                filled[template.setting, path] += tallies[name].filled.get(path, 1) if is_known else 1
    for (setting, path), count in filled.items():
        if not count:
            yield "empty_column", f"{setting}: {{{path}}} is blank in every row. Check its name."


def doubtful_classes(spec: RowSpec, tallies: Mapping[str, Tally]) -> Iterator[Problem]:
    """Under `classes: auto`, one class that is written in two ways would silently become two."""
    for field in (field for field in spec.numbers if field.finds_classes):
        spellings = defaultdict(list)
        for name in field.class_names:
            spellings[loose_form(name)].append(name)
        if twins := next((names for names in spellings.values() if len(names) > 1), None):
            fix = "If they are one, mend the data, or have a map function give it one spelling."
            yield "classes", f"{field.key} has the classes {twins[0]!a} and {twins[1]!a}. {fix}"
        found = {source: tally.classes[field.name] for source, tally in tallies.items() if field.name in tally.classes}
        with_numbers = [source for source, names in found.items() if all(map(is_numeral, names))]
        with_words = [source for source, names in found.items() if not any(map(is_numeral, names))]
        if with_numbers and with_words:
            cause = f"sources.{with_numbers[0]} gives numbers, and sources.{with_words[0]} names"
            yield "classes", f"{field.key}: {cause}, so they share no class. Have a map function give names to both."


def empty_source(recipe: Recipe, name: str, tally: Tally) -> Problem:
    cause = "its files hold none. Check them."
    if tally.dropped:
        cause = f"{drops_text(tally.dropped, 'dropped as ')}. {advice_on(recipe, name, tally)}"
    return "empty_source", f"sources.{name} gives no rows: {cause}"


def empty_split(recipe: Recipe, name: str, documents: int) -> Problem:
    if documents:
        fix = "Its tokens fill no row, so lower sequence.length, or give it more text."
    elif name == VALIDATION and recipe.holdout:
        fix = "holdout moves whole documents, and a token file is one. Raise it, or give a source into: validation."
    else:
        fix = "Check the sources that go into it."
    return "empty_split", f"the split {name} has no rows. {fix}"


def warn_of_the_rest(recipe: Recipe, name: str, tally: Tally) -> None:
    """Of findings that are too rare for a stop, and of large losses that the recipe asks for."""
    for finding in sorted(tally.findings, key=lambda finding: finding.problem):
        if finding.word != "truncation" and not _is_meant(recipe, finding.word):  # The summary has truncation.
            warn(f"sources.{name}: {_described(finding, tally)}")
    for reason, count in tally.dropped.items():
        has_advice = OWN_REASONS.get(reason, "") is not None and reason not in ("blank", "bad_row", *recipe.allow)
        if has_advice and count > _WORTH_A_WARNING * tally.read:
            advice = _advice(recipe, name, tally, reason)
            warn(f"sources.{name}: {_amount(count, tally.read)} were dropped as {reason}. {advice}")


def _advice(recipe: Recipe, name: str, tally: Tally, reason: str) -> str:
    if reason == "blank" and tally.blanks:
        return _advice_on_blanks(recipe, name, tally)
    if reason == "bad_row" and tally.bad_rows:
        return f"The first is {tally.bad_rows[0].rstrip('.')}."
    if reason in OWN_REASONS:
        advice = OWN_REASONS[reason] or f"To keep them, raise {reason}."
        return advice + (" The map function may give that reason too." if recipe.sources[name].map else "")
    return _MAP_RETURNS_TEXT if recipe.sources[name].map else "A field of the recipe gave that reason."


def _advice_on_blanks(recipe: Recipe, name: str, tally: Tally) -> str:
    path, count = Counter(tally.blanks).most_common(1)[0]
    cause = f"{{{path}}} is blank or missing in {count:,} of them."
    templates = parse_templates(recipe, name)
    # Without its only path a text would be empty, but a prompt may be.
    is_alone = any(set(template.paths) == {path} for template in templates.values() if template.role == "text")
    fix = "If it should not be, check the data." if is_alone else f"To keep them, write {{{path}?}}."
    return f"{cause} {fix} {_MEMBERS_APART}" if recipe.sources[name].shards else f"{cause} {fix}"
