#!/usr/bin/env bash
# Run the tests on the lowest version of each dependency that pyproject.toml allows.
# It needs MinIO on PATH, as moto does not install beside these versions.
set -euo pipefail
cd "$(dirname "$0")/.."
environment=.tools/lowest

"${PYTHON:-python3}" -m venv "$environment"
sed -nE 's/^    "([a-z0-9_-]+)>=([0-9.]+).*",$/\1==\2/p' pyproject.toml > "$environment/lowest.txt"
"$environment/bin/pip" install --quiet uv  # On a conflict, pip searches for many minutes and uv explains it.
install=("$environment/bin/uv" pip install --quiet --python "$environment/bin/python")
"${install[@]}" --constraint "$environment/lowest.txt" --editable '.[accelerate,lightning]' \
    diffusers hypothesis ipykernel matplotlib megatron-core nbclient pillow pysbd pytest pytest-xdist torchdata trl
"${install[@]}" --no-deps open_clip_torch
# As in the Makefile, with the torchvision of torch 2.6.
"${install[@]}" --no-deps --target "$environment/for-open-clip" ftfy torchvision==0.21.0 wcwidth webdataset==0.2.86
PATH="$PWD/$environment/bin:$PATH" pytest --numprocesses 2 --dist loadfile --s3-server minio -m 'not cluster' "$@"
