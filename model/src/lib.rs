//! Turnpoint's vocabulary: ids, manifests, journal entries and the verdict rule. No I/O.

mod audit;
mod authority;
mod changes;
mod conversation;
mod effects;
mod ids;
mod ignored;
mod journal;
mod lineage;
mod manifest;
mod name;
mod oversight;
mod policy;
mod retention;
mod spec;
mod text;
mod verdict;
mod watchdog;

pub use audit::*;
pub use authority::*;
pub use changes::*;
pub use conversation::*;
pub use effects::*;
pub use ids::*;
pub use ignored::*;
pub use journal::*;
pub use lineage::*;
pub use manifest::*;
pub use name::*;
pub use oversight::*;
pub use policy::*;
pub use retention::*;
pub use spec::*;
pub use text::*;
pub use verdict::*;
pub use watchdog::*;
