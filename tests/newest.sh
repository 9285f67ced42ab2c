#!/usr/bin/env bash
# Run the loader's tests on the newest Python that torch supports, with the newest version of each dependency.
# It needs micromamba, which installs that Python from conda-forge.
set -euo pipefail
cd "$(dirname "$0")/.."
version=${PYTHON_VERSION:-3.15}
environment=$PWD/.tools/python-$version

if [ ! -x "$environment/bin/python" ]; then
    micromamba create --yes --quiet --prefix "$environment" --channel conda-forge "python=$version" pip
fi
"$environment/bin/pip" install --quiet uv
"$environment/bin/uv" pip install --quiet --python "$environment/bin/python" --editable '.[accelerate,lightning]' \
    hypothesis 'moto[server]' pysbd pytest pytest-xdist torchdata trl
PATH="$environment/bin:$PATH" pytest --numprocesses 2 --dist loadfile --s3-server moto -m 'not cluster' \
    "${@:-tests/train_io}"
