//! Uploads those parts of a checkpoint that the store lacks.

use std::{collections::HashMap, io, sync::Arc};

use turnpoint_catalog::{Holder, Key};
use turnpoint_engine::{Engine, Source, random};
use turnpoint_model::{
    CallId, Chain, Image, Manifest, PartName, RemotePart, Rule, SavedState, SnapshotId, Spec,
    Tenant,
};
use turnpoint_remote::Upload;

use super::Remote;
use crate::{Coordinator, Error, Result, lifecycle::Hold, locks::lock, sandbox::Sandbox};

type Listed = HashMap<PartName, RemotePart>;

/// A quota counts reflinked copies once, and a stream has each in full.
const QUOTAS_IN_A_STREAM: u64 = 16;

/// It fails once it has been given more than that many bytes.
struct Capped<'a>(&'a mut dyn io::Write, u64);

impl io::Write for Capped<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.0.write(bytes)?;
        self.1 = self.1.checked_sub(written as u64).ok_or_else(|| {
            io::Error::other(format!("with each copy in full, its files take over {QUOTAS_IN_A_STREAM} times its disk's limit"))
        })?;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// How a snapshot is to be sent.
struct Stream {
    source: Source,
    needs: Option<PartName>,
    /// Up to its source.
    chain: Chain,
    _source: Option<Hold>,
}

impl Coordinator {
    /// The holder is remote when this returns.
    pub(super) async fn send_checkpoint(
        self: &Arc<Self>,
        remote: &Remote,
        sandbox: &Sandbox,
        manifest: Manifest,
        holder: Holder,
    ) -> Result<()> {
        let (key, state) = (&sandbox.key, manifest.state.clone());
        let (names, files) = (PartName::in_manifest(&manifest), PartName::Files(state.snapshot));
        let mut listed = remote.catalog.parts(&key.tenant, &names).await?;
        if names.iter().all(|it| listed.contains_key(it)) {
            return Ok(remote.catalog.finish_upload(key, None, Some((holder, &names))).await?);
        }
        remote.greet().await?;
        // Forks have the same parts.
        let _alone =
            remote.sending.lock(state.image.map_or(files, |it| PartName::Image(it.id))).await;
        let mut packs = Vec::new();
        if let Some(image) = state.image.filter(|it| !listed.contains_key(&PartName::Image(it.id)))
        {
            packs = self.engine(move |engine| engine.store.packs(image)).await?;
        }
        let all = Vec::from_iter(
            names.iter().copied().chain(packs.iter().map(|&it| PartName::Pack(it, None))),
        );
        listed = remote.catalog.parts(&key.tenant, &all).await?;
        let stream = match listed.contains_key(&files) {
            true => None,
            false => Some(self.plan_stream(remote, sandbox, &manifest, holder).await?),
        };
        let (id, wanted, quota) = (key.id, names.clone(), sandbox.spec.limits.disk_bytes);
        let fill = move |engine: &Engine, upload: &mut Upload| {
            let mut parts = Vec::from_iter(
                stream.map(|it| put_files(engine, upload, files, &it, quota)).transpose()?,
            );
            for name in wanted.into_iter().filter(|it| !listed.contains_key(it)) {
                match (name, state.image) {
                    (PartName::Image(_), Some(image)) => {
                        parts.extend(put_image(engine, upload, image, &listed)?)
                    }
                    (PartName::Blob(digest), _) => {
                        parts.push(put(
                            upload,
                            name,
                            &mut &engine.store.blobs(id).get(digest)?[..],
                        )?);
                    }
                    _ => {}
                }
            }
            Ok(parts)
        };
        self.store(remote, key, Some((holder, &names)), fill).await
    }

    async fn plan_stream(
        self: &Arc<Self>,
        remote: &Remote,
        sandbox: &Sandbox,
        manifest: &Manifest,
        holder: Holder,
    ) -> Result<Stream> {
        let (key, mut base) = (&sandbox.key, None);
        let parent = match manifest.parent {
            Some(turn) => match self.manifest(key, turn).await {
                Err(error @ Error::Unavailable(_)) => return Err(error),
                found => found.ok().map(|it| it.state.snapshot),
            },
            None => None,
        };
        if let Some(parent) = parent
            && let needs = PartName::Files(parent)
            && let Some(chain) = remote
                .catalog
                .parts(&key.tenant, &[needs])
                .await?
                .remove(&needs)
                .and_then(|it| it.chain)
        {
            // A sandbox that wakes is compared with its head, so it has to be made from that.
            let is_a_sleep = matches!(holder, Holder::Sleep(_));
            if (is_a_sleep || !chain.is_too_long())
                && let Some(hold) = self.hold_if_here(parent).await?
            {
                return Ok(Stream {
                    source: Source::Ancestor(parent),
                    needs: Some(needs),
                    chain,
                    _source: Some(hold),
                });
            }
            if let Some(id) = chain.base {
                base = self.hold_if_here(id).await?.map(|hold| (id, hold));
            }
        }
        if matches!(holder, Holder::Sleep(_)) {
            return Err(Error::Failed("its head is not in the remote store".into()));
        }
        if base.is_none() {
            base = self.base_of(remote, &key.tenant, &sandbox.spec).await?;
        }
        let Some((base, hold)) = base else {
            return Ok(Stream {
                source: Source::Nothing,
                needs: None,
                chain: Chain::on(None),
                _source: None,
            });
        };
        self.send_base(remote, key, base).await?;
        let source = if manifest.rule == Rule::Created {
            Source::Import(base)
        } else {
            Source::Stranger(base)
        };
        Ok(Stream {
            source,
            needs: Some(PartName::Base(base)),
            chain: Chain::on(Some(base)),
            _source: Some(hold),
        })
    }

    async fn send_base(
        self: &Arc<Self>,
        remote: &Remote,
        key: &Key,
        base: SnapshotId,
    ) -> Result<()> {
        let name = PartName::Base(base);
        let _alone = remote.sending.lock(name).await;
        lock(&self.shelf.bases).insert(base);
        if remote.catalog.parts(&key.tenant, &[name]).await?.is_empty() {
            let whole = Stream {
                source: Source::Nothing,
                needs: None,
                chain: Chain::on(None),
                _source: None,
            };
            self.store(remote, key, None, move |engine, upload| {
                Ok(vec![put_files(engine, upload, name, &whole, None)?])
            })
            .await?;
        }
        Ok(())
    }

    /// The snapshot of the import that a sandbox began from, if this host has that.
    pub(super) async fn base_of(
        self: &Arc<Self>,
        remote: &Remote,
        tenant: &Tenant,
        spec: &Spec,
    ) -> Result<Option<(SnapshotId, Hold)>> {
        let Some(import) = spec.base else { return Ok(None) };
        let (_alone, place) = (remote.importing.lock(import).await, (tenant.clone(), import));
        let known = lock(&remote.imports).get(&place).copied();
        if let Some(base) = known
            && let Some(hold) = self.hold_if_here(base).await?
        {
            return Ok(Some((base, hold)));
        }
        let tenant = tenant.clone();
        let Some(base) = self.engine(move |engine| engine.store.base(&tenant, import)).await?
        else {
            return Ok(None);
        };
        lock(&remote.imports).insert(place, base);
        Ok(self.hold_if_here(base).await?.map(|hold| (base, hold)))
    }

    pub(super) async fn hold_if_here(
        self: &Arc<Self>,
        snapshot: SnapshotId,
    ) -> Result<Option<Hold>> {
        let hold = self.hold(SavedState::of_files(snapshot).parts()).await;
        Ok(self
            .engine(move |engine| Ok(engine.store.has_snapshot(snapshot)))
            .await?
            .then_some(hold))
    }

    /// One upload, whose parts are listed all together or not at all.
    async fn store(
        self: &Arc<Self>,
        remote: &Remote,
        key: &Key,
        holder: Option<(Holder, &[PartName])>,
        fill: impl FnOnce(&Engine, &mut Upload) -> Result<Vec<RemotePart>> + Send + 'static,
    ) -> Result<()> {
        let _slot = remote.slots.acquire().await;
        let path = format!("tenants/{}/{}", key.tenant.0, CallId::from(random()));
        remote.catalog.begin_upload(&path).await?;
        let (this, mut upload) = (self.clone(), Upload::new(&remote.bucket, path.clone()));
        let stored = async {
            let sent = tokio::task::spawn_blocking(move || {
                let parts = fill(&this.engine, &mut upload)?;
                Ok(upload.finish().map(|()| parts)?)
            });
            let parts = match sent.await? {
                Err(error @ Error::Unavailable(_)) => {
                    *remote.greeting.lock().await = None;
                    return Err(error);
                }
                other => other?,
            };
            Ok(remote.catalog.finish_upload(key, Some((&path, &parts)), holder).await?)
        };
        let stored = stored.await;
        if stored.is_err() {
            // Otherwise it goes in a week.
            let _ = remote.catalog.abandon_upload(&path).await;
        }
        stored
    }
}

fn put(upload: &mut Upload, name: PartName, content: &mut dyn io::Read) -> Result<RemotePart> {
    let object = upload.put(|out| io::copy(content, out).map(drop).map_err(Error::from))?;
    Ok(RemotePart { name, object, needs: Vec::new(), chain: None, saved_on: None })
}

fn put_files(
    engine: &Engine,
    upload: &mut Upload,
    name: PartName,
    stream: &Stream,
    quota: Option<u64>,
) -> Result<RemotePart> {
    // The base image is not in a quota.
    let cap = quota
        .filter(|_| stream.needs.is_some())
        .map_or(u64::MAX, |it| it.saturating_mul(QUOTAS_IN_A_STREAM));
    let snapshot = name.snapshot().expect("only files are sent as a stream");
    let object = upload.put(|out| {
        engine.store.send_files(stream.source, snapshot, &mut Capped(out, cap)).map_err(Error::from)
    })?;
    let chain = Some(stream.chain.with(object.bytes));
    Ok(RemotePart {
        name,
        object,
        needs: stream.needs.into_iter().collect(),
        chain,
        saved_on: None,
    })
}

/// Its packs that are not listed, and then its recipe.
fn put_image(
    engine: &Engine,
    upload: &mut Upload,
    image: Image,
    listed: &Listed,
) -> Result<Vec<RemotePart>> {
    let (store, mut parts, mut needs) = (&engine.store, Vec::new(), Vec::new());
    for pack in store.packs(image)? {
        let mut name = PartName::Pack(pack, None);
        if !listed.contains_key(&name) {
            name = PartName::Pack(pack, (!store.is_intact(image, pack)?).then_some(image.id));
            parts.push(put(upload, name, &mut store.open_part_of(image.id, Some(pack))?)?);
        }
        needs.push(name);
    }
    let recipe = put(upload, PartName::Image(image.id), &mut store.open_part_of(image.id, None)?)?;
    parts.push(RemotePart { needs, saved_on: Some(engine.traits()), ..recipe });
    Ok(parts)
}
