#!/bin/busybox sh
# The guest's first program. It only reaches the exchange folder, so that the rest of the boot can
# change without a new initramfs. If it fails the kernel panics, which the host reports.
set -eu
/bin/busybox --install -s /bin
export PATH=/bin

for module in /modules/*.ko; do
    insmod "$module"
done
mkdir /lab
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000 lab /lab
exec sh /lab/.boot
