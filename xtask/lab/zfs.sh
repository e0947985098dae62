#!/bin/sh
# Takes OpenZFS from the tree at $1, where DKMS has built it, and adds it to the kernel at $2.
set -eu
tree=$1 out=$2
release=$(ls "$out/lib/modules")

cp -r "$tree/usr/lib/modules/$release/updates" "$out/lib/modules/$release/"
# The guest would spend half a minute unpacking them.
find "$out/lib/modules/$release/updates" -name '*.xz' -exec xz --decompress {} +
depmod --basedir "$out" "$release"

# The tools need a newer C library than the host may have, so they bring their own.
mkdir -p "$out/zfs/bin" "$out/zfs/lib"
for tool in zfs zpool; do
    for file in "/usr/sbin/$tool" $(chroot "$tree" ldd "/usr/sbin/$tool" | grep -o '/[^ ]*'); do
        cp "$tree$(chroot "$tree" realpath "$file")" "$out/zfs/lib/${file##*/}"
    done
    cat >"$out/zfs/bin/$tool" <<END
#!/bin/sh
lib=\${0%/*}/../lib
exec "\$lib/ld-linux-x86-64.so.2" --library-path "\$lib" "\$lib/$tool" "\$@"
END
    chmod +x "$out/zfs/bin/$tool"
done
