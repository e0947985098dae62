//! What a sandbox cannot do. Each check runs in a new one, and again after a restore of its
//! processes, and in a fork of that.

use std::{fs, os::unix::fs::MetadataExt, process::ExitCode};

use turnpoint_tests::{Daemon, Run, Sandbox, test_root, trial};

type Check = fn(&Sandbox);

const CHECKS: [(&str, &[&str], Check); 8] = [
    ("root is not the host's root", &[], root_is_not_the_hosts),
    ("init is out of reach", &[], init_is_out_of_reach),
    ("the host is masked", &[], the_host_is_masked),
    ("only loopback", &[], only_loopback),
    ("calls are refused on both ABIs", &[], calls_are_refused),
    ("the memory limit", &["--memory", "64M"], the_memory_limit),
    ("the process limit", &["--pids", "20"], the_process_limit),
    ("the CPU limit", &["--cpus", "0.5"], the_cpu_limit),
];

/// Prints the error of each call.
const CALLS: &str = r#"
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
static char block[4096] = "\0\0\0\0\0\0\0\0subvolume";
static void both(const char *name, long wide, long narrow, long a, long b, long c) {
    long result;
    errno = 0;
    syscall(wide, a, b, c);
    __asm__ volatile("int $0x80" : "=a"(result) : "a"(narrow), "b"(a), "c"(b), "d"(c) : "memory");
    printf("%s %s %s\n", name, strerrorname_np(errno), strerrorname_np(-(int)result));
}
int main(void) {
    both("io_uring", 425, 425, 1, (long)block + 64, 0);
    both("subvolume", 16, 54, open("/", O_RDONLY), 0x5000940e, (long)block);
    both("userns", 272, 310, 0x10000000, 0, 0);
    both("bpf", 321, 357, 0, 0, 0);
    both("dnotify", 72, 55, open("/", O_RDONLY), F_NOTIFY, DN_CREATE);
    both("mknod", 133, 14, (long)block + 8, 0060600, 0x700);
}
"#;

fn main() -> ExitCode {
    let trials = CHECKS.map(|(name, options, check)| {
        trial(name, move || {
            let sandbox = Sandbox::create(&Daemon::shared(), &test_root(), options);
            sandbox.sh("sleep 9999 >/dev/null 2>&1 &");
            check(&sandbox);
            sandbox.turn();
            sandbox.crash_and_restore();
            assert_eq!(sandbox.sh("pgrep -cx sleep"), "1");
            check(&sandbox);
            check(&sandbox.fork(&[]));
        })
    });
    turnpoint_tests::run(trials.into())
}

#[track_caller]
fn denied(sandbox: &Sandbox, script: &str, words: &str) {
    let ran = sandbox.shell(script).run();
    assert!(ran.code != Some(0) && ran.stderr.contains(words), "{ran:?}");
}

fn root_is_not_the_hosts(sandbox: &Sandbox) {
    let status =
        fs::read_to_string(format!("/proc/{}/status", sandbox.listed()["init_pid"])).unwrap();
    let uid = status.lines().find_map(|line| line.strip_prefix("Uid:")?.split_whitespace().next());
    assert!(uid.unwrap().parse::<u32>().unwrap() >= 1 << 30);
    // Docker's default set is a80425fb, and MKNOD is bit 27.
    let capabilities = sandbox.sh("awk '/^Cap(Prm|Eff|Bnd)/ {print $2}' /proc/self/status /proc/$(pgrep -x sleep)/status | uniq");
    assert_eq!(capabilities, "00000000a00425fb");
    assert_eq!(
        sandbox.sh("stat -c %u:%g /etc/passwd; chown 33 /etc/issue; stat -c %u /etc/issue"),
        "0:0\n33"
    );
    denied(sandbox, "mount -t tmpfs none /mnt", "permission denied");
    for entry in fs::read_dir(&sandbox.daemon.state_dir).unwrap().map(Result::unwrap) {
        assert_eq!(entry.metadata().unwrap().mode() & 0o077, 0, "{entry:?} is open to others");
    }
}

fn init_is_out_of_reach(sandbox: &Sandbox) {
    for script in ["cat /proc/1/mem", "cat /proc/1/environ", "cat /proc/1/fd/0"] {
        denied(sandbox, script, "Permission denied");
    }
    denied(sandbox, "chmod 777 /dev/init", "Read-only");
    denied(sandbox, "rm /dev/init", "busy");
    let impostor = "import socket; s = socket.socket(socket.AF_UNIX); s.connect('\\0turnpoint-init'); print(s.recv(9))";
    assert_eq!(sandbox.cli("exec", &["python3", "-c", impostor]).ok(), "b''");
    assert_eq!(sandbox.sh("kill -KILL 1; kill -STOP 1; kill -TERM 1; echo alive"), "alive");
}

fn the_host_is_masked(sandbox: &Sandbox) {
    assert_eq!(sandbox.sh("cat /proc/timer_list /proc/interrupts; ls -A /sys/firmware /sys/fs/cgroup | grep -v : | xargs"), "");
    assert_eq!(sandbox.cli("exec", &["ps", "-eo", "comm="]).ok(), "init\nsleep\nps");
    let devices = sandbox.sh("for path in /dev/*; do if [ -c $path -o -b $path ] && [ ! -L $path ]; then basename $path; fi; done | xargs");
    assert_eq!(devices, "full null random tty urandom zero");
    denied(sandbox, "echo other >/proc/sys/kernel/domainname", "Read-only");
    assert_eq!(sandbox.sh("head -c 3 /dev/zero /dev/urandom -q | wc -c"), "6");
}

fn only_loopback(sandbox: &Sandbox) {
    let interfaces = sandbox.sh("for path in /sys/class/net/*/flags; do if [ $(($(cat $path) & 1)) = 1 ]; then echo $path; fi; done");
    assert_eq!(interfaces, "/sys/class/net/lo/flags");
    assert_eq!(sandbox.sh("tail -n +2 /proc/net/route"), "");
    let script = "import socket; s = socket.create_server(('localhost', 80)); socket.create_connection(('localhost', 80)); print('up')";
    assert_eq!(sandbox.cli("exec", &["python3", "-c", script]).ok(), "up");
}

fn calls_are_refused(sandbox: &Sandbox) {
    let build = "cc -D_GNU_SOURCE -no-pie -x c - -o /tmp/calls && /tmp/calls";
    assert_eq!(
        sandbox.shell(build).start_with(CALLS.as_bytes()).finish().ok(),
        "io_uring ENOSYS ENOSYS\nsubvolume ENOTTY ENOTTY\nuserns EPERM EPERM\nbpf EPERM EPERM\ndnotify EINVAL EINVAL\nmknod EPERM EPERM"
    );
    assert_eq!(
        sandbox.sh("cp --reflink=always /etc/passwd /copy; cmp /etc/passwd /copy; echo shared"),
        "shared"
    );
}

fn the_memory_limit(sandbox: &Sandbox) {
    let touch = |megabytes: u32| {
        sandbox.cli("exec", &["python3", "-c", &format!("b'x' * ({megabytes} << 20)")]).code
    };
    assert_eq!([touch(20), touch(200)], [Some(0), Some(137)]);
}

fn the_process_limit(sandbox: &Sandbox) {
    let script = "
import os
r, w = os.pipe()
count = 0
try:
    while count < 99:
        if os.fork() == 0: os.close(w); os.read(r, 1); os._exit(0)
        count += 1
except BlockingIOError: pass
os.close(w)
for _ in range(count): os.wait()
print(count)";
    // The other three are init, sleep and the parent.
    assert_eq!(sandbox.cli("exec", &["python3", "-c", script]).ok(), "17");
}

/// Read from the kernel's settings, since measuring it would be a timed test.
fn the_cpu_limit(sandbox: &Sandbox) {
    let own = sandbox.cgroup();
    // The kernel would call it frozen too early if it had any.
    assert!(fs::read_dir(&own).unwrap().all(|entry| !entry.unwrap().path().is_dir()));
    let unified = own.parent().unwrap();
    let v1 = std::path::PathBuf::from(unified.to_str().unwrap().replace("/unified/", "/cpu/"));
    let (members, file, quota) = match unified.join("cpu.max").exists() {
        true => (&own, unified.join("cpu.max"), "50000 100000\n"),
        false => (&v1, v1.join("cpu.cfs_quota_us"), "50000\n"),
    };
    assert_eq!(fs::read_to_string(file).unwrap(), quota);
    // It goes before its neighbours only during a cut or a restore.
    let weight = fs::read_to_string(unified.join("cpu.weight"));
    let weight = weight.or_else(|_| fs::read_to_string(v1.join("cpu.shares"))).unwrap();
    assert!(["100\n", "1024\n"].contains(&&*weight), "{weight}");
    assert_eq!(fs::read_to_string(members.join("cgroup.procs")).unwrap().lines().count(), 2);
}
