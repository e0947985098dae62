//! Turnpoint's vocabulary: ids, manifests, journal entries and the verdict rule. No I/O.

mod audit;
mod changes;
mod ids;
mod ignored;
mod journal;
mod lineage;
mod manifest;
mod name;
mod policy;
mod retention;
mod spec;
mod text;
mod verdict;

pub use audit::*;
pub use changes::*;
pub use ids::*;
pub use ignored::*;
pub use journal::*;
pub use lineage::*;
pub use manifest::*;
pub use name::*;
pub use policy::*;
pub use retention::*;
pub use spec::*;
pub use text::*;
pub use verdict::*;
