//! State that CRIU by itself would get wrong. It must be the same in the sandbox that was saved, and
//! in one that is restored.

use std::process::ExitCode;

use turnpoint_tests::{Daemon, Run, Sandbox, sandbox, test_root, trial, wait_until};

const HELPERS: &str = r#"
import pty, termios, time, tty
def reads(fd):
    pieces = []
    while select.select([fd], [], [], 0.3)[0]:
        try: pieces.append(os.read(fd, 1 << 16))
        except OSError: return pieces + ['hung up']
    return pieces
def flood(fd, size):
    os.set_blocking(fd, False)
    data, sent = b''.join(b'%7d\n' % n for n in range(99999)), 0
    while select.select([], [fd], [], 0.3)[1]:
        with contextlib.suppress(BlockingIOError):
            while True: sent += os.write(fd, data[sent:sent + size])
    return data[:sent]
m, s = pty.openpty()
"#;

/// A name, what the keeper sets up, what it prints afterwards, and what that must be.
const CASES: &[[&str; 4]] = &[
    ["terminal output", r"os.write(s, b'a\nb\n')", "reads(m)", r"[b'a\r\nb\r\n']"],
    [
        "terminal output, full of lines",
        "sent = flood(s, 8)",
        r"b''.join(reads(m)).replace(b'\r\n', b'\n') == sent",
        "True",
    ],
    [
        "terminal output, full of blocks",
        "tty.setraw(s); sent = flood(s, 1 << 16)",
        "b''.join(reads(m)) == sent",
        "True",
    ],
    [
        "terminal output from a program that has ended",
        "os.write(s, b'result'); os.close(s)",
        "reads(m)",
        "[b'result', 'hung up']",
    ],
    [
        "terminal output in packet mode",
        r"fcntl.ioctl(m, termios.TIOCPKT, b'\1\0\0\0'); os.write(s, b'a')",
        "reads(m)",
        r"[b'\x00a']",
    ],
    [
        "terminal output that is paused",
        r"os.write(m, b'\x13'); reads(m)",
        r"len(select.select([], [s], [], 0)[1]), os.write(m, b'\x11'), os.write(s, b'a'), reads(m)",
        "0 1 1 [b'a']",
    ],
    [
        "typed lines, an end of file and half a line",
        r"os.write(m, b'one\rtwo\x04\x16\x03halt\x7f'); reads(m)",
        r"reads(m), os.write(m, b'f\r'), reads(s)",
        r"[] 2 [b'one\n', b'two', b'\x03half\n']",
    ],
    [
        "more typed than a terminal holds",
        "tty.setraw(s); sent = flood(m, 100)",
        "b''.join(reads(s)) == sent",
        "True",
    ],
    [
        "terminals with one exclusive end",
        "ends = [m, s, *pty.openpty()]; fcntl.ioctl(ends[1], termios.TIOCEXCL); fcntl.ioctl(ends[2], termios.TIOCEXCL)",
        "[fcntl.ioctl(end, 0x80045440, bytes(4))[0] for end in ends]",
        "[0, 1, 1, 0]",
    ],
    [
        "a directory removed and made again",
        "os.mkdir('/d'); os.chdir('/d'); os.system('rmdir /d; mkdir /d; touch /d/new')",
        "os.listdir('/d'), os.stat('.').st_nlink",
        "['new'] 0",
    ],
    [
        "a directory removed and made again, empty",
        "os.mkdir('/d'); os.chdir('/d'); os.system('rmdir /d; mkdir /d')",
        "os.listdir('/d'), os.stat('.').st_nlink",
        "[] 0",
    ],
    [
        "a directory removed with its parent",
        "os.makedirs('/d/e'); os.chdir('/d/e'); f = open('f', 'w+'); os.system('rm -r /d')",
        "os.path.exists('/d'), f.read()",
        "False",
    ],
    [
        "a file in place of a deleted file's directory",
        "os.mkdir('/d'); f = open('/d/f', 'w+'); f.write('old'); f.seek(0); os.system('rm -r /d; echo new >/d')",
        "f.read(), open('/d').read()",
        "old new",
    ],
    [
        "a deleted file with a long name",
        "f = open('/' + 'f' * 255, 'w+'); f.write('old'); f.seek(0); os.remove(f.name)",
        "f.read()",
        "old",
    ],
    [
        "a deleted file keeps its old name where it can",
        "f = open('/f', 'w'); os.remove('/f')",
        "os.readlink(f'/proc/self/fd/{f.fileno()}')",
        "/f (deleted)",
    ],
    [
        "a deleted file's attributes",
        "f = open('/f', 'w'); os.setxattr('/f', 'user.a', b'1'); os.utime('/f', ns=(1, 123456789)); os.remove('/f')",
        "os.getxattr(f.fileno(), 'user.a'), os.stat(f.fileno()).st_mtime_ns",
        "b'1' 123456789",
    ],
    [
        "a thread's processors and core dump filter",
        "cpu = min(os.sched_getaffinity(0)); os.sched_setaffinity(0, [cpu]); open('/proc/self/coredump_filter', 'w').write('5')",
        "os.sched_getaffinity(0) == {cpu}, open('/proc/self/coredump_filter').read(8)",
        "True 00000005",
    ],
    [
        "a thread with a better priority than its leader",
        "import threading; t = threading.Thread(target=time.sleep, args=[9999]); t.start()
os.nice(5); os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0)); ids = [0, t.native_id]",
        "[(os.getpriority(0, id), os.sched_getscheduler(id)) for id in ids]",
        "[(5, 5), (0, 0)]",
    ],
    [
        "locks on a file that is also in flight",
        "a, b = socket.socketpair(); f = open('/f', 'w'); socket.send_fds(a, [b'x'], [f.fileno()])
fcntl.flock(f, fcntl.LOCK_EX); fcntl.lockf(f, fcntl.LOCK_EX, 3, 5)",
        "sorted(row.split()[2] + row.split()[-1] for row in open(f'/proc/self/fdinfo/{f.fileno()}') if 'lock:' in row)",
        "['FLOCKEOF', 'POSIX7']",
    ],
    [
        "a child's lock through an inherited descriptor",
        "f = open('/f', 'w'); r, w = os.pipe(); child = os.fork()
if not child: fcntl.lockf(f, fcntl.LOCK_EX); os.write(w, b'x'); time.sleep(9999)
os.read(r, 1)",
        "[row.split()[1:5] == ['POSIX', 'ADVISORY', 'WRITE', str(child)] for row in open('/proc/locks') if 'POSIX' in row]",
        "[True]",
    ],
    [
        "unread UDP datagrams, from both families",
        "u = socket.socket(10, 2); u.bind(('::', 99)); ends = [socket.socket(10, 2), socket.socket(2, 2)]
ends[0].sendto(b'six', ('::1', 99)); ends[1].sendto(b'four', ('127.0.0.1', 99))",
        "[(data, who[1] == end.getsockname()[1]) for end in ends for data, who in [u.recvfrom(9, socket.MSG_DONTWAIT)]]",
        "[(b'six', True), (b'four', True)]",
    ],
    [
        "a connection's options",
        "l = socket.create_server(('', 99)); c = socket.create_connection(('localhost', 99)); a = l.accept()
c.setsockopt(6, socket.TCP_USER_TIMEOUT, 777)",
        "c.getsockopt(1, socket.SO_REUSEPORT), c.getsockopt(6, socket.TCP_USER_TIMEOUT)",
        "0 777",
    ],
    [
        "a Unix socket that was moved, with a file at its old name",
        "l = socket.socket(1); l.bind('/old'); l.listen(); os.rename('/old', '/new'); open('/old', 'w').write('kept')",
        "socket.socket(1).connect('/new'), bool(l.accept()), open('/old').read()",
        "None True kept",
    ],
    [
        "a Unix connection whose listener has gone and left its file",
        "l = socket.socket(1); l.bind('/s'); l.listen(); c = socket.socket(1); c.connect('/s'); a = l.accept()[0]; l.close()",
        "c.send(b'x'), a.recv(1), os.path.exists('/s')",
        "1 b'x' True",
    ],
    [
        "a Unix socket with a relative name, whose directory is gone",
        "os.makedirs('/w/m'); os.chdir('/w/m'); l = socket.socket(1); l.bind('s'); l.listen()
c = socket.socket(1); c.connect('s'); a = l.accept()[0]; os.system('rm -r /w')",
        "c.send(b'x'), a.recv(1), l.getsockopt(1, socket.SO_ACCEPTCONN)",
        "1 b'x' 1",
    ],
    [
        "a UDP socket's options",
        "u = socket.socket(2, 2); options = [(17, 103, 1200), (17, 104, 1), (0, 13, 1)]
for option in options: u.setsockopt(*option)",
        "[u.getsockopt(*option[:2]) for option in options]",
        "[1200, 1, 1]",
    ],
    [
        "shared memory that is removed but attached",
        "libc = ctypes.CDLL(None); id = libc.shmget(7, 4096, 0o1600); libc.shmat(id, 0, 0); libc.shmctl(id, 0, 0)",
        "open('/proc/sysvipc/shm').readlines()[1].split()[2]",
        "1600",
    ],
];

/// A name, what the keeper sets up, the words that name it, and what clears it.
const UNSAVEABLE: &[[&str; 4]] = &[
    [
        "a closed connection with data to deliver",
        "l = socket.create_server(('', 99)); c = socket.create_connection(('localhost', 99)); a = l.accept()[0]
a.setblocking(False); sent = a.send(bytes(1 << 20)); a.close()",
        "a closed connection from TCP port 99",
        "assert len(c.recv(1 << 20, socket.MSG_WAITALL)) == sent",
    ],
    [
        "unread inotify events",
        "libc = ctypes.CDLL(None); w = libc.inotify_init(); libc.inotify_add_watch(w, b'/tmp', 0x100); os.mkdir('/tmp/d')",
        "has inotify events",
        "assert os.read(w, 99)",
    ],
    [
        "a connection that is not accepted yet",
        "l = socket.create_server(('', 99)); c = socket.create_connection(('localhost', 99))",
        "has TCP connections that it has not accepted",
        "a = l.accept()",
    ],
    [
        "an eventfd that CRIU would cut short",
        "e = os.eventfd(0); os.eventfd_write(e, 1 << 40)",
        "has an eventfd",
        "os.eventfd_read(e)",
    ],
    [
        "a process whose main thread has ended",
        "import threading, time; child = os.fork()
if not child: threading.Thread(target=time.sleep, args=[9999]).start(); ctypes.CDLL(None).syscall(60, 0)
while 'zombie' not in open(f'/proc/{child}/status').read(): pass",
        "main thread has ended",
        "os.kill(child, 9); os.waitpid(child, 0)",
    ],
    [
        "a process whose program is in memory",
        "f = os.memfd_create('p'); os.write(f, open('/bin/sleep', 'rb').read()); child = os.fork()
if not child: os.execve(f, ['sleep', '9999'], {})
while 'memfd' not in os.readlink(f'/proc/{child}/exe'): pass",
        "only in memory",
        "os.kill(child, 9); os.waitpid(child, 0)",
    ],
    [
        "a semaphore that is held with SEM_UNDO",
        r"libc = ctypes.CDLL(None); id = libc.semget(0, 1, 0o600); libc.semop(id, b'\0\0\1\0\0\x10', 1)",
        "may hold a System V semaphore",
        "libc.semctl(id, 0, 0)",
    ],
    [
        "a Unix socket with two names",
        "l = socket.socket(1); l.bind('/s'); l.listen(); os.link('/s', '/t')",
        "has a Unix socket whose file was hard-linked",
        "os.remove('/t')",
    ],
];

fn main() -> ExitCode {
    let mut trials = vec![
        trial("a command's terminal while it prints", a_busy_terminal),
        trial("a sandbox at its limits", a_sandbox_at_its_limits),
    ];
    trials.extend(CASES.iter().map(|&case| trial(case[0], move || is_the_same(case))));
    trials.extend(UNSAVEABLE.iter().map(|&case| trial(case[0], move || is_named(case))));
    turnpoint_tests::run(trials)
}

fn is_the_same([_, set_up, probe, expected]: [&str; 4]) {
    let saved = sandbox();
    saved.keep();
    saved.ask(&format!("{HELPERS}{set_up}"));
    saved.turn();
    let restored = saved.fork(&[]);
    restored.ask("pass");
    restored.turn();
    restored.crash_and_restore();
    for (which, sandbox) in [("saved", &saved), ("restored", &restored)] {
        assert_eq!(sandbox.ask(&format!("print({probe})")), expected, "{which}");
    }
    assert_eq!(restored.sh("ls -A /"), saved.sh("ls -A /"));
}

fn is_named([_, set_up, words, clear]: [&str; 4]) {
    let sandbox = sandbox();
    sandbox.keep();
    sandbox.ask(set_up);
    let turn = sandbox.turn();
    assert!(
        turn["files_only"] == true && turn["reason"].as_str().unwrap().contains(words),
        "{turn}"
    );
    sandbox.ask(clear);
    let turn = sandbox.turn();
    assert!(turn["files_only"] == false && turn["verdict"] != "none", "{turn}");
}

fn a_busy_terminal() {
    let sandbox = sandbox();
    let script = "until [ -e /stop ]; do seq 50000; done";
    let command = sandbox.command("exec", &["-t", "--", "sh", "-c", script]).start();
    command.wait_for_output("1");
    for _ in 0..5 {
        sandbox.turn();
    }
    sandbox.sh(": >/stop");
    let round: String = (1..=50_000).map(|number| format!("{number}\r\n")).collect();
    assert!(command.finish().stdout.chunks(round.len()).all(|chunk| chunk == round.as_bytes()));
}

fn a_sandbox_at_its_limits() {
    let limits = ["--pids", "12", "--memory", "64M"];
    let sandbox = Sandbox::create(&Daemon::shared(), &test_root(), &limits);
    let hog = "import signal; x = b'x' * (48 << 20); print('ready', flush=True); signal.pause()";
    let job = sandbox.cli("exec", &["-d", "python3", "-c", hog]).ok();
    wait_until("it has its memory", || sandbox.cli("attach", &[&job]).ok() == "ready");
    for _ in 0..9 {
        sandbox.sh("sleep 9999 >/dev/null 2>&1 &");
    }
    sandbox.turn();
    sandbox.crash_and_restore();
    assert_eq!(sandbox.cli("exec", &["pgrep", "-c", "sleep|python"]).ok(), "10");
}
