# Comes before a job that uses ZFS. The guest has no udev, so the pool is on a file.
modprobe zfs &&
    truncate -s 32G /var/tmp/lab.vdev &&
    zpool create -o cachefile=none -m none lab /var/tmp/lab.vdev || exit
export TURNPOINT_TEST_ZFS=lab
