//! Turnpoint's vocabulary: ids, manifests, journal entries and the verdict rule. No I/O.

mod changes;
mod ids;
mod journal;
mod lineage;
mod manifest;
mod name;
mod policy;
mod text;
mod verdict;

pub use changes::*;
pub use ids::*;
pub use journal::*;
pub use lineage::*;
pub use manifest::*;
pub use name::*;
pub use policy::*;
pub use text::*;
pub use verdict::*;
