#!/usr/bin/env bash
# Runs a command, such as `cargo test`, on the network of a real Kubernetes node of its own, and then removes the node.
#
# The node is containerd, etcd and Kubernetes' own programs, in namespaces of their own and with no route out. It needs
# root and cgroup v1. It pulls no image, and keeps those that it is given in ~/.cache/cairn/node. The command finds it
# through KUBECONFIG, and CAIRN_TEST_NODE, a folder with containerd's socket and the logs.
#
# Usage: with-test-node.sh COMMAND...
set -euo pipefail
recipe=$(realpath "$(dirname "$0")/../tests/node")
cache=$HOME/.cache/cairn
export PATH=$cache/tools/kubernetes/bin:$PATH:/usr/sbin

[[ $EUID == 0 && -d /sys/fs/cgroup/memory ]] || { echo "the test node needs root, and a host with cgroup v1" >&2 && exit 1; }
mkdir -p "$cache/node"
exec 8>"$cache/node.lock"
flock --nonblock 8 || { echo "waiting for another test node to stop" >&2 && flock 8; }

CAIRN_TEST_NODE=$(mktemp --directory)
export CAIRN_TEST_NODE KUBECONFIG=$CAIRN_TEST_NODE/kubeconfig
groups=()
while IFS=: read -r _ controller path; do
    [[ -z $controller ]] || groups+=("/sys/fs/cgroup/${controller#name=}${path%/}/cairn-node-$$")
done </proc/self/cgroup

# The kubelet makes cgroups at the root of what it sees, so the node gets a root of its own below ours.
start_node() {
    local group
    for group in "${groups[@]}"; do
        mkdir "$group"
        [[ ! -e $group/cpuset.cpus ]] || cp "$group"/../cpuset.{cpus,mems} "$group/"
        echo "$BASHPID" >"$group/cgroup.procs"
    done
    exec setsid unshare --cgroup --ipc --mount --net --pid --uts --fork --kill-child --mount-proc \
        "$recipe/boot.sh" "$CAIRN_TEST_NODE" "$cache/node"
}

# Ending the first process of a namespace ends all the others.
stop_node() {
    local status=$?
    kill -KILL "$node" 2>/dev/null || true
    wait "$node" 2>/dev/null || true
    # shellcheck disable=SC2016
    timeout 60 sh -c 'until find "$@" -depth -type d -exec rmdir {} + 2>/dev/null || ! ls -d "$@" 2>/dev/null | grep -q .; do sleep 0.2; done' - "${groups[@]}"
    if ((status == 0)); then rm -rf "$CAIRN_TEST_NODE"; else echo "the node's logs are in $CAIRN_TEST_NODE" >&2; fi
}

# The namespace has no route out, so download now what the command will need.
cargo fetch --locked --quiet --target "$(rustc --print host-tuple)"
[[ -n ${CAIRN_TEST_IMAGE:-} ]] || "${CARGO_TARGET_DIR:-target}/debug/cairn" image build --tag cairn-test:debug >/dev/null
# Each pod begins with a container that only holds its namespaces.
printf 'FROM scratch\nCOPY busybox /\nUSER 65535\nENTRYPOINT ["/busybox", "sleep", "inf"]\n' >"$CAIRN_TEST_NODE/Dockerfile"
cp /bin/busybox "$CAIRN_TEST_NODE/"
docker build --quiet --tag cairn-test:pause "$CAIRN_TEST_NODE" >/dev/null 2>&1
docker save --output "$CAIRN_TEST_NODE/pause.tar" cairn-test:pause

start_node >"$CAIRN_TEST_NODE/boot.log" 2>&1 </dev/null 8>&- &
node=$!
trap stop_node EXIT
deadline=$((SECONDS + 180))
until [[ -e $CAIRN_TEST_NODE/ready ]]; do
    [[ $SECONDS -lt $deadline && -d /proc/$node ]] || { echo "the test node did not start" >&2 && exit 1; }
    sleep 0.2
done
nsenter --net="/proc/$node/ns/net" "$@" 8>&-
