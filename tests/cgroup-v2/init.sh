#!/bin/bash
# The first process of the machine that boot.sh starts. It confines the supervisor as a container engine would.
set -eu
export PATH=/usr/local/bin:/bin
for program in head ip mkdir mount stty tail; do busybox ln -s busybox "/bin/$program"; done
mount -t devtmpfs - /dev
mount -t proc - /proc
mount -t sysfs - /sys
mount -t cgroup2 - /sys/fs/cgroup
for folder in /workspace /home/agent /state /tmp; do mount -t tmpfs -o uid=1000,gid=1000,mode=755 - "$folder"; done
ip link set lo up

echo +memory >/sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/sandbox
echo 64M >/sys/fs/cgroup/sandbox/memory.max

confine() {
    echo "$BASHPID" >/sys/fs/cgroup/sandbox/cgroup.procs
    exec unshare --cgroup --pid --fork --mount-proc --propagation unchanged bash -ec '
        busybox umount /sys/fs/cgroup
        mount -t cgroup2 -o ro - /sys/fs/cgroup
        exec setpriv --reuid=1000 --regid=1000 --clear-groups --no-new-privs cairn-supervisor attached'
}

exec 3<>/dev/ttyS1
stty raw -echo <&3
# The supervisor takes only pipes.
cat <&3 | confine | cat >&3
