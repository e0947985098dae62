//! Declared, guarded and opaque effects. Each test has a daemon, a mock payment service and a network
//! namespace to itself.

fn main() -> std::process::ExitCode {
    turnpoint_tests::run(turnpoint_tests::pytests("tests/suites/effects", |_| {}))
}
