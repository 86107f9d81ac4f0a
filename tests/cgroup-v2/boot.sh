#!/usr/bin/env bash
# Boots Debian's kernel under QEMU, with a supervisor in a cgroup v2 of 64 MiB. Standard input and output are its pipe.
# Usage: boot.sh SUPERVISOR SCRATCH_FOLDER
set -euo pipefail
supervisor=$(realpath "$1") recipe=$(realpath "$(dirname "$0")") kernel=$HOME/.cache/cairn/kernel
cd "$2"

if [[ ! -e $kernel ]]; then
    apt-get -qq download "$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-image/ { print $2 }')" >&2
    dpkg --fsys-tarfile ./*.deb | tar --extract --to-stdout --wildcards './boot/vmlinuz-*' >vmlinuz
    mv vmlinuz "$kernel"
fi

mkdir -p root/{bin,dev,proc,sys,tmp,workspace,home/agent,state,usr/local/bin}
programs=(/bin/bash /bin/cat /usr/bin/unshare /usr/bin/setpriv)
ldd "${programs[@]}" | grep -o '/lib[^ ]*' | sort --unique | xargs cp --parents --target-directory=root
cp "${programs[@]}" /bin/busybox root/bin/
cp "$recipe/init.sh" root/init
install --strip "$supervisor" root/usr/local/bin/cairn-supervisor
(cd root && find . | busybox cpio -o -H newc 2>/dev/null) >initrd

exec qemu-system-x86_64 -accel tcg -cpu max -m 2048 -nodefaults -display none -no-reboot \
    -serial file:console -chardev stdio,id=pipe,signal=off -serial chardev:pipe \
    -kernel "$kernel" -initrd initrd -append 'console=ttyS0 panic=-1 quiet'
