//! Makes what users install.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::Result;

use crate::build::{self, Profile};
use crate::layout::{self, Layout};
use crate::setup::{self, Goal};
use crate::shell::Run;
use crate::{cache, digest};

pub fn run(layout: &Layout) -> Result<()> {
    setup::ensure(layout, Goal::Clients)?;
    let (built, out) =
        (build::workspace(layout, Profile::RELEASE, &[])?, layout.target.join("packages"));
    make(layout, &built.turnpoint, Profile::RELEASE, &out)?;
    let (version, tag) =
        (env!("CARGO_PKG_VERSION"), concat!("turnpoint:", env!("CARGO_PKG_VERSION")));
    // Only root can read all of the tree.
    let mut image = crate::root::command(layout.repository.join("deploy/kubernetes/image"), &[])?;
    let [archive, package] =
        [format!("turnpoint-image-{version}.tar"), format!("turnpoint_{version}_amd64.deb")];
    image.arg(tag).args([layout::demo_root(), out.join(archive), out.join(package)]).run()?;
    fs::read_dir(out)?.try_for_each(|entry| entry.map(|it| println!("{}", it.path().display())))?;
    Ok(())
}

pub fn make(layout: &Layout, turnpoint: &Path, profile: Profile, out: &Path) -> Result<()> {
    let helper = zfs_helper(layout, profile)?;
    cache::publish(out, |out| {
        fs::create_dir(out)?;
        let mut assemble = Command::new(layout.repository.join("deploy/debian/assemble"));
        assemble.arg(env!("CARGO_PKG_VERSION")).args([
            turnpoint,
            layout::CRIU.as_ref(),
            &helper,
            out,
        ]);
        assemble.current_dir(&layout.repository).read()?;

        // The build leaves files beside its sources.
        let copy = out.join("python");
        Command::new("cp")
            .arg("-r")
            .arg(layout.repository.join("clients/python"))
            .arg(&copy)
            .run()?;
        let mut pip = Command::new(layout::python());
        pip.args(["-m", "pip", "wheel", "--no-deps", "--wheel-dir"]).args([out, &copy]).read()?;
        cache::remove(&copy)?;

        npm(layout)?.args(["pack", "--pack-destination"]).arg(out).read().map(drop)
    })
}

/// In the TypeScript package's folder, with its dependencies installed.
pub fn npm(layout: &Layout) -> Result<Command> {
    let (folder, tools) =
        (layout.repository.join("clients/typescript"), layout::client_tools().join("bin"));
    let search = env::join_paths(
        [tools.clone()]
            .into_iter()
            .chain(env::split_paths(&env::var_os("PATH").unwrap_or_default())),
    )?;
    let npm = || {
        let mut npm = Command::new(tools.join("node"));
        npm.arg(tools.join("npm"))
            .arg("--loglevel=error")
            .current_dir(&folder)
            .env("PATH", &search);
        npm
    };
    let (stamp, wanted) = (
        folder.join("node_modules/.stamp"),
        digest::of(&fs::read(folder.join("package-lock.json"))?),
    );
    if fs::read_to_string(&stamp).ok().as_ref() != Some(&wanted) {
        npm()
            .args(["ci", "--prefer-offline", "--no-audit", "--no-fund", "--ignore-scripts"])
            .read()?;
        fs::write(stamp, wanted)?;
    }
    Ok(npm())
}

/// Unlike the lab's, it finds its libraries where ZFS's own packages put them.
fn zfs_helper(layout: &Layout, profile: Profile) -> Result<PathBuf> {
    let target = layout.target.join("packaged-helper");
    build::zfs_helper_cargo(layout, "build")
        .arg(profile.flag())
        .env("CARGO_TARGET_DIR", &target)
        .read()?;
    Ok(target.join(profile.folder()).join(build::ZFS_HELPER))
}
