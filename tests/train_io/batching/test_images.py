"""The loader's five guarantees, on rows whose images differ in size."""

import shutil

import pytest

import wdsprep
from tests.support.images import blurred_noise, encoded, image_recipe, save_tar
from tests.support.proxy import Proxy
from tests.train_io.helpers import Job, check_resuming_at_every_step
from train_io import DatasetError, Loader

ROWS = 601
IMAGES = [encoded(blurred_noise(number), comment=bytes(number * 7919 % 40_000)) for number in range(ROWS)]
NUMBERS = {image: number for number, image in enumerate(IMAGES)}
FIELDS = ["photo", "number", "valid"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    source = {"shards": save_tar(folder / "a.tar", IMAGES, list(map(str, range(ROWS))))}
    keep = {"photo": {"image": "{jpg}"}, "number": {"number": "{text}", "dtype": "int32"}}
    wdsprep.write(image_recipe(source, keep=keep, shuffle=True, output={"shard_size": 5 * 10**6}), folder / "out")
    return folder / "out"


def numbers(batch):
    """Told by the images' bytes, which must be in the rows of their numbers."""
    found = [NUMBERS[image] for image, valid in zip(batch["photo"], batch["valid"], strict=True) if valid]
    assert found == batch["number"][batch["valid"]].tolist()
    return found


def job(url, batch_size, world_size=1, **settings):
    return Job(url, batch_size, world_size, ids=numbers, fields=FIELDS, **settings)


@pytest.mark.parametrize(("world_size", "workers"), [(1, 2), (7, 0)])
def test_an_epoch_has_every_image_once(photos, world_size, workers):
    steps = job(photos, 8, world_size, num_workers=workers).until(1)
    assert sorted(number for step in steps for number in step) == list(range(ROWS))


def test_the_steps_do_not_depend_on_the_ranks_or_the_workers(photos):
    assert job(photos, 24).until(2) == job(photos, 4, 6).until(2) == job(photos, 12, 2, num_workers=1).until(2)


def test_other_ranks_resume_at_every_step(photos):
    check_resuming_at_every_step(lambda: job(photos, 60, 2), lambda state: job(photos, 40, 3, state=state))


@pytest.mark.s3
def test_a_rank_streams_little_more_than_its_share_from_s3(photos, upload, s3_server):
    url = upload(photos)
    with Proxy(s3_server) as proxy:
        loader = Loader(url, 2, rank=1, world_size=2, fields=FIELDS, storage_options=proxy.storage_options)
        streamed = list(map(numbers, loader))
        reads = [request.bytes_down for request in proxy.requests("GET", ".tar")]
    assert streamed == list(map(numbers, Loader(photos, 2, rank=1, world_size=2, fields=FIELDS)))
    assert 0.9 < sum(reads) / (sum(shard.stat().st_size for shard in photos.glob("*.tar")) / 2) < 1.3
    assert len(reads) < ROWS / 20


@pytest.mark.parametrize("workers", [0, 2])
def test_a_changed_bit_of_an_image_names_its_shard_and_reaches_no_batch(photos, tmp_path, workers):
    shard = shutil.copytree(photos, tmp_path / "copy") / "train-000001.tar"
    data = bytearray(shard.read_bytes())
    data[data.index(b"\xff\xda", len(data) // 2) + 20] ^= 1  # Just after the start of a JPEG's pixels.
    shard.write_bytes(data)
    with pytest.raises(DatasetError, match=r"train-000001\.tar"):
        job(shard.parent, 8, num_workers=workers).until(1)
