#!/usr/bin/env bash
# Runs a command, such as `cargo test`, against another container engine than the machine's own. It needs root.
#
# The engine is installed into ~/.cache/cairn/engines, and runs with the command in a network namespace of their own. The
# machine's Docker builds the sandbox image for it.
#
# Usage: with-test-engine.sh podman|docker-26|gvisor COMMAND...
set -euo pipefail
engine=${1:?usage: with-test-engine.sh podman|docker-26|gvisor COMMAND...}
shift
home=$HOME/.cache/cairn/engines/$engine runtime=$(mktemp --directory)
mkdir -p "$home"

case $engine in
podman)
    [[ -e $home/programs ]] || micromamba create --quiet --yes --prefix "$home/programs" --override-channels --channel conda-forge podman=5.8.2
    install -D --target-directory="$home/.config/containers" "$home/programs/etc/containers/policy.json"
    cat >"$home/.config/containers/containers.conf" <<TOML
containers.default_ulimits = []
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
conmon_path = ["$home/programs/bin/conmon"]
helper_binaries_dir = ["$home/programs/lib/podman"]
TOML
    daemon=(env HOME="$home" CONTAINERS_CONF="$home/.config/containers/containers.conf" PATH="$home/programs/bin:$PATH"
        podman --root "$home/root" system service --time 0 "unix://$runtime/socket")
    ;;
docker-26 | gvisor)
    # They are Debian 13's, fetched with a copy of this Debian 12's own list of sources.
    if [[ ! -e $home/programs ]]; then
        sed 's/bookworm/trixie/g' /etc/apt/sources.list.d/debian.sources >"$runtime/trixie.sources"
        options=(-qq -o "Dir::Etc::SourceParts=$runtime" -o Dir::Etc::SourceList=- -o "Dir::State::Lists=$runtime/lists" -o Dir::Cache=- -o APT::Sandbox::User=root)
        mkdir -p "$runtime/lists/partial"
        (cd "$runtime" && apt-get "${options[@]}" update && apt-get "${options[@]}" download docker.io runsc)
        for package in "$runtime"/*.deb; do dpkg --extract "$package" "$home/programs"; done
    fi
    echo '{}' >"$runtime/daemon.json"
    [[ $engine != gvisor ]] || cat >"$runtime/daemon.json" <<JSON
{ "default-runtime": "runsc", "runtimes": { "runsc": { "path": "$home/programs/usr/bin/runsc", "runtimeArgs": ["--network=none"] } } }
JSON
    daemon=("$home/programs/usr/sbin/dockerd" --config-file "$runtime/daemon.json" --data-root "$home/root" --host "unix://$runtime/socket")
    ;;
*) echo "the engines are podman, docker-26 and gvisor" >&2 && exit 2 ;;
esac

cargo fetch --locked --quiet --target "$(rustc --print host-tuple)"
export CAIRN_TEST_IMAGE=cairn-test:engines
"${CARGO_TARGET_DIR:-target}/debug/cairn" image build --tag "$CAIRN_TEST_IMAGE" >/dev/null

# With a /run and a /var/lib of its own, it cannot meet the machine's engine.
setsid unshare --mount --net sh -c 'ip link set lo up && mount -t tmpfs - /run && mount -t tmpfs - /var/lib && exec "$@"' - \
    "${daemon[@]}" >"$home/log" 2>&1 </dev/null &
pid=$!
other=(env "DOCKER_HOST=unix://$runtime/socket")

stop() {
    "${other[@]}" docker ps --all --quiet | xargs --no-run-if-empty "${other[@]}" docker rm --force --volumes >/dev/null || true
    kill "$pid" || true
    wait "$pid" || true
    rm -rf "$runtime"
}
trap stop EXIT

"${other[@]}" timeout 60 sh -c 'until docker version >/dev/null 2>&1; do sleep 0.1; done' || { echo "$engine did not start; see $home/log" >&2 && exit 1; }
docker save "$CAIRN_TEST_IMAGE" | "${other[@]}" docker load --quiet
nsenter --net="/proc/$pid/ns/net" "${other[@]}" "$@"
