//! Watches the bytes that the `tar` crate reads, for three things that it does not do: tell a cut
//! archive from a whole one, bound the size of a header, and hand over pax records unparsed.

use std::{
    cell::{Cell, RefCell},
    io::{self, Read},
};

const BLOCK_BYTES: usize = 512;
/// The `tar` crate holds a whole extended header in memory.
const MAX_HEADER_BYTES: usize = 1 << 20;

pub struct Tap<R> {
    input: RefCell<R>,
    recording: RefCell<Option<Vec<u8>>>,
    ran_out: Cell<bool>,
}

impl<R: Read> Tap<R> {
    pub fn new(input: R) -> Self {
        Self {
            input: RefCell::new(input),
            recording: RefCell::new(None),
            ran_out: Cell::new(false),
        }
    }

    /// Whether a read has met the end of the input.
    pub fn ran_out(&self) -> bool {
        self.ran_out.get()
    }

    /// Runs `advance`, which must go from the end of one entry's data to the start of the next's,
    /// and also returns the pax records in between.
    pub fn with_pax_records<T>(
        &self,
        advance: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<(T, Vec<u8>)> {
        self.recording.replace(Some(Vec::new()));
        let advanced = advance();
        let recorded = self.recording.take().unwrap_or_default();
        let advanced = advanced?;

        let padding_bytes = recorded.len() % BLOCK_BYTES;
        let mut headers = tar::Archive::new(&recorded[padding_bytes..]);
        let mut records = Vec::new();
        for header in headers.entries()?.raw(true) {
            let mut header = header?;
            match header.header().entry_type() {
                tar::EntryType::XHeader => drop(header.read_to_end(&mut records)?),
                tar::EntryType::GNULongName | tar::EntryType::GNULongLink => {}
                _ => break,
            }
        }
        Ok((advanced, records))
    }
}

impl<R: Read> Read for &Tap<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.borrow_mut().read(buffer)?;
        if count == 0 && !buffer.is_empty() {
            self.ran_out.set(true);
        }
        if let Some(recording) = self.recording.borrow_mut().as_mut() {
            recording.extend(&buffer[..count]);
            if recording.len() > MAX_HEADER_BYTES {
                return Err(io::Error::other("an entry's header is over 1 MiB"));
            }
        }
        Ok(count)
    }
}
