#!/usr/bin/env bash
# Usage: install_cpu.sh DIR
# Makes a virtual environment in DIR with offbeat and the pinned CPU versions of all that it needs.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
if ! "$python" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])'; then
    echo "offbeat needs Python 3.11 or 3.12. Name one with: make PYTHON=python3.11 ..." >&2
    exit 1
fi
"$python" -m venv "$1"
install=("$1/bin/python" -m pip install --quiet --no-deps --no-compile)

echo "Installing into $1. This takes a few minutes."
# PyPI's torch for Linux brings gigabytes of CUDA, so try for a CPU build first.
"${install[@]}" torch==2.13.0+cpu 2>/dev/null ||
    "${install[@]}" torch==2.13.0+cpu --retries 1 \
        --index-url "${TORCH_INDEX_URL:-https://download.pytorch.org/whl/cpu}" 2>/dev/null ||
    "$1/bin/python" -m pip install --quiet -c "$root/requirements/cpu.txt" torch
"${install[@]}" -r "$root/requirements/cpu.txt"
"${install[@]}" -e "$root"
# pip would compile on one core. Some packages hold templates that are not valid Python.
"$1/bin/python" -W ignore -m compileall -qq -j 0 "$1/lib" || true
