//! Makes the files of a new sandbox's turn 0, and settles what in its spec depends on them.

use std::path::{Path, PathBuf};

use turnpoint_filesystem::{Error::BadRoot, Furnisher, Progress, disk};
use turnpoint_gateway::GATEWAY_ADDRESS;
use turnpoint_model::{Digest, InstanceId, Owner, RuntimeKind, SnapshotId, Spec, Tenant, excerpt};
use turnpoint_oci::Request;
use turnpoint_wire::user::User;

use crate::{Engine, Result, microvm::Shape, random};

type Furnished<T> = turnpoint_filesystem::Result<T>;

pub enum Origin {
    /// A directory or a tar archive.
    Tree(String),
    Image {
        reference: String,
        logins: Option<PathBuf>,
    },
}

pub struct Recipe {
    pub origin: Origin,
    /// From the host, to the sandbox.
    pub copies: Vec<(String, String)>,
}

/// A root tree as it was imported.
#[derive(Clone, Copy)]
pub struct Base {
    pub snapshot: SnapshotId,
    /// Two with the same digest have the same files.
    pub digest: Digest,
}

impl Recipe {
    /// Whether its base can be its turn 0.
    pub fn is_plain(&self, spec: &Spec) -> bool {
        matches!(self.origin, Origin::Tree(_))
            && self.copies.is_empty()
            && spec.shares.is_empty()
            && spec.network.is_none()
    }
}

impl Engine {
    /// A failure leaves nothing behind.
    pub fn import(
        &self,
        tenant: &Tenant,
        recipe: &Recipe,
        spec: &mut Spec,
        progress: &Progress,
    ) -> Result<Base> {
        let (files, snapshot) = (&*self.store.files, SnapshotId::from(random()));
        if spec.runtime == RuntimeKind::Microvm {
            self.runtimes.microvms.check()?;
        }
        for share in &mut spec.shares {
            share.host = self.shareable(&share.host)?;
        }
        let digest = match &recipe.origin {
            Origin::Tree(path) => files.import(tenant, Path::new(path), snapshot, progress)?,
            Origin::Image { reference, logins } => {
                let request = Request { image: reference, logins: logins.as_deref(), tenant };
                let image = self.images.import(&request, files, snapshot, progress)?;
                let digest = Digest::of(image.id.as_bytes());
                (spec.origin, spec.defaults) =
                    (Some((reference.clone(), image.id)), image.defaults);
                digest
            }
        };
        match spec.runtime {
            RuntimeKind::Container => Ok(Base { snapshot, digest }),
            RuntimeKind::Microvm => {
                let on_disk = self.put_on_a_disk(tenant, Base { snapshot, digest }, spec);
                if let Err(error) = files.remove_snapshot(snapshot) {
                    tracing::warn!(%error, "an import stays until the daemon next starts");
                }
                on_disk
            }
        }
    }

    fn put_on_a_disk(&self, tenant: &Tenant, tree: Base, spec: &Spec) -> Result<Base> {
        let (files, snapshot) = (&*self.store.files, SnapshotId::from(random()));
        let bytes = Shape::of(spec).disk_bytes;
        let digest =
            Digest::of(format!("a disk of {bytes} with {} for {tenant:?}", tree.digest).as_bytes());
        files.derive(digest, snapshot, &|folder| {
            let copy = InstanceId::from(random());
            let source = files.clone_tree(tree.snapshot, copy);
            let made = source
                .and_then(|it| disk::make(folder, bytes, &it.path, &|| files.keep_headroom()));
            made.and(files.remove_tree(copy))
        })?;
        Ok(Base { snapshot, digest })
    }

    /// Makes snapshot `to`, by way of a standby's tree if there is one. A failure leaves nothing else
    /// behind, but that tree may have changed.
    pub fn make_root(
        &self,
        recipe: &Recipe,
        spec: &mut Spec,
        (base, standby): (Base, Option<InstanceId>),
        to: SnapshotId,
        progress: &Progress,
    ) -> Result<()> {
        let (files, is_plain) = (&*self.store.files, recipe.is_plain(spec));
        let mut make = |tree| {
            let runtime = spec.runtime;
            let mut add = |root: &Furnisher| furnish(root, recipe, spec);
            match runtime {
                _ if is_plain => {}
                RuntimeKind::Container => files.furnish(tree, progress, &mut add)?,
                RuntimeKind::Microvm => {
                    disk::furnish(&files.tree(tree)?.path, self.store.state.path(), progress, add)?;
                }
            }
            files.snapshot(tree, to).map(drop)
        };
        let tree = InstanceId::from(random());
        if let Some(standby) = standby {
            return Ok(make(standby)?);
        }
        let made = files.clone_tree(base.snapshot, tree).and_then(|_| make(tree));
        if let Err(error) = files.remove_tree(tree) {
            tracing::warn!(%error, "a working copy stays until the daemon next starts");
        }
        Ok(made?)
    }

    /// Its real path.
    pub fn shareable(&self, host: &str) -> Furnished<String> {
        let unfit = |why: &dyn ToString| {
            BadRoot(format!("cannot mount {}: {}", excerpt(host.as_bytes(), 300), why.to_string()))
        };
        let (real, state) = (
            Path::new(host).canonicalize().map_err(|cause| unfit(&cause))?,
            self.store.state.path(),
        );
        if !real.is_dir() {
            return Err(unfit(&"it is not a folder; mount the one that holds it, or use `--copy`"));
        }
        if state.starts_with(&real) || real.starts_with(state) {
            return Err(unfit(&"it overlaps the state directory, which no sandbox may reach"));
        }
        real.into_os_string().into_string().map_err(|_| unfit(&"its real path is not UTF-8"))
    }
}

fn furnish(root: &Furnisher, recipe: &Recipe, spec: &mut Spec) -> Furnished<()> {
    if let Some(name) = &spec.defaults.user {
        let user = User::parse(name, &root.read("/etc/passwd"), &root.read("/etc/group")).map_err(
            |why| {
                BadRoot(format!(
                    "the image's user is \"{}\", but it has {why}",
                    excerpt(name.as_bytes(), 80)
                ))
            },
        )?;
        spec.owner = Owner { user: user.uid, group: user.gid };
    }
    if spec.network.is_some() {
        root.write_in_etc("resolv.conf", &format!("nameserver {GATEWAY_ADDRESS}\n"))?;
    }
    if let Some(signer) = spec.network.as_ref().and_then(|it| it.signer.as_ref()) {
        trust(root, &signer.certificate, &mut spec.defaults.environment)?;
    }
    let hosts = root.read("/etc/hosts");
    if !hosts.split_whitespace().any(|word| word == spec.hostname) {
        root.write_in_etc(
            "hosts",
            &format!("{}\n127.0.1.1 {}\n", hosts.trim_end(), spec.hostname),
        )?;
    }
    let copy = |(host, path): &(String, String)| root.copy(Path::new(host), path, spec.owner);
    let mut filled = recipe.copies.iter().map(copy).collect::<Furnished<Vec<_>>>()?;
    for share in &mut spec.shares {
        share.path = root.make_directory(&share.path, spec.owner)?;
        let unfit = |why: &str| {
            BadRoot(format!(
                "cannot mount a folder at {}: {why}",
                excerpt(share.path.as_bytes(), 300)
            ))
        };
        // CRIU's options have no way to quote these.
        if share.path == "/" || share.path.contains(|c: char| c == ']' || c.is_control()) {
            return Err(unfit("choose a path below /, with no ] or control character"));
        }
        if filled.iter().any(|other| Path::new(other).starts_with(&share.path)) {
            return Err(unfit("it would hide another mount, or a copy"));
        }
        filled.push(share.path.clone());
    }
    let mounted = || spec.shares.iter().map(|share| Path::new(&share.path));
    if let Some(inner) =
        mounted().find(|one| mounted().any(|other| other != *one && one.starts_with(other)))
    {
        return Err(BadRoot(format!(
            "cannot mount a folder at {}: it is inside another mount",
            inner.display()
        )));
    }
    spec.defaults.directory.iter().try_for_each(|it| root.make_directory(it, spec.owner).map(drop))
}

/// Adds a certificate to a copy of the tree's bundle, which an upgrade of its packages leaves alone.
fn trust(
    root: &Furnisher,
    certificate: &str,
    environment: &mut Vec<(String, String)>,
) -> Furnished<()> {
    const NAME: &str = "turnpoint-certificates.pem";
    const BUNDLES: [&str; 3] = [
        "/etc/ssl/certs/ca-certificates.crt",
        "/etc/pki/tls/certs/ca-bundle.crt",
        "/etc/ssl/cert.pem",
    ];
    const VARIABLES: [&str; 7] = [
        "SSL_CERT_FILE",
        "CURL_CA_BUNDLE",
        "GIT_SSL_CAINFO",
        "REQUESTS_CA_BUNDLE",
        "PIP_CERT",
        "AWS_CA_BUNDLE",
        "NODE_EXTRA_CA_CERTS",
    ];
    let is_named = |it: &(String, String)| VARIABLES.contains(&&*it.0);
    let mut named = Vec::from_iter(environment.extract_if(.., |it| is_named(it)).map(|it| it.1));
    named.sort();
    named.dedup();
    let on_host = BUNDLES.iter().filter_map(|it| std::fs::read_to_string(it).ok());
    let usual = BUNDLES.iter().map(|it| root.read(it)).chain(on_host).find(|it| !it.is_empty());
    let parts =
        usual.into_iter().chain(named.iter().map(|it| root.read(it))).chain([certificate.into()]);
    environment.extend(VARIABLES.map(|name| (name.into(), format!("/etc/{NAME}"))));
    root.write_in_etc(NAME, &Vec::from_iter(parts).join("\n"))
}
