//! Spinners for long work. They draw on stderr, and only when it is a terminal.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::output::safe;

/// Work that ends sooner than this shows nothing.
const QUIET: Duration = Duration::from_millis(200);
const TICK: Duration = Duration::from_millis(100);

pub struct Spinner(ProgressBar);

impl Spinner {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{spinner} {elapsed:>3} {wide_msg}");
        let bar = ProgressBar::new_spinner().with_style(style.expect("the template is valid"));
        Self(bar.with_finish(ProgressFinish::AndClear))
    }

    pub fn is_visible(&self) -> bool {
        !self.0.is_hidden()
    }

    pub fn say(&self, message: &str) {
        self.0.set_message(safe(message));
    }

    /// Takes the spinner off the screen while `print` runs.
    pub fn suspend<T>(&self, print: impl FnOnce() -> T) -> T {
        self.0.suspend(print)
    }

    /// Spins until `work` is done, asking `message` what to say.
    pub async fn during<T>(
        &self,
        work: impl Future<Output = T>,
        mut message: impl AsyncFnMut() -> Option<String>,
    ) -> T {
        let spin = async {
            tokio::time::sleep(QUIET).await;
            loop {
                match message().await {
                    Some(message) => self.say(&message),
                    None => self.0.tick(),
                }
                tokio::time::sleep(TICK).await;
            }
        };
        let result = tokio::select! {
            result = work => result,
            never = spin, if self.is_visible() => never,
        };
        self.0.finish_and_clear();
        result
    }
}

/// Spins with a fixed message until `work` is done.
pub async fn spin<T>(message: &str, work: impl Future<Output = T>) -> T {
    Spinner::new().during(work, async || Some(message.to_owned())).await
}
