#!/usr/bin/env bash
# Builds a released commit's `cairn` and supervisor from git, once, and prints the folder that holds them.
#
# Usage: build-release.sh COMMIT [--release]
set -euo pipefail
cd "$(dirname "$0")/.."

commit=$1
optimise=${2-}
folder=$HOME/.cache/cairn/releases/$commit$optimise
if [[ ! -e $folder/bin ]]; then
    if ! git cat-file -e "$commit^{commit}" 2>/dev/null; then
        echo "this clone lacks the release $commit; fetch its history with \`git fetch --unshallow\`" >&2
        exit 1
    fi
    # Not in this checkout's target folder, where Cargo would take the release's crates for today's.
    mkdir -p "$folder/source"
    git archive "$commit" | tar -xC "$folder/source"
    (cd "$folder/source" && cargo build --locked --workspace --bins --target-dir target ${optimise:+"$optimise"} >&2)
    install -Dt "$folder/unfinished" "$folder"/source/target/*/{cairn,cairn-supervisor}
    mv "$folder/unfinished" "$folder/bin"
    rm -rf "$folder/source"
fi
echo "$folder/bin"
