#!/bin/sh
# An mmdebstrap hook: makes the tree at $1 fit for a sandbox, and clears the host's traces from it.
set -eu
root=$1

mkdir -p "$root/app"
echo sandbox >"$root/etc/hostname"
printf '127.0.0.1 localhost sandbox\n::1 localhost ip6-localhost ip6-loopback\n' >"$root/etc/hosts"
# It may be a copy of the host's symlink, which a plain redirection would follow out of the tree.
rm -f "$root/etc/resolv.conf"
: >"$root/etc/resolv.conf"
# A sandbox has only loopback, so apt should fail at once.
echo 'Acquire::Retries "0";' >"$root/etc/apt/apt.conf.d/80-no-retries"
