//! Lazy restore: memory that comes back while its process runs.

use std::{
    fs,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::process::{Pid, Signal, kill_process};
use turnpoint_tests::{Daemon, Sandbox, is_long, setting, suite, wait_until};

suite![
    memory_comes_back_whatever_its_process_does_meanwhile,
    the_oracle_finds_it_exact_and_a_checkpoint_waits_for_it,
    a_flipped_byte_ends_the_instance_and_is_then_named,
    the_instance_dies_with_its_page_server,
    memory_that_processes_share_is_restored_at_once,
];

/// Each page of `m` has its own number at its start, and `wrong` lists those that do not.
const FILL: &str = "N = 1 << 16
m = mmap.mmap(-1, N << 12, flags=mmap.MAP_PRIVATE)
stamp = lambda page: b'%08d' % page
for page in range(N): m[page << 12:(page << 12) + 8] = stamp(page)
wrong = lambda pages, of=stamp: [it for it in pages if m[it << 12:(it << 12) + 8] != of(it)][:5]
resident = lambda: int(open('/proc/self/statm').read().split()[1])
def when_restored(work):
    open('/reply', 'w').close()
    first = os.stat('/proc/self/ns/pid').st_ino, os.stat('/').st_dev
    while (os.stat('/proc/self/ns/pid').st_ino, os.stat('/').st_dev) == first: pass
    try: said = resident() < N * 0.9, work()
    except Exception: said = traceback.format_exc()
    print(said, file=open('/said.part', 'w'), flush=True); os.rename('/said.part', '/said')
    signal.pause()";

fn filled(daemon: &Arc<Daemon>) -> Sandbox {
    let sandbox = Sandbox::create(daemon, &setting("DEMO_ROOTFS"), &[]);
    sandbox.keep();
    sandbox.ask(FILL);
    sandbox
}

/// Saves a turn in which the keeper spins, and does `work` the moment that it is restored.
fn arm(sandbox: &Sandbox, work: &str) {
    sandbox.cli("exec", &["--", "ask", &format!("{work}\nwhen_restored(work)")]).ok();
    sandbox.turn();
}

fn memory_comes_back_whatever_its_process_does_meanwhile() {
    let works = [
        "def work(): return wrong(range(N - 1, 0, -97))",
        // The kernel reads it.
        "def work():
    r, w = os.pipe(); os.write(w, memoryview(m)[N - 999 << 12:][:8])
    return [] if os.read(r, 8) == stamp(N - 999) else [0]",
        "def work():
    m.madvise(mmap.MADV_DONTNEED, 9000 << 12, 40000 << 12)
    return wrong(range(9000, 49000), lambda _: bytes(8)) + wrong([8999, 49000])",
        "def work():
    m.resize(N << 14); m.resize(N << 16)
    return wrong(range(N)) + wrong([N + 5], lambda _: bytes(8))",
        "def work(): m.resize(N << 11); m.resize(N << 12); return wrong(range(N // 2)) + wrong(range(N // 2, N), lambda _: bytes(8))",
        "def work():
    if (child := os.fork()) == 0: os._exit(len(wrong(range(N - 1, 0, -1))))
    m[N - 999 << 12] = 0
    return [] if os.waitpid(child, 0)[1] == 0 else [0]",
        "def work():
    at = ctypes.addressof(ctypes.c_char.from_buffer(m))
    for page in range(7, N, 1000): ctypes.CDLL(None).mprotect(ctypes.c_void_p(at + (page << 12)), 4096, 1)
    os.system('true')
    return wrong(range(N))",
    ];
    // The quick form drops, moves and forks.
    let chosen = works.iter().enumerate().filter(|(at, _)| is_long() || [2, 3, 5].contains(at));
    for (_, work) in chosen {
        let sandbox = filled(&Daemon::shared());
        arm(&sandbox, work);
        assert_eq!(sandbox.crash_and_restore()["turn"]["turn"], 1);
        let said = sandbox.sh("until [ -e /said ]; do sleep 0.05; done; cat /said");
        assert_eq!(said, "(True, [])", "{work}");
    }
}

fn the_oracle_finds_it_exact_and_a_checkpoint_waits_for_it() {
    let sandbox = filled(&Daemon::shared());
    sandbox.turn();
    sandbox.crash_and_restore();
    sandbox.sh("sleep 9999 >/dev/null 2>&1 &");
    assert_eq!(sandbox.verdict(), "process");
    sandbox.crash_and_restore();
    assert_eq!(sandbox.ask("print(wrong(range(N)))"), "[]");

    let audited = filled(&Daemon::start(&["--audit", "1"]));
    audited.turn();
    assert_eq!(audited.crash_and_restore()["sandbox"]["comparison"]["differing"], 0);
}

fn a_flipped_byte_ends_the_instance_and_is_then_named() {
    let daemon = Daemon::start(&[]);
    let sandbox = filled(&daemon);
    sandbox.ask("for page in range(N // 2, N // 2 + 8192): m[(page << 12) + 8:page + 1 << 12] = os.urandom(4088)");
    sandbox.turn();
    let files =
        |folder: &Path| Vec::from_iter(fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()));
    let image = files(&daemon.state_dir.join("images")).remove(0);
    let size = |file: &PathBuf| file.metadata().unwrap().len();
    let pack = files(&image).into_iter().max_by_key(size).unwrap();
    let (file, mut byte) = (fs::File::options().read(true).write(true).open(&pack).unwrap(), [0]);
    file.read_exact_at(&mut byte, size(&pack) / 2).unwrap();
    file.write_all_at(&[!byte[0]], size(&pack) / 2).unwrap();

    sandbox.cli("kill", &[]).ok();
    wait_until("recovery stops", || sandbox.events().iter().any(|kind| kind == "recovery_stopped"));
    assert_eq!(sandbox.events().iter().filter(|kind| *kind == "restored").count(), 1);
    sandbox.cli("restore", &[]).refused("the newest sound checkpoint before it is turn 0");
}

fn the_instance_dies_with_its_page_server() {
    let daemon = Daemon::start(&[]);
    let sandbox = Sandbox::create(&daemon, &setting("DEMO_ROOTFS"), &["--manual-recovery"]);
    sandbox.keep();
    sandbox.ask(FILL);
    let work = "def work():
    open('/reading', 'w').close()
    while not wrong(range(N - 1, 0, -1)): pass
    open('/saw-zeros', 'w').close()";
    arm(&sandbox, work);
    let init = sandbox.crash_and_restore()["sandbox"]["init_pid"].to_string();
    let status = fs::read_to_string(format!("/proc/{init}/status")).unwrap();
    let shim = status.lines().find_map(|line| line.strip_prefix("PPid:\t")).unwrap();
    let shim = Pid::from_raw(shim.parse().unwrap()).unwrap();
    let tree = fs::File::open(format!("/proc/{init}/root")).unwrap();
    let has = |name: &str| rustix::fs::statat(&tree, name, rustix::fs::AtFlags::empty()).is_ok();

    // With the daemon gone, nothing else would end it.
    daemon.stop(Signal::KILL);
    wait_until("it reads", || has("reading"));
    let threads = fs::read_dir(format!("/proc/{}/task", shim.as_raw_nonzero())).unwrap().flatten();
    let mut names = threads.flat_map(|it| fs::read_to_string(it.path().join("comm")));
    assert!(
        names.any(|name| name == "pages\n"),
        "its memory was whole before the test could begin"
    );
    kill_process(shim, Signal::KILL).unwrap();
    wait_until("it has died", || fs::read_link(format!("/proc/{init}/root")).is_err());
    assert!(!has("saw-zeros"));
    drop(tree);
    daemon.restart();
    sandbox.cli("restore", &[]).ok();
}

fn memory_that_processes_share_is_restored_at_once() {
    let shared = filled(&Daemon::shared());
    arm(&shared, "if os.fork() == 0: signal.pause()\ndef work(): return wrong(range(N))");
    let eager = filled(&Daemon::start(&["--eager-restore"]));
    arm(&eager, "def work(): return wrong(range(N))");
    for sandbox in [shared, eager] {
        sandbox.crash_and_restore();
        assert_eq!(sandbox.sh("until [ -e /said ]; do sleep 0.05; done; cat /said"), "(False, [])");
    }
}
