//! The gateway and published ports, against servers in namespaces of the suite's own.

#[path = "network/world.rs"]
mod world;

use rustix::process::Signal;
use turnpoint_tests::{
    Run, Sandbox,
    oci::{Image, Layer, Registry},
    setting, suite, test_root, wait_until,
};
use world::World;

suite![
    packages_install_before_and_after_a_restore,
    npm_installs_too,
    connections_and_lookups_are_as_they_would_be_directly,
    rules_decide_and_each_refusal_is_explained,
    a_connection_outlives_a_checkpoint_and_the_daemon_but_not_a_restore,
    a_published_port_survives_a_restore_and_the_daemon,
];

fn sandbox(world: &World, options: &[&str]) -> Sandbox {
    Sandbox::create(&world.daemon, &setting("IMAGE_ROOTFS"), options)
}

fn reaches(sandbox: &Sandbox, host: &str) -> bool {
    sandbox.cli("exec", &["--", "curl", "-sf", &format!("http://{host}/hello")]).stdout == b"hello"
}

#[track_caller]
fn is_refused(sandbox: &Sandbox, host: &str, why: &str) {
    assert!(!reaches(sandbox, host), "{host}");
    let network = sandbox.cli("network", &["--json"]).json();
    let last = network["failures"].as_array().unwrap().last().unwrap_or_else(|| panic!("{host}"));
    assert!(last["why"].as_str().unwrap().contains(why), "{host}: {last}");
}

fn packages_install_before_and_after_a_restore() {
    let world = World::new();
    let registry = Registry::start(false, &world.host.wrapper());
    let image = registry.push("tools", &[&Image::of([Layer::of_tree(&setting("IMAGE_ROOTFS"))])]);
    let settings =
        || world.host.shell("ip -4 route show table all; ip -o link | cut -d: -f2").run().ok();
    let (sandbox, before) = (Sandbox::reserve(&world.daemon), settings());
    sandbox.cli("create", &["--image", &image, "--network"]).ok();
    sandbox.sh("rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] http://deb.test ./' >/etc/apt/sources.list");
    let install = |name: &str| {
        sandbox.sh(&format!(
            "pip install --break-system-packages --trusted-host pypi.test -i http://pypi.test/simple {name}
             apt-get update -o APT::Update::Error-Mode=any; apt-get install -y {name}
             git clone http://git.test/git/{name}/.git /{name}"
        ));
    };
    let installed = |name: &str| {
        let said =
            sandbox.sh(&format!("cd /tmp; python3 -m {name}; cat /usr/share/{name} /{name}/file"));
        assert_eq!(said, format!("pip {name}\napt {name}\ngit {name}"));
    };
    install("early");
    // The first restore starts a fresh init, and the second brings back processes.
    for verdict in ["filesystem", "full"] {
        assert_eq!(sandbox.verdict(), verdict);
        sandbox.crash_and_restore();
        assert!(reaches(&sandbox, "web.test"));
        sandbox.sh("touch /more; setsid -f sleep infinity >/dev/null 2>&1");
    }
    install("late");
    ["early", "late"].into_iter().for_each(installed);
    assert_eq!(settings(), before);
}

fn npm_installs_too() {
    let world = World::new();
    let sandbox = Sandbox::create(&world.daemon, &test_root(), &["--network"]);
    sandbox
        .sh("cd /app; npm install --offline=false --no-audit --registry http://npm.test/npm early");
    assert!(sandbox.sh("cat /app/node_modules/early/package.json").contains("1.0.0"));
}

fn connections_and_lookups_are_as_they_would_be_directly() {
    let world = World::new();
    let sandbox = sandbox(&world, &["--network"]);
    sandbox.keep();
    sandbox.ask(
        "import hashlib
def dial(order):
    line = socket.create_connection(('web.test', 7)); line.sendall(order + b'\\n'); return line
pattern = hashlib.shake_128(b'').digest(1 << 20) * 64",
    );
    assert_eq!(sandbox.ask("print(dial(b'pattern').makefile('rb').read() == pattern)"), "True");
    let half_closed = "line = dial(b'digest'); line.sendall(pattern); line.shutdown(socket.SHUT_WR)
print(line.recv(99).decode() == hashlib.sha256(pattern).hexdigest()); del line, pattern";
    assert_eq!(sandbox.ask(half_closed), "True");
    assert_eq!(
        sandbox.ask("try: dial(b'reset').recv(1)\nexcept ConnectionResetError: print('reset')"),
        "reset"
    );
    is_refused(&sandbox, "web.test:81", "Connection refused");

    let look_up = |name| sandbox.cli("exec", &["--", "getent", "ahostsv4", name]).stdout;
    assert!(look_up("long.test").starts_with(b"203.0.113.2") && look_up("missing.test").is_empty());
    sandbox.sh("echo nameserver 198.51.100.8 >/etc/resolv.conf");
    assert!(look_up("other.test").starts_with(b"203.0.113.3"));

    sandbox.turn();
    assert!(reaches(&sandbox, "web.test"));
    assert_eq!(sandbox.verdict(), "none");
}

fn rules_decide_and_each_refusal_is_explained() {
    let world = World::new();
    let server = world.host.shell("exec python3 -um http.server 80").start();
    server.wait_for_output("Serving");
    let open = sandbox(&world, &["--network", "--deny", "other.test,203.0.113.2:7"]);
    assert!(reaches(&open, "web.test") && reaches(&open, "203.0.113.2"));
    is_refused(&open, "other.test", "`--deny other.test`");
    is_refused(&open, "web.test:7", "`--deny 203.0.113.2:7`");
    is_refused(&open, "private.test", "a private address");
    is_refused(&open, "host.test", "the host itself");
    is_refused(&open, "10.9.0.1", "the host itself");
    assert!(server.said()[1].is_empty());

    let narrow =
        sandbox(&world, &["--network", "--allow", "web.test", "--allow", "10.9.0.0/24:80"]);
    assert!(reaches(&narrow, "web.test") && reaches(&narrow, "10.9.0.2"));
    is_refused(&narrow, "leak.test", "no `--allow` rule");
    is_refused(&narrow, "203.0.113.3", "no `--allow` rule");
    is_refused(&narrow, "10.9.0.1", "the host itself");
    assert!(!String::from_utf8_lossy(&world.servers.said()[0]).contains("leak.test"));
    // A process may have looked the name up before the checkpoint.
    let fork = narrow.fork(&[]);
    assert!(reaches(&fork, "203.0.113.2"));
    is_refused(&fork, "203.0.113.3", "no `--allow` rule");

    let closed = sandbox(&world, &[]);
    assert!(!reaches(&closed, "203.0.113.2"));
    closed.cli("network", &[]).refused("has only loopback");
    Sandbox::reserve(&world.daemon)
        .cli("create", &["--rootfs", "/", "--network", "--deny", "10.0.0"])
        .refused("is not a network rule");
}

fn a_connection_outlives_a_checkpoint_and_the_daemon_but_not_a_restore() {
    let world = World::new();
    let sandbox = sandbox(&world, &["--network"]);
    sandbox.keep();
    sandbox.ask("line = socket.create_connection(('web.test', 7)); line.sendall(b'echo\\n')");
    let echo =
        || assert_eq!(sandbox.ask("line.sendall(b'hi\\n'); print(line.recv(9))"), r"b'hi\n'");
    sandbox.turn();
    echo();
    sandbox.cli("verify", &[]).ok();
    world.daemon.stop(Signal::KILL);
    world.daemon.restart();
    echo();
    sandbox.turn();
    sandbox.crash_and_restore();
    assert_eq!(
        sandbox.ask("try: line.recv(1)\nexcept ConnectionResetError: print('reset')"),
        "reset"
    );

    // A cut in mid-download spoils neither the download nor the checkpoint.
    sandbox.ask("line = socket.create_connection(('web.test', 7)); line.sendall(b'pattern\\n'); line.recv(1)");
    assert_eq!(sandbox.turn()["files_only"], false);
    assert_eq!(sandbox.ask("print(len(line.makefile('rb').read()) + 1 >> 20)"), "64");
    sandbox.crash_and_restore();
    assert_eq!(
        sandbox.ask("try: line.makefile('rb').read()\nexcept ConnectionResetError: print('reset')"),
        "reset"
    );
}

fn a_published_port_survives_a_restore_and_the_daemon() {
    const COUNTER: &str = "import socket
server = socket.create_server(('', 80)); print('up', flush=True)
for count in range(1, 99): server.accept()[0].sendall(b'%d' % count)";
    let world = World::new();
    let sandbox = sandbox(&world, &["--publish", "0.0.0.0:8080:80", "--publish", "81"]);
    let job = sandbox.cli("exec", &["-d", "--", "python3", "-c", COUNTER]).ok();
    wait_until("it listens", || sandbox.cli("attach", &[&job]).stdout == b"up\n");
    let count =
        |port: &str| world.host.shell(&format!("bash -c 'cat </dev/tcp/127.0.0.1/{port}'")).run();
    assert_eq!(count("8080").ok(), "1");
    sandbox.wait_until_idle();
    sandbox.turn();
    assert_eq!(count("8080").ok(), "2");
    sandbox.cli("kill", &[]).ok();
    assert_eq!(count("8080").ok(), "2");
    sandbox.cli("restore", &[]).ok();
    assert_eq!(sandbox.verdict(), "process");
    world.daemon.restart();
    assert_eq!(count("8080").ok(), "3");
    is_refused(&sandbox, "203.0.113.2", "without `--network`");

    let fork = sandbox.fork(&["--from", "1"]);
    let ports = &fork.listed()["network"]["ports"];
    assert_eq!(count(&ports[0]["host_port"].to_string()).ok(), "2");
    assert_eq!(ports[1]["host_address"], "127.0.0.1");
    assert!(count(&ports[1]["host_port"].to_string()).stderr.contains("reset"));
    assert!(fork.cli("network", &[]).ok().contains("must listen on 0.0.0.0"));

    let neighbour = self::sandbox(&world, &["--network"]);
    is_refused(&neighbour, "203.0.113.1:8080", "the host itself");
    assert_eq!(count("8080").ok(), "4");
    Sandbox::reserve(&world.daemon)
        .cli("create", &["--rootfs", "/", "-p", "8080:80"])
        .refused("cannot publish a port at 127.0.0.1:8080");
    drop(sandbox);
    self::sandbox(&world, &["--publish", "8080:80"]);
}
