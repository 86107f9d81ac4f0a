#!/usr/bin/env bash
# The first process of the test node, which scripts/with-test-node.sh starts in new namespaces.
# Usage: boot.sh STATE IMAGES
set -euo pipefail
recipe=$(dirname "$0") state=$1 images=$2
address=10.77.0.1
cd "$state"
export KUBECONFIG=$state/kubeconfig HOME=$state

# What the node writes must stay in its folder, and what it reads of /sys and /run must be its own.
hide_the_host() {
    local controller setting
    mount --make-rshared /
    mkdir lib log
    mount --bind lib /var/lib
    mount --bind log /var/log
    mount -t tmpfs - /run
    mount --bind /dev/null /dev/kmsg
    mount -t sysfs -o ro - /sys
    mount -t tmpfs - /sys/fs/cgroup
    mapfile -t controllers < <(cut -d: -f2 /proc/self/cgroup | grep .)
    for controller in "${controllers[@]}"; do
        mkdir "/sys/fs/cgroup/${controller#name=}"
        mount -t cgroup -o "${controller/name=/none,name=}" - "/sys/fs/cgroup/${controller#name=}"
    done
    # The kubelet would set these for the whole host. It is shown files that already have its values.
    for setting in kernel/panic:10 kernel/panic_on_oops:1 kernel/keys/root_maxbytes:25000000 kernel/keys/root_maxkeys:1000000 \
        vm/overcommit_memory:1 vm/panic_on_oom:0; do
        echo "${setting#*:}" >"/run/${setting//\//-}"
        mount --bind "/run/${setting//\//-}" "/proc/sys/${setting%:*}"
    done
    hostname node
}

# A pod reaches the tests' servers, which listen on loopback, at the node's address.
make_network() {
    ip link set lo up
    ip address add "$address/32" dev lo
    ip route add 10.78.0.0/24 dev lo src "$address"
    sysctl --quiet net.ipv4.ip_forward=1 net.ipv4.conf.all.route_localnet=1
    iptables -t nat -A PREROUTING -d "$address" -p tcp ! --dport 6443 -j DNAT --to-destination 127.0.0.1
}

# One certificate serves every component, and is the administrator's.
make_credentials() {
    local key=(-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -noenc)
    openssl req -x509 "${key[@]}" -keyout ca.key -out ca.pem -subj /CN=cairn-test-node
    openssl req -x509 "${key[@]}" -keyout node.key -out node.pem -subj /CN=node/O=system:masters -CA ca.pem -CAkey ca.key \
        -addext basicConstraints=CA:false -addext "subjectAltName=IP:$address,IP:10.78.0.1" \
        -addext extendedKeyUsage=clientAuth,serverAuth
    kubectl config set-cluster test --server "https://$address:6443" --certificate-authority ca.pem --embed-certs
    kubectl config set-credentials test --client-certificate node.pem --client-key node.key --embed-certs
    kubectl config set-context test --cluster test --user test
    kubectl config use-context test
}

start() {
    "$@" >"$1.log" 2>&1 &
}

retry() {
    until "$@" >/dev/null 2>&1; do sleep 0.3; done
}

hide_the_host
make_network
make_credentials
for file in containerd.toml kubelet.yaml pods.conflist; do sed "s|@STATE@|$state|; s|@IMAGES@|$images|" "$recipe/$file" >"$file"; done

start containerd --config containerd.toml
start etcd --data-dir /run/etcd
start kube-apiserver --advertise-address "$address" --service-cluster-ip-range 10.78.0.0/24 --etcd-servers http://localhost:2379 \
    --authorization-mode RBAC --client-ca-file ca.pem --tls-cert-file node.pem --tls-private-key-file node.key \
    --kubelet-client-certificate node.pem --kubelet-client-key node.key --kubelet-preferred-address-types InternalIP \
    --service-account-issuer "https://$address" --service-account-key-file ca.pem --service-account-signing-key-file ca.key
retry ctr --address containerd.sock --namespace k8s.io images import pause.tar
retry kubectl get --raw /readyz
controlling=(--kubeconfig kubeconfig --leader-elect=false --secure-port 0)
start kube-scheduler "${controlling[@]}"
start kube-controller-manager "${controlling[@]}" --root-ca-file ca.pem --flex-volume-plugin-dir /var/lib/flex
start kubelet --kubeconfig kubeconfig --config kubelet.yaml --node-ip "$address"
start kube-proxy --kubeconfig kubeconfig --oom-score-adj 0 --conntrack-max-per-core 0 \
    --conntrack-tcp-timeout-close-wait 0 --conntrack-tcp-timeout-established 0
retry kubectl wait node/node --for condition=Ready
retry kubectl get serviceaccount/default configmap/kube-root-ca.crt
touch ready
wait
