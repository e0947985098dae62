//! Reads the `stats-dump` file that CRIU leaves after a dump.
//!
//! ```text
//! magic: u32 | magic: u32 | size: u32 | protobuf { 1: { 1: freezing µs, 2: frozen µs, ... } }
//! ```

const MAGICS: [u8; 8] = [0x40, 0x59, 0x10, 0x55, 0x06, 0x33, 0x09, 0x57];

/// From when CRIU holds every process until it lets them go.
pub fn frozen_ms(file: &[u8]) -> Option<f64> {
    let mut rest = file.strip_prefix(&MAGICS)?.get(4..)?;
    // These fields are required, and are written in order, so no general decoder is needed.
    let mut after = |tag: u8| {
        rest = rest.strip_prefix(&[tag])?;
        let number = rest.split_off(..=rest.iter().position(|byte| byte & 0x80 == 0)?)?;
        Some(number.iter().rfold(0u64, |high, byte| high << 7 | u64::from(byte & 0x7f)) as f64)
    };
    after(0x0a)?;
    after(0x08)?;
    Some(after(0x10)? / 1e3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_start_of_a_real_file_and_refuses_less() {
        let file =
            b"\x40\x59\x10\x55\x06\x33\x09\x57\x26\0\0\0\x0a\x24\x08\xeb\x9b\x06\x10\xd6\xf9\x0c";
        assert_eq!(frozen_ms(file), Some(212.182));
        assert!((0..file.len()).all(|length| frozen_ms(&file[..length]).is_none()));
    }
}
