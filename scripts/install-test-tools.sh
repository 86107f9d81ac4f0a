#!/usr/bin/env bash
# Installs what the tests and linters need on a Debian machine that has Rust and Docker. It is quick when nothing is
# missing. Debian's packages go into the system, and the rest into ~/.cache/cairn/tools, whose bin/ the tests search
# after PATH.
set -euo pipefail

cache=$HOME/.cache/cairn
tools=$cache/tools
python_pins=$(dirname "$0")/python-tools.txt
litellm_pin='litellm[proxy]==1.108.22'
conda_pins=(biome=2.4.10 buf=1.66.0 esbuild=0.28.0 gitea=1.25.5 grpcurl=1.9.3 minio-server=2025.01.20 seaweedfs=4.18
    typescript=5.9.3)
kubernetes_pins=(etcd=3.4.16 kubernetes-client=1.34.3 kubernetes-helm=4.2.0 kubernetes-server=1.34.3 prometheus=2.34.0)
console_libraries=(node-csstype node-markdown-it node-prismjs node-prop-types node-punycode node-react node-react-dom
    node-scheduler)

has() {
    PATH=$PATH:/usr/sbin command -v "$1" >/dev/null
}

as_root() {
    set -- env DEBIAN_FRONTEND=noninteractive "$@"
    ((EUID == 0)) || set -- sudo "$@"
    "$@"
}

install_debian_packages() {
    local missing=()
    has bsdtar || missing+=(libarchive-tools)
    has bzip2 || missing+=(bzip2)
    has busybox || missing+=(busybox-static)
    has chromium || missing+=(chromium)
    has xz || missing+=(xz-utils)
    has pzstd || missing+=(zstd)
    has git || missing+=(git)
    has ip || missing+=(iproute2)
    has iptables || missing+=(iptables)
    has pgbouncer || missing+=(pgbouncer)
    [[ -e /usr/lib/cni/ptp ]] || missing+=(containernetworking-plugins)
    has jq || missing+=(jq)
    has openssl || missing+=(openssl)
    has script || missing+=(bsdutils)
    has tmux || missing+=(tmux)
    has shellcheck || missing+=(shellcheck)
    has grpc_tools_ruby_protoc || missing+=(ruby-grpc ruby-grpc-tools)
    [[ -e /usr/include/google/protobuf/duration.proto ]] || missing+=(libprotobuf-dev)
    has initdb || compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || missing+=(postgresql)
    python3 -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
    ((${#missing[@]})) || return 0

    if ! has apt-get; then
        echo "install your system's equivalents of these Debian packages, then try again: ${missing[*]}" >&2
        exit 1
    fi
    echo "installing ${missing[*]}"
    as_root apt-get update -qq
    as_root apt-get install -qq --yes --no-install-recommends "${missing[@]}"
}

install_python_tools() {
    cmp --silent "$python_pins" "$tools/venv/pins" && "$tools/venv/bin/python" -c '' && return
    echo "installing the Python tools"
    python3 -m venv --clear "$tools/venv"
    "$tools/venv/bin/pip" install --quiet --requirement "$python_pins"
    cp "$python_pins" "$tools/venv/pins"
}

# It has an environment of its own, since it pins other versions of what the Python tools need.
install_litellm() {
    [[ $(cat "$tools/litellm/pin" 2>/dev/null) != "$litellm_pin" ]] || return 0
    echo "installing $litellm_pin"
    python3 -m venv --clear "$tools/litellm"
    "$tools/litellm/bin/pip" install --quiet "$litellm_pin"
    echo "$litellm_pin" >"$tools/litellm/pin"
}

# install_conda_tools FOLDER PIN...
install_conda_tools() {
    local prefix=$tools/$1 installer
    shift
    [[ $(cat "$prefix/pins" 2>/dev/null) != "$*" ]] || return 0
    if ! installer=$(command -v micromamba || command -v mamba || command -v conda); then
        has buf && has gitea && has grpcurl && has helm && has minio && has prometheus && has weed && return
        echo "install micromamba, or put buf, gitea, grpcurl, helm, minio, prometheus and weed on PATH, then try again" >&2
        exit 1
    fi
    echo "installing $*"
    rm -rf "$prefix"
    "$installer" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@"
    echo "$*" >"$prefix/pins"
}

# They are unpacked and not installed, since they would bring Node.js along.
install_console_libraries() {
    [[ $(cat "$tools/node_modules/pins" 2>/dev/null) != "${console_libraries[*]}" ]] || return 0
    if ! has apt-get; then
        echo "without apt, the console can be tested but not built or linted" >&2
        return 0
    fi
    echo "installing ${console_libraries[*]}"
    local folder package
    folder=$(mktemp --directory)
    chmod 777 "$folder"
    as_root apt-get update -qq
    (cd "$folder" && apt-get download -qq "${console_libraries[@]}")
    for package in "$folder"/*.deb; do dpkg --extract "$package" "$folder/root"; done
    rm -rf "$tools/node_modules"
    cp -r "$folder/root/usr/share/nodejs" "$tools/node_modules"
    cp -r "$tools"/node_modules/markdown-it/node_modules/@types/* "$tools/node_modules/@types/"
    rm -rf "$folder"
    echo "${console_libraries[*]}" >"$tools/node_modules/pins"
}

link_programs() {
    local program
    for program in conda/bin/{buf,gitea,grpcurl,minio,weed} kubernetes/bin/{helm,kubectl,prometheus} \
        litellm/bin/litellm venv/bin/{mypy,protoc-gen-mypy,protoc-gen-mypy_grpc,ruff}; do
        [[ ! -e $tools/$program ]] || ln -sf "../$program" "$tools/bin/"
    done
    # Python would not find its environment through a link, and PATH has a `python3` of its own.
    printf '#!/bin/sh\nexec "%s" "$@"\n' "$tools/venv/bin/python" >"$tools/cairn-python"
    chmod +x "$tools/cairn-python"
    mv "$tools/cairn-python" "$tools/bin/"
}

mkdir -p "$tools/bin"
exec 9>"$cache/tools.lock"
flock 9
install_debian_packages
install_python_tools
install_litellm
install_conda_tools conda "${conda_pins[@]}"
install_conda_tools kubernetes "${kubernetes_pins[@]}"
install_console_libraries
link_programs
