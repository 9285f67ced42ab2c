"""The manual's examples run. Those of the loader's pages are run by tests/train_io/test_docs.py."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
import yaml

import wdsprep
from tests.support.processes import free_port, run_cli
from tests.support.shards import write_counting
from tests.wdsprep.support import SMOL, auto, jsonl
from train_io import Loader
from wdsprep.commands.recipe_loading import load_recipe

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(ROOT / "configs", folder / "configs")
    subprocess.run([sys.executable, ROOT / "examples/demo_text.py", "out/demo.jsonl"], cwd=folder, check=True)
    command, _, shown = blocks("README.md", "console")[0].partition("\n")
    return folder, run_cli(*command.split()[2:], cwd=folder).stdout, shown


def test_the_readme_shows_the_demos_recipe_and_output(demo):
    _, printed, shown = demo
    assert blocks("README.md", "yaml")[0] == (ROOT / "configs/demo.yaml").read_text()
    figures = r"\d[\d,.]*"  # The text comes with Python, and changes with its version.
    assert re.sub(figures, "N", printed) == re.sub(figures, "N", shown)


@pytest.mark.parametrize("page", ["README.md", "docs/commands.md", "docs/architecture.md"])
def test_the_python_examples_run(demo, page, monkeypatch):
    import torch

    class Model:
        rows = 0

        def __call__(self, input_ids, labels, valid):
            self.rows += len(input_ids)
            self.loss = torch.zeros((), requires_grad=True)
            return self

    monkeypatch.chdir(demo[0])
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", demo[0] / "cache")
    (example,), names = blocks(page, "python"), {"model": Model(), "checkpoint": None}
    exec(example, names)
    if page == "README.md":
        assert names["model"].rows == 3 * names["loader"].manifest.splits["train"].samples


def follow(page, folder):
    """Save the files that the page names, run its commands, and return what they print."""
    text = (ROOT / page).read_text()
    for name, content in re.findall(r"[Ss]ave\sthis as `([\w.]+)`.*?```\w+\n(.*?)```", text, re.DOTALL):
        (folder / name).write_text(content)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PET_MASTER_PORT": str(free_port())}
    commands = "".join(blocks(page, "sh"))
    done = subprocess.run(["sh", "-ec", commands], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_tutorial_writes_trains_resumes_and_goes_on_with_more_data(tmp_path):
    printed = follow("docs/tutorial.md", tmp_path)
    steps = re.findall(r"step (\d+): loss ([\d.]+), (\d+) rows seen", printed)
    assert [(int(step), int(rows)) for step, _, rows in steps] == [(5, 40), (10, 80), (15, 120), (20, 160)]
    assert float(steps[-1][1]) < float(steps[0][1])
    dropped = wdsprep.verify(tmp_path / "crawl").sources["crawl"].dropped
    assert dropped["near_duplicate"] + dropped["against"] == 13 and dropped["contaminated"] > 0
    assert re.findall(r"(\d+) rows seen, .* changed (\d) times", printed) == [("200", "1"), ("240", "2")]
    assert re.findall(r"position (\d+)", printed) == [str(position) for position in range(240, 248)]


@pytest.mark.slow
def test_ten_lines_of_a_notebook_go_from_a_dataset_to_a_training_step(tmp_path, monkeypatch):
    chats = [[{"role": "user", "content": f"{n} + 1?"}, {"role": "assistant", "content": f"{n + 1}"}] for n in range(8)]
    jsonl(tmp_path / "chats.jsonl", [{"messages": chat, "score": score} for score, chat in enumerate(chats)])
    (example,) = blocks("docs/objects.md", "python")
    lines = [line for line in example.splitlines() if line]
    assert len(lines) <= 10
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))

    def outputs_of(cells):
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
        nbclient.execute(notebook, cwd=tmp_path, timeout=600)
        return [str(cell.outputs) for cell in notebook.cells]

    loss_now = "print('loss', model(**next(iter(Loader('out/chats', 8)))).loss.item())"
    *_, before, trained, after = outputs_of([*lines[:-1], loss_now, lines[-1], loss_now])
    assert "global_step=3" in trained
    loss_before, loss_after = map(float, re.findall(r"loss ([\d.]+)", before + after))
    assert loss_after < loss_before
    stored = [batch["input_ids"][0].tolist() for batch in Loader(tmp_path / "out/chats", 1)]
    assert sorted(stored) == sorted(auto(SMOL).apply_chat_template(chats[4:], return_dict=False))
    up_to_the_write = example.partition("class Trainer")[0]
    assert "Nothing to do" in outputs_of([up_to_the_write])[0]  # In another kernel, and in other cells.


def test_the_worked_example_of_the_order_is_what_one_rank_gets_and_four_resume(tmp_path):
    table = re.findall(r"^\| \d \|(.*)", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    steps = [[int(row) for row in re.findall(r"\d+", line)] for line in table]
    loader = Loader(write_counting(tmp_path, [26]), 4, shuffle_buffer=12)
    assert [
        batch["__index__"].tolist() for batch in Loader(tmp_path, 4, shuffle_buffer=12, fields=["__index__"])
    ] == steps
    loader.skip(2)
    for rank in range(4):
        resumed = Loader(tmp_path, 1, rank=rank, world_size=4)
        resumed.load_state_dict(loader.state_dict())
        assert next(iter(resumed))["input_ids"][0, 0] == steps[2][rank]


def test_the_recipes_in_the_manual_are_valid():
    examples = [yaml.safe_load(block) for page in PAGES for block in blocks(page, "yaml")]
    recipes = [example for example in examples if "sources" in example or "base" in example]
    assert len(recipes) >= 6
    for recipe in recipes:
        is_whole = "output" in recipe
        load_recipe(recipe if is_whole else {"tokenizer": "a/b", "sequence": {"mode": "pack", "length": 8}} | recipe)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
