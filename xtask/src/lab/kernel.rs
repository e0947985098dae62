//! The kernels that the lab boots.

use std::fmt;
use std::path::PathBuf;

use clap::ValueEnum;

use crate::layout;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Kernel {
    /// Debian 12's
    #[value(name = "6.1")]
    Bookworm,
    /// Debian 13's
    #[value(name = "6.12")]
    Trixie,
}

impl Kernel {
    pub const WITH_ZFS: Self = Self::Trixie;

    pub fn suite(self) -> &'static str {
        match self {
            Self::Bookworm => "bookworm",
            Self::Trixie => "trixie",
        }
    }

    /// Holds `vmlinuz`, `initramfs`, `config` and `lib/modules`.
    pub fn directory(self) -> PathBuf {
        layout::lab().join(format!("linux-{self}"))
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
