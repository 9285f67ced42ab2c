import pytest

import wdsprep
from tests.wdsprep.support import recipe_for
from wdsprep import RecipeError
from wdsprep.commands.recipe_loading import load_recipe, parse_setting

RECIPE = """\
tokenizer: openai-community/gpt2
sources:
  web:
    files: data/*.jsonl
sequence: {mode: pad, length: 128}
output: out
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *settings, encoding="utf-8"):
        (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
        return load_recipe(tmp_path / "r.yaml", dict(map(parse_setting, settings)))

    return load


def with_source_line(line):
    return RECIPE.replace("sequence:", f"    {line}\nsequence:")


def test_paths_resolve_against_the_recipes_folder_or_home(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    recipe = load(RECIPE.replace("output: out", "output: ~/out"))
    assert recipe.sources["web"].files == [f"{tmp_path}/data/*.jsonl"]
    assert (recipe.output.url, recipe.tokenizer.name) == ("/home/someone/out", "openai-community/gpt2")


def test_dots_in_a_path_leave_a_linked_folder_as_the_system_does(tmp_path):
    (tmp_path / "real/configs").mkdir(parents=True)
    (tmp_path / "real/configs/r.yaml").write_text(RECIPE.replace("data/", "../"))
    (tmp_path / "link").symlink_to(tmp_path / "real/configs")
    assert load_recipe(tmp_path / "link/r.yaml").sources["web"].files == [f"{tmp_path}/real/*.jsonl"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_recipes_from_windows_editors_are_the_same(load, encoding):
    assert load(RECIPE.replace("\n", "\r\n"), encoding=encoding) == load(RECIPE)


def test_values_stay_as_typed_where_yaml_would_guess(load):
    recipe = load(
        "tokenizer: {name: a/b, revision: 1234e56}\n"
        "sources:\n"
        "  no: &base {files: a.csv, into: 007, text: {text}, map: {fn: m:f, args: {n: 2, s: '2', t: false, z: ~}}}\n"
        "  2024: {<<: *base, into: off}\n"
        "sequence: {mode: pad, length: 1e3}\n"
        "limit: {007: 1e6, off: 50_000}\n"
        "shuffle: no\ndedup: True\nholdout: ~\n"
        "output: {shard_size: 256MiB}\n"
    )
    assert (list(recipe.sources), recipe.tokenizer.revision) == (["no", "2024"], "1234e56")
    assert [(source.into, source.text) for source in recipe.sources.values()] == [("007", "{text}"), ("off", "{text}")]
    assert recipe.sources["no"].map.args == {"n": 2, "s": "2", "t": False, "z": None}
    assert (recipe.sequence.length, recipe.limit) == (1000, {"007": 10**6, "off": 50_000})
    assert (recipe.shuffle, recipe.dedup, recipe.holdout, recipe.output.shard_size) == (False, True, 0, 256 << 20)


def test_set_edits_any_key(load, tmp_path):
    settings = ["tokenizer.pad_token=<pad>", "sequence.length=7", "output.group=4", "sources.web.text={a}: {b}"]
    recipe = load(RECIPE.replace("files: data/*.jsonl", "{hf: a/b, config: c}"), *settings, "sources.web.files=[x, y]")
    assert (recipe.tokenizer.name, recipe.tokenizer.pad_token) == ("openai-community/gpt2", "<pad>")
    assert (recipe.sequence.length, recipe.output.group, recipe.output.url) == (7, 4, f"{tmp_path}/out")
    web = recipe.sources["web"]
    assert (web.text, web.hf, web.files) == ("{a}: {b}", None, [f"{tmp_path}/x", f"{tmp_path}/y"])


BOMB = "a: &a [x, x]\n" + "".join(
    f"{'a' * (n + 1)}: &{'a' * (n + 1)} [{'*' + 'a' * n}, {'*' + 'a' * n}]\n" for n in range(1, 40)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RECIPE + "shufle: true\n", r"r\.yaml:7: shufle is not a key\. Did you mean shuffle\?"),
        (RECIPE + "length: 5\n", r":7: length is not a key\. It belongs in sequence"),
        (RECIPE.replace("files:", "fiels:"), r":4: sources\.web\.fiels is not a key\. Did you mean files\?$"),
        (RECIPE + "output: b\n", r":7: the key output is also on line 6"),
        (RECIPE.replace("128", "-1"), r":5: sequence\.length is '?-1"),
        (RECIPE.replace("128", "true"), r":5: sequence\.length is 'true'"),
        (RECIPE.replace("pad", "packed"), r":5: sequence\.mode is 'packed', but it should be 'pad', "),
        (
            RECIPE.replace("sequence: {mode: pad, length: 128}\n", ""),
            r"sequence is missing, and the tokenizer needs it\. Write it as in",
        ),
        (RECIPE + "limit: {test: 5}\n", "limit names the split test, but the splits are train"),
        (RECIPE + "keep: {Word: x}\n", r":7: keep\.Word is 'Word', but .* lower-case"),
        (RECIPE.replace("pad", "pack") + "keep: {word: x}\n", "need one document a row"),
        (with_source_line("text: {word}: {definition}"), r":5: .*quote values with braces"),
        (with_source_line("text: {word} means"), r":\d: .*quote values with braces"),
        (
            with_source_line("hf: a/b"),
            r":3: sources\.web: give one of files, hf, .*, not files and hf",
        ),
        (with_source_line("into: a.b"), r":5: sources\.web\.into is 'a\.b'"),
        (with_source_line("into: !!python/object/apply:os.getcwd []"), ":5: the tag .* is not supported"),
        (RECIPE.replace("    files", "\tfiles"), ":4: .*not tabs"),
        (RECIPE.replace("data/*.jsonl", '"C:\\data\\*.jsonl"'), ":4: .*single quotes"),
        (RECIPE.replace("tokenizer: ", "tokenizer:\u00a0"), "no-break spaces"),
        (f"```yaml\n{RECIPE}```", ":1: .*Markdown fences"),
        (with_source_line("map: {fn: 'm.py:f', args: {lower: no}}"), ':5: no could be .* Write true, false or "no"'),
        ("", "is not a recipe"),
        ("a: &a [*a]", "may nest 32 levels"),
        ("a: &a {<<: *a}", "nest deeper"),
        pytest.param("[" * 5000, "nest deeper", id="deep"),
        pytest.param(BOMB, "hold 100,000 values", id="aliases"),
        pytest.param("#" * (5 << 20), "bytes that a recipe may have", id="huge"),
    ],
)
def test_a_wrong_recipe_gets_the_line_the_value_and_the_fix(load, text, message):
    with pytest.raises(RecipeError, match=message):
        load(text)


@pytest.mark.parametrize("keys", [{"output": "hf://datasets/acme/rows"}, {"scratch": "hf://datasets/acme/rows"}])
def test_a_hub_repository_is_refused_before_it_is_asked_for_anything(tmp_path, keys):
    with pytest.raises(RecipeError, match=r"is a Hub repository.*hf upload"):
        wdsprep.write(recipe_for(tmp_path, ["a"]), **{"output": tmp_path / "out"} | keys)


@pytest.mark.parametrize(
    ("source", "key"),
    [
        ({"files": "http://127.0.0.1:9/a.jsonl", "storage_options": {"header": {"A": "b"}}}, "header"),
        ({"files": "http://127.0.0.1:9/a.jsonl", "storage_options": {"client_kwargs": {"timeout": 3}}}, "timeout"),
        ({"hf": "acme/rows", "storage_options": {"token": "made-up"}}, "token"),
    ],
)
def test_a_storage_option_that_nothing_would_use_is_refused(tmp_path, source, key):
    with pytest.raises(RecipeError, match=rf"sources\.a\.storage_options\.{key} would be ignored"):
        wdsprep.preview(recipe_for(tmp_path, []) | {"sources": {"a": source}})
