//! Generates the API's Rust with protox, so that a build needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=turnpoint");
    let descriptors = protox::compile(["turnpoint/v1/turnpoint.proto"], ["."])?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;
    // Ordered maps, so that equal requests encode to equal bytes.
    let builder = tonic_prost_build::configure().btree_map(".");
    // For the page, which speaks JSON.
    let builder = builder.type_attribute(".", "#[derive(serde::Serialize, serde::Deserialize)]");
    builder.message_attribute(".", "#[serde(default)]").compile_fds(descriptors)?;
    Ok(())
}
