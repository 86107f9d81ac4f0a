#!/usr/bin/env bash
# Runs a command, such as `cargo test`, against a Docker daemon that starts containers quickly.
#
# That is normally the machine's own daemon. But one on the fuse-overlayfs or vfs storage driver, as is common in CI,
# shares no page cache between containers, and the suite starts hundreds. So if this user is root and the kernel has
# overlayfs, the command gets a private daemon on overlay2 instead, which keeps its images in ~/.cache/cairn/docker.
# Both run in a network namespace of their own, so the machine's bridges and firewall rules are left alone.
#
# Usage: with-test-docker.sh COMMAND...
set -euo pipefail

data=$HOME/.cache/cairn/docker

is_slow() {
    [[ $(docker info --format '{{.Driver}}') =~ ^(fuse-overlayfs|vfs)$ ]]
}

can_start_daemon() {
    ((EUID == 0)) && command -v dockerd >/dev/null && command -v ip >/dev/null || return 1
    mkdir -p "$data"/probe/{lower,upper,work,merged}
    (cd "$data/probe" && unshare --mount --net mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work - merged)
}

if ! is_slow || ! can_start_daemon 2>/dev/null; then
    exec "$@"
fi

exec 9>"$data.lock"
flock --nonblock 9 || { echo "waiting for another test run to finish" >&2 && flock 9; }

runtime=$(mktemp --directory)
export DOCKER_HOST=unix://$runtime/docker.sock
echo '{}' >"$runtime/daemon.json"
# It has a session of its own, so that Ctrl-C ends only the command and `stop_daemon` can still clean up. The Go settings
# suit the many short-lived helpers that it starts for each container.
GOGC=1000 GOMAXPROCS=1 setsid unshare --mount --net sh -c 'ip link set lo up && exec "$@"' - \
    dockerd --config-file="$runtime/daemon.json" --host="$DOCKER_HOST" --pidfile="$runtime/pid" \
    --exec-root="$runtime/exec" --data-root="$data/root" --storage-driver=overlay2 \
    --containerd-namespace=cairn-tests --containerd-plugins-namespace=cairn-tests-plugins \
    >"$data/log" 2>&1 </dev/null &
daemon=$!

stop_daemon() {
    docker ps --all --quiet | xargs --no-run-if-empty docker rm --force --volumes >/dev/null || true
    kill "$daemon" || true
    wait "$daemon" || true
    rm -rf "$runtime"
}
trap stop_daemon EXIT

if ! timeout 60 sh -c 'until docker version >/dev/null 2>&1; do sleep 0.1; done'; then
    echo "the tests' Docker daemon did not start; see $data/log" >&2
    exit 1
fi

# The namespace has no route out, so download now what the command will need.
cargo fetch --locked --quiet --target "$(rustc --print host-tuple)"
# The upgrade test also builds the last release's image, whose packages may differ.
for programs in "${CARGO_TARGET_DIR:-target}/debug" ${CAIRN_TEST_RELEASE:+"$CAIRN_TEST_RELEASE"}; do
    "$programs/cairn" image build --tag "cairn-test:$(basename "$programs")" >"$data/image.log" 2>&1 ||
        { cat "$data/image.log" >&2 && exit 1; }
done

nsenter --net="/proc/$daemon/ns/net" "$@" 9>&-
