import functools
import gc
import json
import os
import shutil
import subprocess
import sys
import uuid

import pytest

from tests.support.devices import devices_in_threads  # noqa: F401
from tests.support.processes import free_port, wait_for_port
from tests.support.shards import FIRST_ID, write_counting

# Set before any client is built, and inherited by every process that a test starts.
for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
    del os.environ[name]
S3_PORT = free_port()
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy-access-key",
    AWS_SECRET_ACCESS_KEY="dummy-secret-key",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL=f"http://127.0.0.1:{S3_PORT}",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)


def pytest_addoption(parser):
    parser.addoption(
        "--s3-server",
        choices=["minio", "moto"],
        default="minio" if shutil.which("minio") else "moto",
        help="the S3 server for the tests (default: minio if it is on PATH, and otherwise moto)",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "s3: uses the S3 server; set on every test that needs its fixture")
    if config.getoption("--s3-server") == "minio" and not shutil.which("minio"):
        raise pytest.UsageError("minio is not on PATH. Install conda-forge's minio-server, as .ci/run does.")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk through all of torch and transformers.


def pytest_itemcollected(item):
    if "s3_server" in item.fixturenames:
        item.add_marker("s3")


@pytest.fixture(scope="session", autouse=True)
def one_request_a_tokenizer():
    """Asking the Hub for a tokenizer's commit takes as long as all the rest of a small write."""
    from wdsprep.tokenizing import resolve

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resolve, "_commit", functools.cache(resolve._commit))
        yield


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory, pytestconfig):
    """The port of a real S3 server on loopback."""
    if pytestconfig.getoption("--s3-server") == "minio":
        command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{S3_PORT}", tmp_path_factory.mktemp("minio")]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(S3_PORT)]
    settings = {
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    server = subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_for_port(S3_PORT)
        yield S3_PORT
    finally:
        server.kill()
        server.wait()


@pytest.fixture(scope="session")
def s3(s3_server):
    import s3fs

    return s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)


@pytest.fixture
def bucket(s3):
    """The URL of a new, empty bucket."""
    name = f"test-{uuid.uuid4().hex[:12]}"
    s3.mkdir(name)
    return f"s3://{name}"


@pytest.fixture
def make_public(s3, bucket, pytestconfig):
    """A function that lets anyone list the bucket, and read the objects that it holds by then."""

    def make_public():
        name = bucket.removeprefix("s3://")
        resources = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
        rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": resources}
        s3.call_s3("put_bucket_policy", Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
        if pytestconfig.getoption("--s3-server") == "moto":  # It goes by each object's own setting, which MinIO lacks.
            for path in s3.find(name):
                s3.chmod(path, "public-read")

    return make_public


@pytest.fixture(scope="session")
def uneven(tmp_path_factory):
    """1,003 counting rows."""
    return write_counting(tmp_path_factory.mktemp("uneven"), [400, 3, 250, 1, 349])


@pytest.fixture(scope="session")
def three(tmp_path_factory):
    """Datasets of 3,000, 17 and 400 rows, which count from 0, 10,000 and 20,000."""
    folder, sizes = tmp_path_factory.mktemp("three"), [[900, 2100], [17], [200, 200]]
    return [
        write_counting(folder / str(number), shards, first=number * FIRST_ID, source_names=[f"source {number}"])
        for number, shards in enumerate(sizes)
    ]


@pytest.fixture
def upload(s3, bucket):
    def put(folder):
        s3.put(f"{folder}/", f"{bucket}/data", recursive=True)
        return f"{bucket}/data"

    return put
