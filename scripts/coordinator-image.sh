#!/usr/bin/env bash
# Builds the coordinator's image, for the Helm chart and for deploy/compose.
# Usage: coordinator-image.sh CAIRN_BINARY TAG [BASE_IMAGE]
set -euo pipefail
binary=${1:?usage: coordinator-image.sh CAIRN_BINARY TAG [BASE_IMAGE]} tag=${2:?give a tag} base=${3:-}

context=$(mktemp --directory)
trap 'rm -rf "$context"' EXIT
cp "$(dirname "$0")/../deploy/compose/Dockerfile" "$context/"
install --strip "$binary" "$context/cairn"
docker build --quiet --tag "$tag" ${base:+--build-arg "BASE=$base"} "$context"
