#!/bin/sh
# Generates typed Python stubs of the public API into a folder.
set -eu
stubs=${1:?usage: generate.sh FOLDER}
proto=$(dirname "$0")/../../proto
mkdir -p "$stubs"
"${PYTHON:-python3}" -m grpc_tools.protoc --proto_path="$proto" \
    --python_out="$stubs" --grpc_python_out="$stubs" --mypy_out="quiet:$stubs" --mypy_grpc_out="quiet:$stubs" \
    "$proto"/cairn/v1/*.proto
