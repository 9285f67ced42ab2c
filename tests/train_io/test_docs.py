import re

import numpy as np
import pytest
import webdataset

import wdsprep
from tests.train_io.helpers import ROOT


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """The datasets that the pages name."""
    folder = tmp_path_factory.mktemp("docs")
    for seed, name in enumerate(["web", "code"]):
        np.save(folder / f"{name}.npy", np.random.default_rng(seed).integers(0, 50, 800, dtype=np.uint16))
        sources = {name: {"tokens": str(folder / f"{name}.npy")}}
        recipe = {"sources": sources, "sequence": {"mode": "pack", "length": 8, "eos": False}}
        wdsprep.write(recipe, output=str(folder / "out" / name), workers=1)
    (folder / "out/photos").mkdir()
    with webdataset.ShardWriter(f"{folder}/out/photos/train-%03d.tar", maxcount=5, verbose=0) as sink:
        for row in range(10):
            photo = np.zeros((224, 256, 3), np.uint8)
            sink.write({"__key__": str(row), "jpg": photo, "txt": f"photo {row}", "clip.npy": np.ones(4)})
    return folder


@pytest.mark.usefixtures("forked_workers")
@pytest.mark.parametrize("page", ["loader.md", "trainers.md"])
def test_the_python_examples_run(page, corpora, s3, bucket, monkeypatch):
    from transformers import LlamaConfig, LlamaForCausalLM

    s3.put(f"{corpora}/out/", bucket, recursive=True)
    monkeypatch.chdir(corpora)
    config = LlamaConfig(vocab_size=50, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    names = {"model": LlamaForCausalLM(config), "checkpoint": None, "__name__": "__main__"}
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(example.replace("s3://corpora", bucket), names)
