#!/bin/sh
# Unpacks Debian's adb and adbd, with the libraries that this system lacks, into the folder $1.
# It installs nothing, and leaves apt's own lists alone.
set -eu

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/lists/partial" "$work/archives/partial" "$work/sources"
cp /etc/apt/sources.list.d/* "$work/sources" 2>/dev/null || true

release=
if grep -qx VERSION_CODENAME=bookworm /etc/os-release; then  # Debian 12 has adbd only in backports
    release=--target-release=bookworm-backports
    grep -qrs '^[^#]*bookworm-backports' /etc/apt/sources.list "$work/sources" ||
        echo 'deb http://deb.debian.org/debian bookworm-backports main' >"$work/sources/backports.list"
fi

private_apt() {
    apt-get -qq -o Dir::Etc::SourceParts="$work/sources" -o Dir::State::Lists="$work/lists" \
        -o Dir::Cache="$work" -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)" "$@"
}
private_apt update
private_apt install --download-only --reinstall --no-install-recommends $release adb adbd

for package in "$work"/archives/*.deb; do
    dpkg -x "$package" "$work/root"
done
mv "$work/root" "$1"
