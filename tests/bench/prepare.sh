#!/usr/bin/env bash
# Makes the benchmark's workspaces and installs its peers, once, in ~/.cache/cairn/bench. It needs Debian 12
# and micromamba. With the argument `usual`, it makes only that workspace.
set -euo pipefail

bench=$HOME/.cache/cairn/bench
agno=agno==3.1.10
mkdir -p "$bench"
cd "$bench"

# Runs a function that fills a folder, unless that folder is already there.
make_once() {
    [[ ! -d $1 ]] || return 0
    echo "making $1"
    rm -rf partial && mkdir partial
    "${@:2}" partial
    mv partial "$1"
}

usual() {
    python3 -m pip install --quiet --no-compile --no-deps --target "$1" \
        django==5.2 numpy==2.2.6 pandas==2.2.3 sympy==1.14.0 botocore==1.38.0 ansible-core==2.18.6 plotly==5.24.1
}

large() {
    apt-get download -qq linux-source-6.1
    dpkg-deb --fsys-tarfile linux-source-6.1_*.deb | tar -xO ./usr/src/linux-source-6.1.tar.xz |
        tar -xJ --strip-components=1 -C "$1"
    rm linux-source-6.1_*.deb
}

# Packed, as a server has it. The workspace's own ignore rules would leave files out.
repository() {
    local git=(git --git-dir="$2" --work-tree="$1" -c gc.auto=0 -c user.name=Bench -c user.email=bench@example.invalid)
    git init --quiet --bare --initial-branch=trunk "$2"
    "${git[@]}" add --all --force
    "${git[@]}" commit --quiet --message All
    "${git[@]}" gc --quiet
}

wheel() {
    python3 -m pip download --quiet --no-deps --dest "$1" idna==3.10
}

agno_host() {
    python3 -m pip install --quiet --target "$1" "${agno/==/[os,postgres]==}" 'psycopg[binary]' sqlalchemy greenlet
}

agno_guest() {
    python3 -m pip install --quiet --target "$1/site" "$agno" sqlalchemy aiosqlite greenlet
    cat >"$1/Dockerfile" <<'DOCKERFILE'
ARG BASE
FROM $BASE
USER 0
COPY site /usr/local/lib/python3.11/dist-packages
RUN ln -sf python3 /usr/bin/python && install -d -o 1000 -g 1000 /workspace /runtime
USER 1000
ENTRYPOINT []
DOCKERFILE
}

make_once usual usual
[[ ${1:-} != usual ]] || exit 0

if ! command -v zstd >/dev/null; then
    as_root=()
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get install -qq --yes zstd
fi
[[ -x restic/bin/restic ]] ||
    micromamba create --quiet --yes --prefix "$bench/restic" --override-channels --channel conda-forge restic=0.18.1
make_once large large
make_once usual.git repository usual
make_once large.git repository large
make_once wheel wheel
make_once agno-host agno_host
make_once agno-guest agno_guest
