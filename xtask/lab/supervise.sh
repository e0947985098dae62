# The guest's pid 1, once its root is in place: runs the job, and tells the host how it ended.
set -eu
[ $$ = 1 ]
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root LANG=C.UTF-8

while /run/busybox touch /lab/.pulse; do /run/busybox sleep 5; done &
# There is no udev to make the device nodes, and the probes need btrfs's types as they load.
/sbin/modprobe --all btrfs loop tun

# A port can be opened only once, which would break `>/dev/stderr`.
mkfifo /run/output
cat /run/output >"$(echo /dev/vport*p1)" &
relay=$!
status=0
/bin/sh /lab/.job </dev/null >/run/output 2>&1 || status=$?

# What the job left running holds the pipe open, and the last of the output must get through.
for process in /proc/[0-9]*; do
    case ${process#/proc/} in
    1 | "$relay") ;;
    *) kill -KILL "${process#/proc/}" 2>/dev/null || true ;;
    esac
done
wait "$relay"
echo "$status" >/lab/.status
exec /run/busybox poweroff -n -f
