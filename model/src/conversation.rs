//! The message log's entries.

use crate::Digest;

pub const MODEL_ROLE: &str = "assistant";

#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    /// Of the conversation up to it. Each request repeats that, and the log keeps it once.
    pub place: Digest,
    pub role: String,
    pub text: String,
}

impl Message {
    /// Moves `place` on. A model's own words do not count there, since clients send them back reworked.
    pub fn after(place: &mut Digest, role: &str, text: String) -> Self {
        let said = if role == MODEL_ROLE { "" } else { &text };
        *place = Digest::of(format!("{place}{role}\0{said}").as_bytes());
        Self { place: *place, role: crate::excerpt(role.as_bytes(), 64), text }
    }
}
