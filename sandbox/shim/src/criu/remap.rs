//! Whether a dump had to make a link. It does for an open file that has lost the name it was opened
//! by, but has another.

use std::{io, path::Path};

const LINKED: i32 = 0;

#[derive(prost::Message)]
struct Remap {
    #[prost(int32, optional, tag = "3")]
    kind: Option<i32>,
}

pub fn needs_link(image: &Path) -> io::Result<bool> {
    let remaps: Vec<Remap> = super::entries::read(&image.join("remap-fpath.img"))?;
    Ok(remaps.iter().any(|remap| remap.kind.unwrap_or(LINKED) == LINKED))
}
