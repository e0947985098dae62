//! A session is a shell's directory, variables and functions, kept as the script that sets them.
//!
//! The shell reads that record, and the command, from a file in memory, and writes the new record
//! over it as it ends. The command is kept out of the shell's arguments, where `pkill -f` would
//! find it and kill the shell.

use std::{
    ffi::OsStr,
    fs::File,
    io,
    os::{
        fd::AsRawFd,
        unix::{ffi::OsStrExt, fs::FileExt, process::CommandExt},
    },
    path::Path,
    process,
};

use rustix::fs::{MemfdFlags, memfd_create};
use turnpoint_wire::{
    ByteBuf,
    init::{Command, MAX_SESSION_BYTES, MIN_SOUGHT_BYTES},
};

/// The scripts beside this file name it too.
const RECORD_FD: i32 = 62;
/// The last line of a record that was written whole.
const END: &[u8] = b"\n#end\n";
/// The first line of a record that needs no bash.
const PLAIN: &[u8] = b"#sh\n";
const RUN: &str = r#". /proc/self/fd/62; eval "$__turnpoint_run"; __turnpoint_save"#;
/// In place of a command that would otherwise run in the wrong directory.
const GONE: &[u8] =
    br#"cd /; printf 'turnpoint: cannot enter %s, so the command did not run; %s\n' \
    "$__turnpoint_gone" 'the session is now in /' >&2; exit 126"#;
const QUOTES: &[u8] = br#"\'""#;

/// One command's use of a session.
pub struct Session {
    pub file: File,
    /// Each secret's name, and a form that it could have in a record, as that is or unquoted.
    sought: Vec<(String, Vec<u8>)>,
}

impl Session {
    pub fn new(spec: &Command) -> io::Result<Self> {
        let is_special = |c: char| !c.is_ascii_alphanumeric() && !"+-./:=@_".contains(c);
        let secrets = spec.secrets.0.iter().filter(|(_, value)| value.len() >= MIN_SOUGHT_BYTES);
        let sought = secrets.flat_map(|(name, value)| {
            let plain = value.split(is_special).max_by_key(|part| part.len());
            let plain = plain.filter(|part| part.len() >= MIN_SOUGHT_BYTES).unwrap_or(value);
            let bare = Vec::from_iter(value.bytes().filter(|c| !QUOTES.contains(c)));
            [plain.into(), bare]
                .into_iter()
                .filter(|form| !form.is_empty())
                .map(|form| (name.clone(), form))
        });
        Ok(Self {
            file: memfd_create("session", MemfdFlags::CLOEXEC)?.into(),
            sought: sought.collect(),
        })
    }

    /// What the shell saved, or `None` if it was killed or replaced before it could.
    pub fn saved_record(&self) -> io::Result<Option<ByteBuf>> {
        let Some(record) = take_record(&self.file)? else { return Ok(None) };
        let bare = if self.sought.is_empty() { Vec::new() } else { unquoted(&record) };
        let holds = |part: &[u8]| {
            [&record[..], &bare]
                .iter()
                .any(|text| text.windows(part.len()).any(|window| window == part))
        };
        match self.sought.iter().find(|(_, part)| holds(part)) {
            Some((name, _)) => {
                Err(io::Error::other(format!("it holds a copy of the secret {name}")))
            }
            None => Ok(Some(record)),
        }
    }
}

/// The shell that runs `argv` in the session of `record`.
pub fn shell(
    file: &File,
    record: &[u8],
    argv: &[ByteBuf],
    spec: &Command,
) -> io::Result<process::Command> {
    let find =
        |paths: &[&'static str]| paths.iter().copied().find(|path| Path::new(path).is_file());
    let bash = find(&["/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash"]);
    let (path, name, save) = match bash.filter(|_| !record.starts_with(PLAIN)) {
        Some(path) => (path, "bash", include_str!("session.bash")),
        None => {
            let missing = || io::Error::other("the sandbox has neither bash nor /bin/sh");
            (find(&["/bin/sh"]).ok_or_else(missing)?, "sh", include_str!("session.sh"))
        }
    };

    let mut script = [record, save.as_bytes()].concat();
    let mut line = |parts: &[&[u8]]| script.extend(parts.concat().into_iter().chain([b'\n']));
    let secrets = &spec.secrets.0;
    for (key, value) in spec.environment.iter().chain(secrets).filter(|(key, _)| is_identifier(key))
    {
        line(&[b"export ", key.as_bytes(), b"=", &quote(value.as_bytes())]);
    }
    let forget = String::from_iter(secrets.iter().map(|(key, _)| format!("unset -v {key};")));
    line(&[b"__turnpoint_forget=", &quote(forget.as_bytes())]);
    let (run, arguments) = split(argv);
    line(&[b"__turnpoint_run=", &quote(run)]);
    match &spec.directory {
        Some(directory) => {
            let directory =
                Path::new(spec.base_directory.as_deref().unwrap_or("/")).join(directory);
            line(&[b"cd -- ", &quote(directory.as_os_str().as_bytes())])
        }
        None => line(&[br#"[ -z "${__turnpoint_gone-}" ] || __turnpoint_run="#, &quote(GONE)]),
    }
    line(&[b"trap __turnpoint_save EXIT"]);
    file.write_all_at(&script, 0)?;

    // SAFETY: whatever else had this number is init's, and is not used again before the `exec`.
    let shared = unsafe {
        libc::dup2(file.as_raw_fd(), RECORD_FD) >= 0
            && libc::fcntl(RECORD_FD, libc::F_SETFD, 0) == 0
    };
    if !shared {
        return Err(io::Error::last_os_error());
    }
    let mut command = process::Command::new(path);
    command
        .arg0(name)
        .args(["-c", RUN, name])
        .args(arguments.iter().map(|word| OsStr::from_bytes(word)));
    Ok(command)
}

/// The script to run, and its arguments.
fn split(argv: &[ByteBuf]) -> (&[u8], &[ByteBuf]) {
    let is_shell =
        |word: &[u8]| matches!(word.rsplit(|&c| c == b'/').next(), Some(b"bash" | b"sh"));
    match argv {
        [script] => (script, &[]),
        [shell, flag, script] if is_shell(shell) && flag == b"-c" => (script, &[]),
        words => (br#""$@""#, words),
    }
}

fn take_record(file: &File) -> io::Result<Option<ByteBuf>> {
    let length = file.metadata()?.len() as usize;
    let mut end = [0; END.len()];
    let whole =
        file.read_exact_at(&mut end, length.saturating_sub(END.len()) as u64).is_ok() && end == END;
    let mut record = vec![0; if whole { length.min(MAX_SESSION_BYTES) } else { 0 }];
    file.read_exact_at(&mut record, 0)?;
    // Children that live on have inherited the file.
    file.set_len(0)?;
    if whole && length > MAX_SESSION_BYTES {
        return Err(io::Error::other(format!("it is over {MAX_SESSION_BYTES} bytes")));
    }
    Ok(whole.then(|| record.into()))
}

/// With a shell's escapes undone, and then no quote or backslash at all.
fn unquoted(mut text: &[u8]) -> Vec<u8> {
    let mut bare = Vec::with_capacity(text.len());
    loop {
        let (byte, length) = match *text {
            [] => return bare,
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', ..] => {
                ((a & 7) << 6 | (b & 7) << 3 | c & 7, 4)
            }
            [b'\\', letter, ..] => {
                let control = b"abtnvfrE".iter().position(|&known| known == letter);
                (control.map_or(letter, |index| b"\x07\x08\t\n\x0b\x0c\r\x1b"[index]), 2)
            }
            [byte, ..] => (byte, 1),
        };
        bare.extend((!QUOTES.contains(&byte)).then_some(byte));
        text = &text[length..];
    }
}

fn is_identifier(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_')
}

fn quote(text: &[u8]) -> Vec<u8> {
    let inner = text.split(|&c| c == b'\'').collect::<Vec<_>>().join(&br"'\''"[..]);
    [b"'", &inner[..], b"'"].concat()
}
