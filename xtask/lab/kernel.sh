#!/bin/sh
# Turns a kernel's unpacked packages at $1 into what QEMU boots, at $2. $3 is the initramfs's init.
set -eu
packages=$1 out=$2 init=$3
initramfs=$packages/initramfs

# Debian 13 keeps under /usr what Debian 12 keeps at the top.
prefix=$packages/usr
[ -d "$prefix/lib/modules" ] || prefix=$packages
release=$(ls "$prefix/lib/modules")

mkdir -p "$out/lib" "$initramfs/bin" "$initramfs/modules"
mv "$prefix/lib/modules" "$out/lib/"
cp "$packages/boot/vmlinuz-$release" "$out/vmlinuz"
cp "$packages/boot/config-$release" "$out/config"
depmod --basedir "$out" "$release"

# Enough to reach the host's files, numbered in the order in which they load. The host's own
# modprobe settings have no say.
modprobe --config /dev/null --dirname "$out" --set-version "$release" --show-depends --all \
    virtio_pci virtio_blk virtio_console 9pnet_virtio 9p overlay crc32c_generic ext4 \
    >"$packages/depends"
awk '$1 == "insmod" && !seen[$2]++ { printf "%02d %s\n", ++n, $2 }' "$packages/depends" |
    while read -r number module; do
        xz --decompress --force --stdout "$module" >"$initramfs/modules/$number.ko"
    done

cp "$prefix/bin/busybox" "$initramfs/bin/"
install -m 755 "$init" "$initramfs/init"
cd "$initramfs"
find . | bin/busybox cpio -o -H newc >"$out/initramfs"
