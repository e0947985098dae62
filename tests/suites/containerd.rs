//! The runtime under a real containerd, by `ctr` and by CRI; the manifests; and `attach`, on plain runc.

#[path = "containerd/attach.rs"]
mod attach;
#[path = "containerd/plain.rs"]
mod plain;

use turnpoint_tests::{pytests, shared, skipped_for_lack_of};

fn main() -> std::process::ExitCode {
    let mut trials = pytests("tests/suites/containerd", |_| {});
    if shared("cases").is_none() {
        trials.retain(|it| !it.name().contains("test_the_cases"));
        trials.push(skipped_for_lack_of("cases"));
    }
    // The longest goes first.
    turnpoint_tests::run(attach::trials().into_iter().rev().chain(trials).collect())
}
