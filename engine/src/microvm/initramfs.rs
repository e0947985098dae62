//! Adds this very program to a guest's initramfs, with the libraries that it has loaded. So the agent is
//! always of the daemon's own release, and a guest kernel's files need know nothing of it.

use std::{
    ffi::{CStr, OsStr, c_int, c_void},
    fs::File,
    io::{self, BufWriter, Read, Seek, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use crate::GUEST_VERB;

const FOLDER: &str = "turnpoint";
const PROGRAM: &str = "turnpoint/agent";
const LOADER: &str = "turnpoint/loader";

/// Returns the kernel's arguments that start the agent.
pub fn write(to: &Path, modules: Option<&Path>) -> io::Result<String> {
    let mut archive = Archive(BufWriter::new(File::create_new(to)?));
    if let Some(modules) = modules {
        io::copy(&mut File::open(modules)?, &mut archive.0)?;
    }
    archive.header(FOLDER.as_bytes(), libc::S_IFDIR | 0o755, 0)?;
    let mut loaded = loaded().into_iter();
    let program = loaded.next().expect("the first is the program");
    archive.file(PROGRAM.as_bytes(), Path::new("/proc/self/exe"), program.bytes)?;
    // SAFETY: the call has no preconditions.
    let loader_base = unsafe { libc::getauxval(libc::AT_BASE) };
    for Loaded { path, base, bytes } in loaded.filter(|it| it.path.is_absolute()) {
        let own_name =
            [FOLDER.as_bytes(), b"/", path.file_name().unwrap_or_default().as_bytes()].concat();
        archive.file(
            if base == loader_base { LOADER.as_bytes() } else { &own_name },
            &path,
            bytes,
        )?;
    }
    archive.header(b"TRAILER!!!", 0, 0)?;
    archive.0.flush()?;
    Ok(match loader_base {
        0 => format!("rdinit=/{PROGRAM} -- {GUEST_VERB}"),
        _ => format!("rdinit=/{LOADER} -- --library-path /{FOLDER} /{PROGRAM} {GUEST_VERB}"),
    })
}

/// In cpio's `newc` format.
struct Archive(BufWriter<File>);

impl Archive {
    fn file(&mut self, name: &[u8], from: &Path, most_bytes: u64) -> io::Result<()> {
        let content = File::open(from)?;
        self.header(name, libc::S_IFREG | 0o755, content.metadata()?.len().min(most_bytes))?;
        io::copy(&mut content.take(most_bytes), &mut self.0).map(drop)
    }

    fn header(&mut self, name: &[u8], mode: u32, bytes: u64) -> io::Result<()> {
        let (links, name_bytes) = (1, name.len() as u64 + 1);
        let fields = [0, mode.into(), 0, 0, links, 0, bytes, 0, 0, 0, 0, name_bytes, 0];
        self.align()?;
        write!(self.0, "070701{}", String::from_iter(fields.map(|field| format!("{field:08x}"))))?;
        self.0.write_all(&[name, &[0]].concat())?;
        self.align()
    }

    fn align(&mut self) -> io::Result<()> {
        let length = self.0.stream_position()?;
        self.0.write_all(&[0; 3][..(length.next_multiple_of(4) - length) as usize])
    }
}

struct Loaded {
    path: PathBuf,
    base: u64,
    /// How much of the file the loader reads. Its symbols come after that, and would fill a small guest.
    bytes: u64,
}

/// The program, and then its libraries.
fn loaded() -> Vec<Loaded> {
    unsafe extern "C" fn note(
        info: *mut libc::dl_phdr_info,
        _: usize,
        found: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader gives a whole record, with a name and that many segments, and the last
        // argument as it was given.
        let (name, base, segments, found) = unsafe {
            (
                CStr::from_ptr((*info).dlpi_name),
                (*info).dlpi_addr,
                std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into()),
                &mut *found.cast::<Vec<Loaded>>(),
            )
        };
        let bytes = segments.iter().map(|it| it.p_offset + it.p_filesz).max().unwrap_or(u64::MAX);
        found.push(Loaded { path: OsStr::from_bytes(name.to_bytes()).into(), base, bytes });
        0
    }

    let mut found = Vec::<Loaded>::new();
    // SAFETY: the list outlives the call, and is of the type that `note` takes it for.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut found).cast()) };
    found
}
