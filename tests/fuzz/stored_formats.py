"""Fuzz the readers of stored formats: anything but a DatasetError, or a hang, is a finding.

    pip install atheris
    python -m tests.fuzz.stored_formats manifest|index|tar|state [-max_total_time=600] [libFuzzer's other flags]

Checksums are recomputed after each mutation, so that the fuzzer reaches the code behind them.
"""

import contextlib
import io
import itertools
import json
import random
import resource
import sys
import tarfile
import tempfile
from pathlib import Path

import atheris
import numpy as np
import webdataset  # noqa: F401  # Imported first, so that torch is not instrumented.

with atheris.instrument_imports(include=["train_io"]):
    from tests.support.shards import npy, tar_member, write_dataset
    from train_io.dataset import Dataset
    from train_io.errors import DatasetError
    from train_io.format.checksums import block_checksum, file_checksum, json_checksum
    from train_io.format.foreign import decode_member
    from train_io.format.index import index_name
    from train_io.format.manifest import Manifest, Sequence, parse_manifest
    from train_io.loader import Loader
    from train_io.loading.mix import Mix
    from train_io.reading.codecs import codec_for
    from wdsprep.commands.index import index as index_tars
    from wdsprep.commands.tar_scan import scan_tar

MEMORY_BYTES = 4 << 30
NUMBERS = [0, 1, -1, 2, 3, 7, 255, 1 << 16, 1 << 31, (1 << 32) + 1, (1 << 62) - 1, 1 << 63, 1 << 64]
WORDS = ["", "text", "uint8", "int32", "float16", "pad", "ragged", "fit", "left", "input_ids", "source", "loss_mask"]
ODD_VALUES = [*NUMBERS, *WORDS, None, True, False, 0.5, float("nan"), "\ud800", "../x", [], [None], [1, 1], {}, [[]]]


def write_seeds(folder):
    ids = np.arange(80, dtype=np.uint16).reshape(10, 8)
    ones, words = np.ones_like(ids, np.uint8), [f"word {row}" for row in range(10)]
    packed = {"input_ids": ids, "attention_mask": ones, "document_starts": ones[:, :1], "source": ones[:, 0]}
    ragged = {"input_ids": [row[: 1 + number % 8] for number, row in enumerate(ids)], "word": words}
    return [
        write_dataset(folder / "fit", packed, [6, 4], 3, sequence=Sequence("fit", 8), source_names=["a", "b"]),
        write_dataset(folder / "ragged", ragged, [6, 4], sequence=Sequence("ragged", 8, pad_id=0)),
        write_dataset(folder / "pad", {"input_ids": ids, "word": words}, [6, 4], 3, sequence=Sequence("pad", 8)),
    ]


def mutate_json(data, max_size, seed):
    """Mostly change one value, since few changes of single bytes leave valid JSON."""
    choose = random.Random(seed)
    with contextlib.suppress(ValueError, RecursionError):
        root = node = json.loads(data)
        while isinstance(node, dict | list) and node and choose.random() < 0.97:
            key = choose.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if isinstance(node[key], dict | list) and node[key] and choose.random() < 0.9:
                node = node[key]
                continue
            if choose.random() < 0.1:
                del node[key]
            else:
                node[key] = choose.choice(NUMBERS if type(node[key]) is int and choose.random() < 0.7 else ODD_VALUES)
            return json.dumps(root).encode()[:max_size]
    return atheris.Mutate(data, max_size)


def save_manifest(folder, content):
    content.pop("checksum", None)
    (folder / "manifest.json").write_text(json.dumps(content | {"checksum": json_checksum(content)}))


def read_all_ways(folder):
    dataset = Dataset(folder)
    if len(dataset):
        dataset.row(len(dataset) - 1)
    names = [field.name for field in dataset.manifest.fields]
    for fields in (None, [*names, "labels", "targets", "position_ids", "__key__"]):
        try:
            loader = Loader(folder, 4, fields=fields)
        except ValueError as error:
            assert "has no field" in str(error)
        else:
            list(itertools.islice(loader, 5))


def write_indexed_seed(folder):
    members = [tar_member(f"{row}.x.npy", npy(np.full(2, row))) for row in range(5)]
    (folder / "0.tar").write_bytes(b"".join(members) + bytes(1024))
    index_tars(folder / "0.tar", folder / "indexed")
    return folder / "indexed"


def manifest_target(datasets):
    datasets = [*datasets, write_indexed_seed(datasets[0].parent)]

    def run(data):
        with contextlib.suppress(DatasetError):
            parse_manifest(data, "manifest.json")
        try:
            content = json.loads(data)
        except (ValueError, RecursionError):
            return
        if isinstance(content, dict) and "://" not in json.dumps(content.get("inputs")):  # Contact no host.
            folder = next((each for each in datasets if each.name == content.get("writer")), datasets[0])
            save_manifest(folder, content)
            read_all_ways(folder)

    manifests = [json.loads((each / "manifest.json").read_bytes()) | {"writer": each.name} for each in datasets]
    return run, [json.dumps(manifest).encode() for manifest in manifests], mutate_json


def with_block_checksums(index, tar):
    blocks, odd_bytes = divmod(len(index) - 32, 24)
    if blocks < 1 or odd_bytes:
        return index
    offsets = np.frombuffer(index, "<i8", blocks + 1, 16).tolist()
    checksums = [block_checksum(tar[start:end]) for start, end in itertools.pairwise(offsets)]
    return index[: -8 * blocks] + np.array(checksums, "<u8").tobytes()


def mutate_words(data, max_size, seed):
    """Mostly change one 64-bit number in place, since an index of another size is refused at once."""
    choose = random.Random(seed)
    if len(data) < 9 or choose.random() < 0.2:
        return atheris.Mutate(data, max_size)
    at = 1 + 8 * choose.randrange((len(data) - 1) // 8)
    value = int.from_bytes(data[at : at + 8], "little")
    value = choose.choice([choose.choice(NUMBERS), value + choose.choice([1, -1, 512, -512, 1024, -1024])])
    return data[:at] + (value % (1 << 64)).to_bytes(8, "little") + data[at + 8 :]


def index_target(datasets):
    manifests = [json.loads((each / "manifest.json").read_bytes()) for each in datasets]

    def run(data):
        number, index = data[0] % len(datasets) if data else 0, data[1:]
        index = with_block_checksums(index, (datasets[number] / "train-000001.tar").read_bytes())
        path = datasets[number] / index_name(file_checksum(index))
        path.write_bytes(index)
        manifests[number]["shardlist"][1]["index"] = file_checksum(index)
        save_manifest(datasets[number], manifests[number])
        try:
            read_all_ways(datasets[number])
        finally:
            path.unlink()

    paths = [
        each / index_name(content["shardlist"][1]["index"]) for each, content in zip(datasets, manifests, strict=True)
    ]
    return run, [bytes([number]) + path.read_bytes() for number, path in enumerate(paths)], mutate_words


def with_header_checksums(data):
    data = bytearray(data)
    for start in range(0, len(data) - 511, 512):
        if data[start + 257 : start + 262] == b"ustar":
            data[start + 148 : start + 156] = b" " * 8
            data[start + 148 : start + 156] = b"%06o\0 " % sum(data[start : start + 512])
    return bytes(data)


def tar_target(datasets):
    codecs = [Dataset(each).codec for each in datasets]
    for name in ("frombuf", "_proc_gnulong", "_proc_pax", "_apply_pax_info"):
        method = getattr(tarfile.TarInfo, name)
        atheris.instrument_func(getattr(method, "__func__", method))
    foreign = codec_for(Manifest(foreign=True, splits={}, shardlist=[]), "train")
    wanted = foreign.stored_columns()

    def run(data):
        data = with_header_checksums(data)
        for codec in codecs:
            with contextlib.suppress(DatasetError):
                codec.decode(memoryview(data), 4, codec.stored, "x.tar")
        scan = scan_tar(io.BytesIO(data), len(data), "x.tar")
        assert scan.checksum == file_checksum(data)
        for (start, end), rows in zip(itertools.pairwise(scan.index.offsets), np.diff(scan.index.rows), strict=True):
            try:
                samples = foreign.decode(memoryview(data[start:end]), rows, wanted, "x.tar")["__samples__"]
            except DatasetError as error:
                raise AssertionError("the indexer accepted a block that the reader refuses") from error
            for sample, suffix in itertools.product(samples, scan.suffixes):
                if suffix in sample:
                    decode_member(sample, suffix)

    members = [("a.x.npy", npy(np.arange(3))), ("é" * 60 + ".txt", b"text"), ("b.txt", b"")]
    formats = (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)
    seeds = [b"".join(tar_member(*member, format) for member in members) + bytes(1024) for format in formats]

    def mutate(data, max_size, seed):
        """Mostly in place, and near the start of a record, since a shifted tar fails at its next header."""
        choose = random.Random(seed)
        if len(data) < 512 or choose.random() < 0.1:
            return atheris.Mutate(data, max_size)
        at = choose.randrange(len(data) // 512) * 512 + choose.choice([0, 0, 16, 124, 128, 156, choose.randrange(496)])
        size = choose.choice([1, 4, 12, 16])
        return data[:at] + atheris.Mutate(data[at : at + size], size).ljust(size, b"0") + data[at + size :]

    return run, seeds + [(each / "train-000001.tar").read_bytes() for each in datasets], mutate


def state_target(datasets):
    loaders = [
        Loader(datasets[0], 4),
        Loader(Mix({datasets[0]: 1}, 25), 2, rank=1, world_size=2, drop_last=True),
        Loader(Mix({datasets[0]: 1}, 1000), 3, rank=1, world_size=100),  # Wide steps, and so version 2.
    ]

    def run(data):
        try:
            state = json.loads(data)
        except (ValueError, RecursionError):
            return
        for loader in loaders:
            with contextlib.suppress(DatasetError):
                loader.load_state_dict(state)
                assert 0 < len(list(loader)) <= len(loader)
                json.dumps(loader.state_dict())

    for loader in loaders:
        next(iter(loader))
    return run, [json.dumps(loader.state_dict()).encode() for loader in loaders], mutate_json


def main(target, *flags):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    with tempfile.TemporaryDirectory() as folder:
        targets = {"manifest": manifest_target, "index": index_target, "tar": tar_target, "state": state_target}
        run, seeds, mutator = targets[target](write_seeds(Path(folder)))
        corpus = Path(folder) / "corpus"
        corpus.mkdir()
        for number, seed in enumerate(seeds):
            (corpus / str(number)).write_bytes(seed)

        def one_input(data):
            with contextlib.suppress(DatasetError):
                run(data)

        replaying = any(not flag.startswith("-") for flag in flags)
        arguments = [sys.argv[0], "-max_total_time=600", "-timeout=60", *flags, *([] if replaying else [str(corpus)])]
        atheris.Setup(arguments, one_input, custom_mutator=mutator)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
