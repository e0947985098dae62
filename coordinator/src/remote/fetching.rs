//! Brings those parts of a checkpoint that this host lacks.

use std::{collections::HashMap, io::Read, iter, sync::Arc};

use futures_util::{StreamExt, TryStreamExt, stream};
use turnpoint_catalog::Key;
use turnpoint_model::{Image, ImageId, Manifest, PartName, RemotePart, SnapshotId, Spec, Traits};
use turnpoint_remote::Download;

use super::Remote;
use crate::{Coordinator, Error, Result, locks::lock, to_the_end};

const LOOKS_AT_ONCE: usize = 16;

type Listed = HashMap<PartName, RemotePart>;

impl Coordinator {
    /// Its parts must be named or held. One that is not remote either is left for its user to miss. `like` is
    /// an image that may have some of the same packs.
    pub(crate) async fn bring(
        self: &Arc<Self>,
        key: &Key,
        spec: &Spec,
        manifest: &Manifest,
        like: Option<ImageId>,
    ) -> Result<()> {
        self.bring_some(key, spec, PartName::in_manifest(manifest), (manifest.state.image, like))
            .await
    }

    /// The same for some of its parts.
    pub(crate) async fn bring_some(
        self: &Arc<Self>,
        key: &Key,
        spec: &Spec,
        names: Vec<PartName>,
        (image, like): (Option<Image>, Option<ImageId>),
    ) -> Result<()> {
        let Some((lacking, listed)) = self.lacking(key, names).await? else { return Ok(()) };
        let (this, key, spec) = (self.clone(), key.clone(), spec.clone());
        to_the_end(async move {
            let (remote, is_lacking) =
                (this.remote_for("that")?, |it: &PartName| lacking.contains(it));
            let files = async {
                let Some(snapshot) = lacking.iter().find_map(|it| it.snapshot()) else {
                    return Ok(());
                };
                this.fetch_files(remote, &key, &spec, snapshot, &listed).await
            };
            let processes = async {
                let Some(image) = image.filter(|it| is_lacking(&PartName::Image(it.id))) else {
                    return Ok(());
                };
                this.fetch_image(remote, (image, like), &listed).await
            };
            let blobs = lacking
                .iter()
                .filter(|it| matches!(it, PartName::Blob(_)))
                .map(|it| listed[it].object.clone());
            let (objects, bucket, id) = (Vec::from_iter(blobs), remote.bucket.clone(), key.id);
            let blobs = this.engine(move |engine| {
                let mut download = Download::new(&bucket, objects.clone());
                for object in objects {
                    // An empty one is read with the next.
                    let mut blob = vec![0; object.bytes as usize];
                    download.read_exact(&mut blob).map_err(|cause| {
                        turnpoint_engine::Error::Io { action: "fetch a record".into(), cause }
                    })?;
                    engine.store.blobs(id).put(&blob)?;
                }
                Ok(())
            });
            let (files, processes, blobs) = tokio::join!(files, processes, blobs);
            files.and(processes).and(blobs)
        })
        .await
    }

    /// Fails if a checkpoint's processes were saved on a host that had something which this one lacks.
    pub(crate) async fn check_fit(
        &self,
        key: &Key,
        spec: &Spec,
        manifest: &Manifest,
    ) -> Result<()> {
        let Some(saved_on) = self.saved_on(key, manifest).await? else { return Ok(()) };
        self.engine.traits().objection(spec.runtime, Some(&saved_on)).map_or(Ok(()), |why| {
            Err(Error::Refused(format!("turn {} cannot run on this host: {why}", manifest.turn)))
        })
    }

    /// `None` unless it has a process image, and that is remote.
    pub(crate) async fn saved_on(&self, key: &Key, manifest: &Manifest) -> Result<Option<Traits>> {
        let Some((remote, image)) = self.remote.as_ref().zip(manifest.state.image) else {
            return Ok(None);
        };
        let listed = remote.catalog.parts(&key.tenant, &[PartName::Image(image.id)]).await?;
        Ok(listed.into_values().next().and_then(|it| it.saved_on))
    }

    /// For a checkpoint that is not all here: fails unless the store has the rest, which it does not read.
    pub(crate) async fn find_remotely(
        self: &Arc<Self>,
        key: &Key,
        manifest: &Manifest,
    ) -> Result<bool> {
        let found = self.lacking(key, PartName::in_manifest(manifest)).await?;
        let Some((remote, (_, listed))) = self.remote.as_ref().zip(found) else { return Ok(false) };
        let looks = Vec::from_iter(listed.values().map(|it| remote.bucket.find(&it.object)));
        stream::iter(looks).buffer_unordered(LOOKS_AT_ONCE).try_collect::<()>().await?;
        Ok(true)
    }

    /// Those that are only remote, if any are, and the records of all that they need.
    async fn lacking(
        self: &Arc<Self>,
        key: &Key,
        mut names: Vec<PartName>,
    ) -> Result<Option<(Vec<PartName>, Listed)>> {
        let (Some(remote), id) = (&self.remote, key.id) else { return Ok(None) };
        let lacking = self.engine(move |turnpoint_engine::Engine { store, .. }| {
            names.retain(|name| match *name {
                PartName::Files(snapshot) => !store.has_snapshot(snapshot),
                PartName::Image(image) => !store.has_image(image),
                PartName::Blob(digest) => !store.blobs(id).has(digest),
                PartName::Base(_) | PartName::Pack(..) => false,
            });
            Ok(names)
        });
        let mut lacking = lacking.await?;
        if lacking.is_empty() {
            return Ok(None);
        }
        let listed = remote.catalog.parts_with_needs(&key.tenant, &lacking).await?;
        lacking.retain(|it| listed.contains_key(it));
        Ok((!lacking.is_empty()).then_some((lacking, listed)))
    }

    /// It applies the streams since the newest snapshot that is here.
    async fn fetch_files(
        self: &Arc<Self>,
        remote: &Remote,
        key: &Key,
        spec: &Spec,
        snapshot: SnapshotId,
        listed: &Listed,
    ) -> Result<()> {
        let _alone = remote.fetching.lock(PartName::Files(snapshot)).await;
        let chain = iter::successors(listed.get(&PartName::Files(snapshot)), |it| {
            listed.get(it.needs.first()?)
        });
        let (mut objects, mut onto) = (Vec::new(), None);
        for part in Vec::from_iter(chain) {
            let id = part
                .name
                .snapshot()
                .ok_or_else(|| Error::Damaged(format!("{} is no stream", part.name)))?;
            if let PartName::Base(_) = part.name {
                let hold = self.hold(turnpoint_model::SavedState::of_files(id).parts()).await;
                self.fetch_base(remote, key, spec, part, id).await?;
                onto = Some((id, hold));
            } else if self.engine(move |engine| Ok(engine.store.has_snapshot(id))).await? {
                onto = self.hold_if_here(id).await?.map(|hold| (id, hold));
            }
            if onto.is_some() {
                break;
            }
            objects.insert(0, part.object.clone());
        }
        if objects.is_empty() {
            return Ok(());
        }
        let (mut download, (onto, _hold)) = (Download::new(&remote.bucket, objects), onto.unzip());
        self.engine(move |engine| engine.store.receive_files(onto, snapshot, &mut download)).await
    }

    async fn fetch_base(
        self: &Arc<Self>,
        remote: &Remote,
        key: &Key,
        spec: &Spec,
        part: &RemotePart,
        base: SnapshotId,
    ) -> Result<()> {
        let _alone = remote.fetching.lock(part.name).await;
        let is_here = async || self.engine(move |engine| Ok(engine.store.has_snapshot(base))).await;
        lock(&self.shelf.bases).insert(base);
        // This host may have imported the same image.
        if is_here().await?
            || self.base_of(remote, &key.tenant, spec).await?.is_some_and(|it| it.0 == base)
        {
            return Ok(());
        }
        let mut download = Download::new(&remote.bucket, vec![part.object.clone()]);
        let fetched =
            self.engine(move |engine| engine.store.receive_files(None, base, &mut download)).await;
        if fetched.is_err() && is_here().await? { Ok(()) } else { fetched }
    }

    async fn fetch_image(
        self: &Arc<Self>,
        remote: &Remote,
        (image, like): (Image, Option<ImageId>),
        listed: &Listed,
    ) -> Result<()> {
        let name = PartName::Image(image.id);
        let (_alone, bucket) = (remote.fetching.lock(name).await, remote.bucket.clone());
        let parts = Vec::from_iter(
            listed[&name].needs.iter().chain([&name]).filter_map(|it| listed.get(it)).cloned(),
        );
        self.engine(move |engine| {
            let pack_of = |it: &RemotePart| {
                if let PartName::Pack(pack, _) = it.name { Some(pack) } else { None }
            };
            let sizes = Vec::from_iter(parts.iter().map(|it| (pack_of(it), it.object.bytes)));
            let open = |wanted: &[usize]| {
                Download::new(&bucket, wanted.iter().map(|&at| parts[at].object.clone()).collect())
            };
            if engine.store.has_image(image.id) {
                Ok(())
            } else {
                engine.store.receive_image((image, like), &sizes, open)
            }
        })
        .await
    }
}
