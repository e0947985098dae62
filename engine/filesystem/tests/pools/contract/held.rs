//! `disturbed`: whether an old process image still fits the new files.

use turnpoint_model::{HeldFile, printable};

use crate::fixture::Pool;

#[test]
fn what_disturbs_a_held_file() {
    let pool = Pool::new();
    let seed =
        pool.seed("mkdir -p a/b/c other; echo x >a/b/f; ln a/b/f other/twin; mkfifo a/b/fifo");
    for (held, watched, script, expected) in [
        ("a/b/f", false, "touch a/b/g other/g; chmod 700 a; cat a/b/f", None),
        ("a/b/f", false, "mv a z; mv z a", None),
        ("a/b/f", false, "echo y >>a/b/f", Some("/a/b/f")),
        ("a/b/f", false, "cp -p a/b/f t; printf y 1<>a/b/f; touch -r t a/b/f", Some("/a/b/f")),
        ("a/b/f", false, "mv a/b/f a/b/g", Some("/a/b/f")),
        ("a/b/f", false, "rm other/twin", Some("/a/b/f")),
        ("a/b/f", false, "rm other/twin a/b/f", Some("/a/b/f")),
        ("a/b/f", false, "mv a z", Some("/a/b/f")),
        ("a/b/f", false, "mv other z", Some("/a/b/f")),
        ("a/b/f", false, "mv a z; mkdir a; mv z/b a", Some("/a/b/f")),
        ("a/b/fifo", false, "exec 3<>a/b/fifo; echo x >&3", None),
        ("a/b", false, "touch a/b/new; rm a/b/f", None),
        ("a/b", false, "chmod 700 a/b", Some("/a/b")),
        ("a/b/c", false, "rmdir a/b/c; mkdir a/b/c", Some("/a/b/c")),
        ("a/b", true, "touch a/new a/b/c/new a/b/t; rm a/b/t", None),
        ("a/b", true, "touch a/b/new", Some("/a/b")),
        ("a/b", true, "rmdir a/b/c", Some("/a/b")),
        ("a/b", true, "echo y >>other/twin", Some("/a/b")),
        (".", false, "touch new", None),
        (".", true, "touch new", Some("/")),
    ] {
        let instance = pool.start(seed);
        let files = [("etc/hosts", false), (held, watched)]
            .map(|(path, watched)| HeldFile { inode: instance.inode(path), watched });
        instance.sh(script);
        let path = pool.disturbed(seed, instance.save(), &files).unwrap();
        // Either of its names will do.
        let path = path.map(|path| printable(&path).replace("/other/twin", "/a/b/f"));
        assert_eq!(path.as_deref(), expected, "{held}: {script}");
    }
}

#[test]
fn a_file_that_got_its_name_back_was_touched() {
    let pool = Pool::new();
    let seed = pool.seed("echo x >f; mkfifo fifo; touch other");
    for (script, expected) in
        [("ln f g; rm f; mv g f", true), ("cat f; touch other; exec 3<>fifo; echo x >&3", false)]
    {
        let instance = pool.start(seed);
        let held =
            [".", "f", "fifo"].map(|path| HeldFile { inode: instance.inode(path), watched: false });
        instance.sh(script);
        assert_eq!(pool.touched(seed, instance.save(), &held).unwrap(), expected, "{script}");
    }
}
