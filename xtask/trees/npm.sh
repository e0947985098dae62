#!/bin/sh
# An mmdebstrap hook: lets `npm install express` work with no network in the tree at $1.
set -eu
root=$1
work=/tmp/prime

mkdir "$root$work"
# The host may reach the registry through a proxy that only its own certificates vouch for.
cp "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}" "$root$work/certificates"
for wanted in express@latest express@4; do
    chroot "$root" env -i HOME=/root PATH=/usr/bin:/bin NODE_EXTRA_CA_CERTS="$work/certificates" \
        https_proxy="${https_proxy:-${HTTPS_PROXY:-}}" \
        npm install --prefix "$work/$wanted" --no-audit --no-fund --no-update-notifier \
        --ignore-scripts "$wanted"
done
rm -rf "${root:?}$work" "$root/root/.npm/_logs"
printf 'offline=true\nupdate-notifier=false\n' >>"$root/etc/npmrc"
