#!/usr/bin/env bash
# Usage: install_cpu.sh DIR
# Makes a virtual environment in DIR that runs SGLang on a CPU, for engine.python=DIR/bin/python.
# It needs Linux x86_64. PYTHON names the interpreter (3.11).
set -euo pipefail

if [ $# -ne 1 ]; then
    echo "usage: $0 DIR" >&2
    exit 2
fi
here=$(cd "$(dirname "$0")" && pwd)
"${PYTHON:-python3}" -m venv "$1"
python=$1/bin/python
install=("$python" -m pip install --quiet --no-deps --no-compile)

# The CPU build of torch comes from pip's own sources if they have it, else from PyTorch's index.
"${install[@]}" torch==2.13.0+cpu 2>/dev/null ||
    "${install[@]}" torch==2.13.0+cpu --index-url "${TORCH_INDEX_URL:-https://download.pytorch.org/whl/cpu}"
"${install[@]}" -r "$here/requirements-cpu.txt"

# Loads the server's modules once. This checks the install and caches their bytecode.
(unset PYTHONDONTWRITEBYTECODE; "$python" -W ignore "$here/serve.py" --device cpu --check)
echo "Train with: engine=sglang engine.python=$python"
