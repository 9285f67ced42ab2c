"""A pattern of tars names what fsspec's glob names."""

import fsspec
import pytest

from train_io.store.patterns import expand

NAMES = ["a.tar", "b.tar", ".hidden.tar", "sub/c.tar", "sub/deep/d.tar", ".secret/e.tar", "sub/notes.txt"]


@pytest.mark.parametrize("pattern", ["*.tar", "**/*.tar", "sub/**/*.tar", "*/*.tar", "[ab].ta?", "sub/deep/**"])
def test_local_wildcards_match_as_in_fsspec(tmp_path, pattern):
    for name in NAMES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    if "**" in pattern:
        (tmp_path / "latest").symlink_to(tmp_path / "sub")
    fs = fsspec.filesystem("file")
    assert expand(f"{tmp_path}/{pattern}") == sorted(filter(fs.isfile, fs.glob(f"{tmp_path}/{pattern}")))


def test_a_folder_that_exists_means_itself(tmp_path):
    (folder := tmp_path / "run [1] {a,b}").mkdir()
    for name in ("0.tar", "1.tar"):
        (folder / name).touch()
    assert expand(f"{folder}/*.tar") == expand(f"{folder}/{{0..1}}.tar") == [f"{folder}/0.tar", f"{folder}/1.tar"]
