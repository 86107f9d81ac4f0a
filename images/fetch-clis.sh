#!/usr/bin/env bash
# Reads the pins of clis.txt from stdin and writes both CLIs to stdout, as a tar archive. Wheels are kept in WHEELS.
# Usage: fetch-clis.sh x86_64|aarch64 WHEELS
set -euo pipefail
machine=$1 wheels=$2

work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT
cat >"$work/clis.txt"

python=python3
if ! python3 -m pip --version &>/dev/null; then
    python3 -m venv "$work/venv" >&2
    python=$work/venv/bin/python
fi

pip() {
    "$python" -m pip "$@" --quiet --disable-pip-version-check --no-cache-dir --no-deps --only-binary=:all: \
        --platform "manylinux_2_17_$machine" --python-version 3.11 --require-hashes --requirement "$work/clis.txt" >&2
}
unpack() {
    pip install --no-index --find-links "$wheels" --no-compile --target "$work/site"
}
if ! unpack 2>/dev/null; then
    pip download --dest "$wheels"
    unpack
fi

# Codex needs its whole tree: without the helper beside it, its tool calls fail while its turns succeed.
mkdir "$work/clis"
mv "$work/site/claude_agent_sdk/_bundled" "$work/clis/claude"
mv "$work/site/codex_cli_bin" "$work/clis/codex"
tar --create --owner=0 --group=0 --numeric-owner --mode=u=rwX,go=rX --directory "$work/clis" claude codex
