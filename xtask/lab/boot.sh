# The guest's pid 1, under busybox: builds a root from the host's, runs the job, and powers off.
# The host puts CACHE and MODULES before this text. If it fails the kernel panics.
set -eu
[ $$ = 1 ]

mkdir -p /dev /host /disk /new
mount -t devtmpfs dev /dev
# Nothing that the guest reads should change under it, so it may cache all of it.
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose host /host
mount -t ext4 -o noatime,noinit_itable /dev/vda /disk
mkdir /disk/.upper /disk/.work /disk/.tmp
mount -t overlay -o lowerdir=/host,upperdir=/disk/.upper,workdir=/disk/.work root /new

bind() {
    mkdir -p "/new$2"
    mount -o bind "$1" "/new$2"
}
bind /host /host
bind /lab /lab
bind "/host$MODULES" /usr/lib/modules
# The trees are on the disk, since 9p takes several round trips for each file.
bind /disk/test-root "$CACHE/test-root"
bind /disk/cases-root "$CACHE/cases-root"
# The tests keep their state here. A checkout that is under it on the host stays reachable.
chmod 1777 /disk/.tmp
find /host/var/tmp -mindepth 1 -maxdepth 1 -exec ln -s {} /disk/.tmp/ \;
bind /disk/.tmp /var/tmp

cd /new
mount -t proc proc proc
mount -t sysfs sys sys
mount -t cgroup2 -o nsdelegate cgroup2 sys/fs/cgroup
mount -t tracefs tracefs sys/kernel/tracing
mount -t tmpfs -o mode=755 run run
mount -o move /dev dev
mkdir dev/pts dev/shm
mount -t devpts -o gid=5,mode=620,ptmxmode=666 devpts dev/pts
mount -t tmpfs shm dev/shm
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
# As systemd leaves them.
echo '+cpu +memory +pids' >sys/fs/cgroup/cgroup.subtree_control
mount --make-rshared /new
ip link set lo up
hostname lab

cp /bin/busybox run/
exec switch_root /new /run/busybox sh /lab/.supervise
