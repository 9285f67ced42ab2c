"""Rows without tokens: sounds, arrays and images that all follow from a row's number."""

import json
import random

import numpy as np

from tests.support.images import photo
from tests.support.shards import npy, tar_member

ANIMALS = ["owl", "ant", "yak"]
PHOTOS = list(map(photo, range(11)))
KEEP = {
    "wav": {"bytes": "{wav}"},
    "mel": {"array": "{mel}"},
    "pages": {"images": "{pages}"},
    "cls": {"number": "{animal}", "classes": "auto"},
    "number": {"number": "{number}", "dtype": "int32"},
}
FROM_TAR = """\
def columns(row):
    pages = [row[name] for name in sorted(row) if name.endswith(".jpg")]
    return row["json"] | {"wav": row["wav"], "mel": row["mel.npy"], "pages": pages}
"""


def sound(number, size=1500):
    return random.Random(number).randbytes(size + number)


def mel(number):
    return np.arange(3 * (1 + number % 7), dtype=np.float32).reshape(3, -1) + number


def pages(number):
    return [PHOTOS[(number + page) % len(PHOTOS)] for page in range(number % 4)]


def row_of(number):
    """What `KEEP` stores."""
    animal = sorted(ANIMALS).index(ANIMALS[number % 3])
    return {"wav": sound(number), "mel": mel(number), "pages": pages(number), "cls": animal, "number": number}


def save_members(path, members):
    """From each member's name to its bytes."""
    path.write_bytes(b"".join(tar_member(name, data) for name, data in members.items()) + bytes(1024))
    return str(path)


def beside_a_table(folder, numbers):
    folder.mkdir(parents=True)
    with open(folder / "metadata.jsonl", "w") as table:
        for line, number in enumerate(numbers):
            files = {f"{line}-{page}.jpg": image for page, image in enumerate(pages(number))}
            row = {"wav": f"{line}.wav", "mel": f"{line}.npy", "pages": list(files), "animal": ANIMALS[number % 3]}
            print(json.dumps(row | {"number": number}), file=table)
            for name, data in (files | {row["wav"]: sound(number), row["mel"]: npy(mel(number))}).items():
                (folder / name).write_bytes(data)
    return {"files": str(folder / "metadata.jsonl")}


def in_a_tar(folder, numbers):
    folder.mkdir(parents=True)
    members = {}
    for key, number in enumerate(numbers):
        members |= {f"{key}.{page}.jpg": image for page, image in enumerate(pages(number))}
        about = json.dumps({"number": number, "animal": ANIMALS[number % 3]}).encode()
        members |= {f"{key}.wav": sound(number), f"{key}.mel.npy": npy(mel(number)), f"{key}.json": about}
    (folder / "from_tar.py").write_text(FROM_TAR)
    return {"shards": save_members(folder / "a.tar", members), "map": f"{folder}/from_tar.py:columns"}


def in_a_parquet_file(folder, numbers):
    import pyarrow as pa
    import pyarrow.parquet

    folder.mkdir(parents=True)
    columns = {
        "wav": [{"bytes": sound(number), "path": "unused.wav"} for number in numbers],
        "mel": pa.array([mel(number).tolist() for number in numbers], pa.list_(pa.list_(pa.float32()))),
        "pages": list(map(pages, numbers)),
        "animal": [ANIMALS[number % 3] for number in numbers],
        "number": numbers,
    }
    pyarrow.parquet.write_table(pa.table(columns), folder / "a.parquet", row_group_size=16)
    return {"files": str(folder / "a.parquet")}


def recipe_without_tokens(folder):
    """Rows 0 to 59 in three layouts, with copies, a held-out share and repeats."""
    sources = {
        "files": beside_a_table(folder / "files", list(range(25))),
        "tars": in_a_tar(folder / "tars", list(range(22, 45))) | {"repeat": 2},
        "table": in_a_parquet_file(folder / "table", list(range(42, 60))),
    }
    return {"sources": sources, "keep": KEEP, "dedup": True, "holdout": 0.2, "output": {"shard_size": 100_000}}
