#!/usr/bin/env bash
# Runs an agent's set-up script, and then leaves the checkout clean, so that a session can move it to any commit.
#
# Usage: setup.sh SCRIPT [COMMIT [BRANCH]]
set -euo pipefail
exec 2>&1

bash -e "$1"
[[ -n ${2-} ]] || exit 0

changed=$(git diff --name-only "$2" --)
if [[ -n $changed ]]; then
    echo "cairn: sessions get tracked files as they are committed, so the script's changes to these are undone:"
    head -n 20 <<<"$changed"
fi
if [[ -n ${3-} ]]; then
    git checkout --quiet --force -B "$3" "$2"
else
    git checkout --quiet --force --detach "$2"
fi

# What the script made is no part of the project, whether or not .gitignore says so.
mkdir -p .git/info
{
    printf '\n# Made by the set-up script\n'
    git ls-files -z --others --exclude-standard --directory | sed -z 's/[][*?\\ ]/\\&/g; s/\n/?/g; s|^|/|' | tr '\0' '\n'
} >>.git/info/exclude
