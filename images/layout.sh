#!/bin/sh
# Runs as root in the base image, and gives it the users, folders and commands that the supervisor expects.
set -eu

# Many images already use these ids, for users whose home is elsewhere.
touch /etc/passwd /etc/group
sed -i -E '/^(agent|cairn-relay):/d; /^[^:]*:[^:]*:100[01]:/d' /etc/passwd /etc/group
echo 'agent:x:1000:1000::/home/agent:/bin/bash' >>/etc/passwd
echo 'cairn-relay:x:1001:1001::/nonexistent:/bin/false' >>/etc/passwd
printf '%s\n' 'agent:x:1000:' 'cairn-relay:x:1001:' >>/etc/group

for folder in /workspace /home/agent /state; do
    mkdir -p "$folder"
    if [ -n "$(ls -A "$folder")" ]; then
        echo "the base image has files in $folder, which belongs to each session; put them elsewhere" >&2
        exit 1
    fi
    chown 1000:1000 "$folder"
    chmod 755 "$folder"
done

# A new volume takes its owner and its files from the folder that it is mounted on.
for folder in layer upper/workspace upper/home; do
    mkdir -p "/opt/cairn/$folder"
    chown 1000:1000 "/opt/cairn/$folder"
done
# In a pod, it hides a file that the agent must not write to.
mkdir -p /opt/cairn/closed
chmod 700 /opt/cairn/closed
mkdir -p /opt/cairn/network
printf '%s\n' '127.0.0.1 localhost' '::1 localhost ip6-localhost ip6-loopback' '127.0.0.1 sandbox' >/opt/cairn/network/hosts
chmod a+rX /opt/cairn /opt/cairn/network /opt/cairn/network/hosts

# Some libraries refuse to start without one. Every sandbox has the same, as it has the same host name.
[ -s /etc/machine-id ] || echo 'ca1a4ca1a4ca1a4ca1a4ca1a4ca1a400' >/etc/machine-id

mkdir -p /usr/local/bin
ln -sf /opt/cairn/claude/claude /opt/cairn/codex/bin/codex /usr/local/bin/
