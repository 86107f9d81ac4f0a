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
made=$(git ls-files -z --others --exclude-standard --directory --no-empty-directory |
    sed -z 's/[][*?\\ ]/\\&/g; s/[\n\r]/?/g; s|^|/|' | tr '\0' '\n')
if [[ -n $made ]]; then
    mkdir -p .git/info
    printf '\n# Made by the set-up script\n%s\n' "$made" >>.git/info/exclude
    echo "cairn: in sessions, git will ignore what the script made, and all that is later put in its folders:"
    head -n 20 <<<"$made"
fi
