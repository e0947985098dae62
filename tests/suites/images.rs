//! Sandboxes made from OCI images: in a real registry, in layouts, and in `docker save` archives.

use std::{fs, io::Write, path::Path, process::Command, sync::Arc};

use serde_json::json;
use tar::{EntryType as Kind, Header};
use turnpoint_tests::{
    Daemon, Ran, Run, Sandbox,
    oci::{Image, Layer, Registry, digest},
    scratch, suite, tiny_root,
};

suite![
    layers_stack_as_the_specification_says,
    an_images_user_directory_and_variables_are_every_commands,
    a_layer_is_fetched_once,
    an_index_gives_this_platforms_image,
    a_login_comes_from_dockers_file,
    layouts_and_archives_load,
    a_hostile_or_broken_layer_leaves_nothing,
    a_wrong_digest_leaves_nothing,
    what_is_not_an_image_is_named,
];

/// Each entry is `TYPE NAME [TEXT]`: a file and its content, a directory, a symlink or a hard link.
/// The names are written as they are, however hostile.
fn archive(entries: &[&str]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for entry in entries {
        let words: Vec<_> = entry.splitn(3, ' ').chain([""]).collect();
        let (mut header, (name, text)) = (Header::new_ustar(), (words[1], words[2]));
        let (kind, content) = match words[0] {
            "file" | "owned" => (Kind::Regular, text),
            "dir" => (Kind::Directory, ""),
            "symlink" => (Kind::Symlink, ""),
            _ => (Kind::Link, ""),
        };
        let is_owned = words[0] == "owned";
        if is_owned {
            archive.append_pax_extensions([("SCHILY.xattr.user.note", &b"kept"[..])]).unwrap();
        }
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        if matches!(kind, Kind::Symlink | Kind::Link) {
            header.as_old_mut().linkname[..text.len()].copy_from_slice(text.as_bytes());
        }
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_mode(if is_owned { 0o4750 } else { 0o755 });
        header.set_uid(if is_owned { 1000 } else { 0 });
        header.set_gid(if is_owned { 50 } else { 0 });
        header.set_mtime(1_000_000);
        header.set_cksum();
        archive.append(&header, content.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

fn gzipped(entries: &[&str]) -> Layer {
    let (tar, mut gzip) =
        (archive(entries), flate2::write::GzEncoder::new(Vec::new(), Default::default()));
    gzip.write_all(&tar).unwrap();
    Layer { stored: gzip.finish().unwrap(), content: digest(&tar) }
}

fn on_a_shell(layers: impl IntoIterator<Item = Layer>) -> Image {
    Image::of([Layer::of_tree(tiny_root().path())].into_iter().chain(layers))
}

fn try_create(sandbox: &Sandbox, image: &str, logins: &Path) -> Ran {
    sandbox.command("create", &["--image", image]).env("DOCKER_CONFIG", logins).run()
}

fn create(daemon: &Arc<Daemon>, image: &str) -> Sandbox {
    let sandbox = Sandbox::reserve(daemon);
    try_create(&sandbox, image, scratch().path()).ok();
    sandbox
}

#[track_caller]
fn refuses(daemon: &Arc<Daemon>, image: &str, logins: &Path, words: &str) {
    let stored = || {
        let mut find = Command::new("find");
        find.args([
            "layers",
            "pool/bases",
            "-maxdepth",
            "2",
            "(",
            "-type",
            "f",
            "-o",
            "-inum",
            "256",
            ")",
        ]);
        (
            find.current_dir(&daemon.state_dir).run().stdout,
            daemon.footprint(),
            daemon.cli(&["ls", "-q"]).ok(),
        )
    };
    let before = stored();
    let sandbox = Sandbox::reserve(daemon);
    try_create(&sandbox, image, logins).refused(words);
    assert_eq!(stored(), before, "{words}");
}

fn layers_stack_as_the_specification_says() {
    let lower = gzipped(&[
        "file t/gone 1",
        "file t/gone-dir/deep/file 1",
        "file t/hidden/old 1",
        "file t/hidden/sub/old 1",
        "file t/was-dir/file 1",
        "file t/was-file 1",
        "file t/linked first",
        "link t/twin t/linked",
        "file t/target/safe 1",
        "symlink t/pointer target",
        "symlink t/was-link target",
        "owned t/tool text",
        "file t/again 1",
    ]);
    let upper = archive(&[
        "file t/.wh.gone",
        "file t/.wh.gone-dir",
        "file t/.wh.pointer",
        "file t/nowhere/.wh.nothing",
        "file t/hidden/sub/early 2",
        "file t/hidden/.wh..wh..opq",
        "file t/hidden/late 2",
        "file t/was-dir 2",
        "dir t/was-file",
        "file t/was-link/.wh..wh..opq",
        "dir t/was-link",
        "file t/linked second",
        "link t/third t/tool",
        "file t/again 2",
        "file t/.wh.again",
        "symlink t/absolute /t/twin",
    ]);
    let upper = Layer { stored: zstd::encode_all(&upper[..], 1).unwrap(), content: digest(&upper) };
    let unended = Layer::plain(archive(&["file t/last 3"])[..1024].into());
    let image = on_a_shell([lower, upper, Layer::plain(archive(&[])), unended]);
    let registry = Registry::start(false, &[]);
    let sandbox = create(&Daemon::shared(), &registry.push("stacked", &[&image]));
    assert_eq!(sandbox.listed()["image_id"], digest(&image.config()));

    sandbox.crash_and_restore();
    let tree = format!("/proc/{}/root/t", sandbox.listed()["init_pid"]);
    let listed = Command::new("sh")
        .args(["-c", "find . ! -type d -o -empty | LC_ALL=C sort"])
        .current_dir(&tree)
        .run()
        .ok();
    let expected = "absolute again hidden/late hidden/sub/early last linked target/safe third tool twin was-dir was-file was-link";
    assert_eq!(listed.replace("./", "").replace('\n', " "), expected);
    assert_eq!(sandbox.sh("cd /t; cat linked absolute was-dir again"), "secondfirst22");
    assert_eq!(
        sandbox.sh("ls -n --time-style=+%s /t/third"),
        "-rwsr-x--- 2 1000 50 4 1000000 /t/third"
    );
    let mut note = [0; 4];
    rustix::fs::getxattr(format!("{tree}/tool"), "user.note", &mut note).unwrap();
    assert_eq!(&note, b"kept");
}

fn an_images_user_directory_and_variables_are_every_commands() {
    let users = gzipped(&[
        "file etc/passwd root:x:0:0::/root:/bin/sh\nann:x:1000:100::/home/ann:/bin/sh\n",
    ]);
    let mut image = on_a_shell([users]);
    image.process = json!({"User": "ann", "WorkingDir": "/work", "Env": ["PATH=/bin:/x", "A=1=2", "B=2"], "Cmd": null});
    let (layout, folder) = (scratch(), scratch());
    image.lay_out(layout.path(), "v1");
    fs::write(folder.path().join("file"), "").unwrap();
    let (sandbox, host) = (Sandbox::reserve(&Daemon::shared()), folder.path().display());
    let mut create = sandbox.command(
        "create",
        &["--copy", &format!("{host}:/copy"), "--mount", &format!("{host}:/shared")],
    );
    create.arg("--image").arg(layout.path()).run().ok();
    let fork = sandbox.fork(&[]);

    let show = "echo $USER $PWD $PATH $A $B";
    let run = |options: &[&str], script| {
        fork.cli("exec", &[options, &["--", "sh", "-c", script]].concat()).ok()
    };
    assert_eq!(run(&[], show), "ann /work /bin:/x 1=2 2");
    assert_eq!(run(&["-u", "root", "-w", "/tmp", "-e", "B=3"], show), "root /tmp /bin:/x 1=2 3");
    assert_eq!(run(&["--session", "s"], "echo $PWD $B; cd /tmp; export B=4; unset A"), "/work 2");
    assert_eq!(run(&["--session", "s"], show), "ann /tmp /bin:/x 4");

    fork.command("upload", &["-", "/new/uploaded"]).start_with(b"x").finish().ok();
    fork.daemon.cli(&["cp", &host.to_string(), &format!("{}:/sent", fork.name)]).ok();
    run(
        &[],
        "for file in here /copy/file /copy/more /shared/file /shared/more /new/uploaded /new/more /sent/file /sent/more; do : >>$file || exit; done",
    );
}

fn a_layer_is_fetched_once() {
    let (daemon, registry) = (Daemon::start(&[]), Registry::start(false, &[]));
    let first = on_a_shell([gzipped(&["file note 1"])]);
    let mut second = first.clone();
    second.layers[1] = gzipped(&["file note 2"]);
    let base = &first.layers[0].stored;
    for (image, note) in [(&first, "1"), (&second, "2"), (&first, "1")] {
        assert_eq!(create(&daemon, &registry.push("app", &[image])).sh("cat /note"), note);
    }
    assert_eq!([base, &first.layers[1].stored].map(|blob| registry.downloads(blob)), [1, 1]);

    fs::write(daemon.state_dir.join("layers/default").join(&digest(base)[7..]), "rot").unwrap();
    second.layers[1] = gzipped(&["file note 3"]);
    assert_eq!(create(&daemon, &registry.push("app", &[&second])).sh("cat /note"), "3");
    assert_eq!(registry.downloads(base), 2);

    let thrifty = Daemon::start(&["--layer-cache", "100K"]);
    create(&thrifty, &format!("{}/app", registry.host));
    assert!(!thrifty.state_dir.join("layers/default").join(&digest(base)[7..]).exists());
}

fn an_index_gives_this_platforms_image() {
    let (daemon, registry, none) = (Daemon::start(&[]), Registry::start(false, &[]), scratch());
    let built_for = |architecture| Image {
        architecture,
        ..on_a_shell([gzipped(&[&format!("file for {architecture}")])])
    };
    let [arm, intel, risc] = ["arm64", "amd64", "riscv64"].map(built_for);
    assert_eq!(
        create(&daemon, &registry.push("all", &[&arm, &intel, &risc])).sh("cat /for"),
        "amd64"
    );
    refuses(
        &daemon,
        &registry.push("others", &[&arm, &risc]),
        none.path(),
        "only for: linux/arm64, linux/riscv64",
    );
    refuses(&daemon, &registry.push("one", &[&arm]), none.path(), "only for: linux/arm64");
}

fn a_login_comes_from_dockers_file() {
    let (registry, logins) = (Registry::start(true, &[]), scratch());
    let path = format!("PATH={}:{}", logins.path().display(), std::env::var("PATH").unwrap());
    let trusting =
        ["env".into(), format!("SSL_CERT_FILE={}", registry.certificate().display()), path];
    let daemon = Daemon::start_through(&trusting, &["--pool-size", "256M"]);
    let (image, host) = (registry.push("private", &[&on_a_shell([])]), &registry.host);
    let save = |text: String| fs::write(logins.path().join("config.json"), text).unwrap();
    let with = |auth| json!({"auths": {host: {"auth": auth}}, "psFormat": "x"}).to_string();
    let (right, wrong) = ("YW5uOm9wZW4tc2VzYW1l", "YW5uOndyb25n");

    refuses(
        &daemon,
        &image,
        logins.path(),
        &format!("has none for it; check the name, or run `docker login {host}`"),
    );
    save(format!("\u{feff}\r\n{}\r\n", with(right)));
    try_create(&Sandbox::reserve(&daemon), &image, logins.path()).ok();
    refuses(&Daemon::start(&[]), &image, logins.path(), "certificate");
    // The image is cached by now, which must be no way in.
    save(with(wrong));
    refuses(&daemon, &image, logins.path(), &format!("{host} refused the login"));
    save("{".into());
    refuses(&daemon, &image, logins.path(), "it is not Docker's JSON");

    let helper =
        "#!/bin/sh\ncat >/dev/null; echo '{\"Username\": \"ann\", \"Secret\": \"open-sesame\"}'";
    let mut install = Command::new("install");
    install
        .arg("/dev/stdin")
        .arg(logins.path().join("docker-credential-test"))
        .start_with(helper.as_bytes())
        .finish()
        .ok();
    save(json!({"credsStore": "test"}).to_string());
    let sandbox = Sandbox::reserve(&daemon);
    try_create(&sandbox, &image, logins.path()).ok();
    daemon.assert_nowhere("open-sesame");
    daemon.assert_nowhere(right);
}

fn layouts_and_archives_load() {
    let (daemon, folder) = (Daemon::start(&[]), scratch());
    let at = |name: &str| folder.path().join(name).display().to_string();
    let pack = |how: &str, to: &str, from: &str| {
        Command::new("tar").args([how, &at(to), "-C", &at(from), "."]).run().ok()
    };
    let note = |image: &str| create(&daemon, image).sh("cat /note");
    for tag in ["one", "two"] {
        on_a_shell([gzipped(&[&format!("file note {tag}")])]).lay_out(at("a:layout").as_ref(), tag);
    }
    assert_eq!(note(&at("a:layout:one")), "one");
    pack("-czf", "layout.tgz", "a:layout");
    assert_eq!(note(&format!("oci-archive:{}", at("layout.tgz:two"))), "two");
    refuses(
        &daemon,
        &at("a:layout"),
        folder.path(),
        "several images; add a colon and one of these: one, two",
    );
    refuses(&daemon, &at("a:layout:three"), folder.path(), "no such image, only these: one, two");

    // As Docker wrote them before version 25, with a link for a layer that comes twice.
    let top = Layer::plain(archive(&["file note saved"]));
    let image = on_a_shell([top.clone(), top]);
    let config = format!("{}.json", &digest(&image.config())[7..]);
    let list = json!([{"Config": config, "RepoTags": ["app:1"], "Layers": ["0/layer.tar", "1/layer.tar", "2/layer.tar"]}]);
    (0..3).for_each(|layer| fs::create_dir_all(at(&format!("saved/{layer}"))).unwrap());
    (0..2).for_each(|layer| {
        fs::write(at(&format!("saved/{layer}/layer.tar")), &image.layers[layer].stored).unwrap()
    });
    std::os::unix::fs::symlink("../1/layer.tar", at("saved/2/layer.tar")).unwrap();
    fs::write(at("saved/manifest.json"), format!("\u{feff}{list:#}\r\n")).unwrap();
    fs::write(at(&format!("saved/{config}")), image.config()).unwrap();
    pack("-cf", "saved.tar", "saved");
    assert_eq!([note(&at("saved.tar")), note(&at("saved.tar:app:1"))], ["saved"; 2]);

    fs::write(at("cut.tar"), &fs::read(at("saved.tar")).unwrap()[..500_000]).unwrap();
    refuses(&daemon, &at("cut.tar"), folder.path(), "nor a whole tar archive");
}

fn a_hostile_or_broken_layer_leaves_nothing() {
    let (daemon, registry, outside) = (Daemon::start(&[]), Registry::start(false, &[]), scratch());
    fs::write(outside.path().join("kept"), "kept").unwrap();
    let (path, up) = (outside.path().display(), "../".repeat(12));
    let (absolute, relative) = (format!("symlink out {path}"), format!("symlink out {up}{path}"));
    let cut = |layer: Layer, length| Layer { stored: layer.stored[..length].into(), ..layer };
    let escapes = "escapes the tree through a symlink";
    let assert_outside_is_as_it_was = || {
        let mut find = Command::new("find");
        let left =
            find.args([".", "-type", "f", "-printf", "%p %n %s"]).current_dir(&outside).run();
        assert_eq!(left.ok(), "./kept 1 4");
    };
    for (layers, words) in [
        (vec![gzipped(&[&format!("file {up}{path}/new x")])], "escapes the tree with \"..\""),
        (vec![gzipped(&[&absolute, "file out/new x"])], escapes),
        (vec![gzipped(&[&relative]), gzipped(&["file out/new x"])], escapes),
        (vec![gzipped(&[&absolute]), gzipped(&["file out/.wh.kept"])], escapes),
        (vec![gzipped(&[&relative]), gzipped(&["file out/below/.wh..wh..opq"])], escapes),
        (vec![gzipped(&[&absolute, "link stolen out/kept"])], "which is outside the tree"),
        (vec![gzipped(&["file .wh..."])], "is a whiteout of no file"),
        (vec![Layer::plain(vec![b'x'; 4096])], "layer 2: it is not a tar archive"),
        (vec![cut(gzipped(&["file a 1"]), 40)], "layer 2: it is"),
        (
            vec![Layer::plain(archive(&["file a 12345"])[..514].into())],
            "truncated or corrupt at \"a\"",
        ),
    ] {
        refuses(&daemon, &registry.push("bad", &[&on_a_shell(layers)]), outside.path(), words);
        assert_outside_is_as_it_was();
    }
    // This is how a layer begins to replace a symlink with a folder.
    let layers = [gzipped(&[&relative]), gzipped(&["file out/.wh..wh..opq"])];
    create(&daemon, &registry.push("opaque", &[&on_a_shell(layers)]));
    assert_outside_is_as_it_was();
}

fn a_wrong_digest_leaves_nothing() {
    let (daemon, registry, layout) = (Daemon::start(&[]), Registry::start(false, &[]), scratch());
    let (good, evil) = (Layer::plain(archive(&["file a good"])), archive(&["file a evil"]));
    let image = on_a_shell([good.clone()]);
    let reference = registry.push("app", &[&image]);
    image.lay_out(layout.path(), "v1");
    let config = String::from_utf8(image.config()).unwrap().replace("null", "{  }").into_bytes();
    for (blob, forged) in [(&good.stored, &evil), (&image.config(), &config)] {
        let in_layout = layout.path().join("blobs/sha256").join(&digest(blob)[7..]);
        for (file, image) in
            [(registry.file_of(blob), &*reference), (in_layout, layout.path().to_str().unwrap())]
        {
            fs::write(&file, forged).unwrap();
            refuses(
                &daemon,
                image,
                layout.path(),
                &format!("wrong digest: {}, not {}", digest(forged), digest(blob)),
            );
            fs::write(&file, blob).unwrap();
        }
    }
    let lying = on_a_shell([Layer { stored: evil, ..good }]);
    refuses(
        &daemon,
        &registry.push("lying", &[&lying]),
        layout.path(),
        "the content of layer 2 has the wrong digest",
    );
    assert_eq!(create(&daemon, &reference).sh("cat /a"), "good");
}

fn what_is_not_an_image_is_named() {
    let (daemon, registry, folder) = (Daemon::start(&[]), Registry::start(false, &[]), tiny_root());
    let (host, path) = (registry.host.clone(), folder.path());
    let stranger = Image { process: json!({"User": "nobody-at-all"}), ..on_a_shell([]) };
    try_create(&Sandbox::reserve(&daemon), &registry.push("app", &[&stranger]), path)
        .refused("no such user");
    refuses(&daemon, &format!("{host}/app:none"), path, "does not have it");
    refuses(&daemon, &format!("{host}/app@{}", digest(b"")), path, "does not have it");
    refuses(&daemon, &format!("{host}/App?x"), path, "use [REGISTRY/]NAME");
    refuses(&daemon, path.to_str().unwrap(), path, "for a plain tree, use `--rootfs`");
    refuses(&daemon, &format!("{}/none", path.display()), path, "no such file or folder");
    drop(registry);
    refuses(&daemon, &format!("{host}/app"), path, &format!("cannot reach {host}"));
}
