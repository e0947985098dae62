//! The providers' side of the LLM proxy: what a request is, how it is sent, and which bytes of its
//! reply would let an agent act. It knows nothing of sandboxes.

mod call;
mod events;
mod messages;
mod retry;
mod tape;
mod upstream;

pub use call::{Call, Request};
pub use reqwest::Url;
pub use tape::{End, Head, Tape};
pub use upstream::{Outcome, Provider, Upstream};
