#!/bin/sh
# Runs in a new image as the agent, and prints the version of each program that a session needs.
set -u

check() {
    remedy=$1
    shift
    if ! version=$("$@"); then
        echo "$1 does not start; $remedy" >&2
        exit 1
    fi
    printf '%s\n' "$version" | head -n 1
}

check "build it for this platform" /usr/local/bin/cairn-supervisor version
check "it needs a base image with glibc 2.26 or newer, which Alpine lacks" /usr/local/bin/claude --version
check "use another base image" /usr/local/bin/codex --version
check "install it in the base image" bash --version
