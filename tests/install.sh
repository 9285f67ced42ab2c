#!/usr/bin/env bash
# Install the committed code as a wheel and from a git URL, and run the main job outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv environment
export PATH="$work/environment/bin:$PATH"
git clone --quiet "$checkout" clone
pip wheel --quiet --no-deps --wheel-dir dist ./clone

for package in dist/*.whl "git+file://$checkout"; do
    pip install --quiet --constraint clone/constraints.txt "$package"
    python clone/examples/demo_text.py text.jsonl
    wdsprep write text.jsonl -o shards --tokenizer openai-community/gpt2 --pack 64 --limit 200
    wdsprep report shards -o report.html
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 clone/examples/train_ddp.py shards
    pip uninstall --quiet --yes wdsprep
    rm -r shards
    echo "$package works"
done
