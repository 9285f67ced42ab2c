"""The peers' own environments, whose pins conflict with each other's and with ours."""

import shutil
import subprocess
import sys
from pathlib import Path

TORCH = "torch==2.13.0"
LITDATA = "litdata==0.2.78"
REQUIREMENTS = {
    "litdata": [TORCH, LITDATA, "tokenizers==0.23.3", "gigatoken==0.10.0", "orjson"],
    "litdata-tokenizers-1": [TORCH, LITDATA, "tokenizers==1.0.0", "huggingface_hub", "orjson"],
    "datatrove": ["datatrove==0.10.1", "tokenizers==0.23.3", "orjson", "regex"],
    "datatrove-minhash": ["datatrove==0.10.1", "tokenizers==0.23.3", "orjson", "regex", "spacy==3.8.21", "xxhash<4"],
    "mosaic": [TORCH, "mosaicml-streaming==0.13.0"],
}


def python_of(name: str | None, work: Path) -> str:
    """The interpreter of an environment, installed on first use. None is our own, with datasets and webdataset."""
    if name is None:
        return sys.executable
    folder = work / "envs" / name
    python, stamp, wanted = folder / "bin" / "python", folder / "installed.txt", "\n".join(REQUIREMENTS[name])
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {name} ...", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-qq", *REQUIREMENTS[name]], check=True)
        # Both litdata and Mosaic pull it in. Text does not need it, and importing it would slow their start.
        subprocess.run([python, "-m", "pip", "uninstall", "-qq", "-y", "torchvision"], check=True)
        stamp.write_text(wanted)
    return str(python)
