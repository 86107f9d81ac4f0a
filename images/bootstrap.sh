#!/usr/bin/env bash
# Writes the default base's root file system to stdout, as a tar archive, without an image registry.
# Usage: bootstrap.sh SUITE ARCHITECTURE
set -euo pipefail
suite=$1 architecture=$2

install_mmdebstrap() {
    local as_root=()
    ((EUID == 0)) || as_root=(sudo --non-interactive)
    "${as_root[@]}" apt-get update && "${as_root[@]}" apt-get install --yes --no-install-recommends mmdebstrap
}

if ! command -v mmdebstrap >/dev/null && ! install_mmdebstrap >&2; then
    echo "mmdebstrap is missing and could not be installed; run: sudo apt-get install mmdebstrap" >&2
    exit 1
fi

# The host's own mirror of one Debian archive, since a host that cannot pull may reach no other.
mirror_of() {
    # shellcheck disable=SC2016 # apt expands these
    apt-get indextargets --no-release-info --format '$(REPO_URI) $(COMPONENT)' |
        awk -v ending="/$1/\$" '$1 ~ ending && $2 == "main" && !found++ { print $1 }'
}

# With no sources, mmdebstrap uses its default mirror.
sources=()
main=$(mirror_of debian) security=$(mirror_of debian-security)
[[ -z $main ]] || sources+=("deb $main $suite main" "deb $main $suite-updates main")
[[ -z $main || -z $security ]] || sources+=("deb $security $suite-security main")

options=()
while read -r setting; do
    options+=("--aptopt=$setting")
done < <(apt-config dump | grep -iE '^Acquire::(https?::Proxy|Check-Valid-Until|Check-Date) ')

# shellcheck disable=SC2016 # mmdebstrap gives each hook the root as $1
mmdebstrap --variant=apt --format=tar --architectures="$architecture" "${options[@]}" \
    --include="$(paste -sd, "$(dirname "$0")/packages.txt")" \
    --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --customize-hook='rm -f "$1/etc/apt/apt.conf.d/99mmdebstrap"' \
    "$suite" - "${sources[@]}"
