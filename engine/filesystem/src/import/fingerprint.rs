//! Recognises a source that was imported before, from its metadata alone.
//!
//! No user can set a ctime, and every change to a file sets it to the present. So a source whose
//! inodes and ctimes are the same has the same content.

use std::{
    thread,
    time::{Duration, SystemTime},
};

use turnpoint_model::{Digest, Tenant};

use super::walk::Walk;
use crate::Result;

/// Raise the number whenever an import would make a different tree from the same source.
const RECIPE: &str = "turnpoint base 2";

pub struct Fingerprint {
    pub digest: Digest,
    /// Since the Unix epoch.
    newest_ctime: Duration,
}

/// Of layers that `identity` names.
pub fn of_layers(identity: &str, tenant: &Tenant) -> Digest {
    let mut hasher = blake3::Hasher::new_derive_key(RECIPE);
    hasher.update(tenant.0.as_str().as_bytes()).update(b"\0layers ").update(identity.as_bytes());
    Digest::from(*hasher.finalize().as_bytes())
}

pub fn of(walk: Walk, tenant: &Tenant) -> Result<Fingerprint> {
    let mut hasher = blake3::Hasher::new_derive_key(RECIPE);
    hasher.update(tenant.0.as_str().as_bytes()).update(b"\0");
    let mut newest_ctime = Duration::ZERO;
    walk.for_each(|entry| {
        let stat = &entry.stat;
        let mut fields = [0; 10];
        fields[..3].copy_from_slice(&[
            stat.stx_mode.into(),
            stat.stx_uid.into(),
            stat.stx_gid.into(),
        ]);
        // Nothing else is copied from a mount such as /proc, whose times never stand still.
        if !entry.covered {
            let ((device, inode), ctime, mtime) =
                (entry.identity(), stat.stx_ctime, stat.stx_mtime);
            fields[3..].copy_from_slice(&[
                device,
                inode,
                stat.stx_size,
                ctime.tv_sec.cast_unsigned(),
                ctime.tv_nsec.into(),
                mtime.tv_sec.cast_unsigned(),
                mtime.tv_nsec.into(),
            ]);
            let ctime = Duration::new(ctime.tv_sec.try_into().unwrap_or(0), ctime.tv_nsec);
            newest_ctime = newest_ctime.max(ctime);
        }
        hasher.update(entry.path).update(b"\0").update(fields.map(u64::to_le_bytes).as_flattened());
        Ok(())
    })?;
    Ok(Fingerprint { digest: Digest::from(*hasher.finalize().as_bytes()), newest_ctime })
}

impl Fingerprint {
    /// Waits until a further change would get a later ctime. Two writes within one tick of the
    /// kernel's clock can get the same, and a copy made between them would be cached for both.
    pub fn settle(&self) {
        let whole_seconds = self.newest_ctime.subsec_nanos() == 0;
        let tick = Duration::from_millis(if whole_seconds { 2000 } else { 20 });
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        thread::sleep(self.newest_ctime.saturating_add(tick).saturating_sub(now).min(tick));
    }
}
