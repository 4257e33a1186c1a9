#!/usr/bin/env bash
# On a TPU VM, from a checkout: install mlm-tpu into .venv. Give `gpu` or `cpu` for another machine.
set -euo pipefail
cd "$(dirname "$0")/.."
platform=${1:-tpu}
package=.
[[ $platform == cpu ]] || package=".[$platform]"

# The TPU images' own Python is too old, so uv brings another.
export PATH="$PATH:$HOME/.local/bin"
command -v uv >/dev/null || python3 -m pip install --quiet --user uv
uv venv --quiet --allow-existing --python 3.12 .venv
uv pip install --quiet --python .venv/bin/python --constraint docker/constraints.txt --editable "$package"
echo "Installed: $PWD/.venv/bin/mlm-tpu"
