#!/bin/sh
# Turns Debian's unpacked kernel packages at $1 into a microVM's `vmlinux` and `initramfs`, at $2.
set -eu
packages=$1 out=$2
release=$(ls "$packages/usr/lib/modules")
image=$packages/boot/vmlinuz-$release
initramfs=$packages/initramfs
mkdir -p "$out" "$initramfs/modules"

# Firecracker boots only an uncompressed kernel. The boot protocol's header says where that is packed,
# and its last four bytes are its size.
number() {
    od -An -tu"$2" -j "$1" -N "$2" "$image" | tr -d ' '
}
start=$((($(number 497 1) + 1) * 512 + $(number 584 4)))
tail -c +$((start + 1)) "$image" | head -c $(($(number 588 4) - 4)) >"$packages/payload"
case $(number "$start" 1) in
2) unpack=lz4 ;;
40) unpack=zstd ;;
*) unpack=xz ;;
esac
$unpack --decompress --stdout <"$packages/payload" >"$out/vmlinux"

# Numbered in the order in which they load. A guest can load no others, so this has those that programs
# expect the kernel to fetch for them too. The host's own modprobe settings have no say.
depmod --basedir "$packages/usr" "$release"
modprobe --config /dev/null --dirname "$packages/usr" --set-version "$release" --show-depends --all \
    virtio_mmio virtio_blk virtio_net vmw_vsock_virtio_transport crc32c_generic btrfs \
    tcp_diag udp_diag unix_diag >"$packages/depends"
awk '$1 == "insmod" && !seen[$2]++ { printf "%02d %s\n", ++n, $2 }' "$packages/depends" |
    while read -r number module; do
        xz --decompress --force --stdout "$module" >"$initramfs/modules/$number-$(basename "$module" .xz)"
    done
cd "$initramfs"
find modules | "$packages/usr/bin/busybox" cpio -o -H newc >"$out/initramfs"
