//! Reads a sandbox's berth.

use std::fs::{File, TryLockError};

use turnpoint_model::{Berth, Spec};

/// `None` if it has none, or its container is not there.
pub fn berth_of(spec: &Spec) -> Option<Berth> {
    let file = File::open(spec.berth.as_ref()?).ok()?;
    matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)).then_some(())?;
    serde_json::from_reader(std::io::BufReader::new(file)).ok()
}

/// With what its container now gives it.
pub fn berthed(mut spec: Spec) -> Spec {
    if let Some(berth) = berth_of(&spec) {
        berth.apply(&mut spec);
    }
    spec
}

/// It needs one to run.
pub fn has_no_container(spec: &Spec) -> bool {
    spec.berth.is_some() && berth_of(spec).is_none()
}
