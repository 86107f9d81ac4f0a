#!/bin/sh
# Generates Ruby stubs of the public API into a folder.
set -eu
stubs=${1:?usage: generate.sh FOLDER}
proto=$(dirname "$0")/../../proto
mkdir -p "$stubs"
grpc_tools_ruby_protoc --proto_path="$proto" --ruby_out="$stubs" --grpc_out="$stubs" "$proto"/cairn/v1/*.proto
