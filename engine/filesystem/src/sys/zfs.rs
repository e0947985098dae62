//! Finds ZFS's files by their object numbers, which are their inode numbers.

use std::{
    ffi::CStr,
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd, FromRawFd},
};

/// `ZFS_IOC_OBJ_TO_PATH`, and where `zfs_cmd_t` has `zc_value` and `zc_obj`. Its name comes first.
const OBJECT_TO_PATH: u32 = 0x5a25;
const VALUE_AT: usize = 4144;
const OBJECT_AT: usize = 12_656;
/// Well over the size of that structure.
const COMMAND_BYTES: usize = 32 << 10;

const FILEID_INO32_GEN: i32 = 1;
const ID_BYTES: u16 = 10;

/// A `file_handle` around a `zfid_short_t`.
#[repr(C)]
struct Handle {
    bytes: u32,
    kind: i32,
    id_bytes: u16,
    object: [u8; 6],
    generation: u32,
}

impl Handle {
    fn new(object: u64, generation: u32) -> Self {
        let [object @ .., _, _] = object.to_le_bytes();
        Self { bytes: 12, kind: FILEID_INO32_GEN, id_bytes: ID_BYTES, object, generation }
    }
}

/// Opens it with `O_PATH`, on the filesystem that `mount` is in.
pub fn open_object(mount: impl AsFd, object: u64, generation: u32) -> io::Result<File> {
    let (handle, flags) = (Handle::new(object, generation), libc::O_PATH | libc::O_CLOEXEC);
    // SAFETY: the handle is as long as it says.
    match unsafe {
        libc::syscall(libc::SYS_open_by_handle_at, mount.as_fd().as_raw_fd(), &handle, flags)
    } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: nothing else owns it.
        fd => Ok(unsafe { File::from_raw_fd(fd as i32) }),
    }
}

/// The object number and generation of an entry.
pub fn identify(directory: impl AsFd, name: &CStr) -> io::Result<(u64, u32)> {
    let (mut handle, mut mount) = (Handle::new(0, 0), 0_i32);
    let fd = directory.as_fd().as_raw_fd();
    // SAFETY: the handle has as much room as it says, and the kernel stores one `int` in `mount`.
    let result = unsafe {
        libc::syscall(
            libc::SYS_name_to_handle_at,
            fd,
            name.as_ptr(),
            &raw mut handle,
            &raw mut mount,
            0,
        )
    };
    if result != 0 {
        return Err(io::Error::last_os_error());
    }
    if (handle.kind, handle.id_bytes) != (FILEID_INO32_GEN, ID_BYTES) {
        return Err(io::Error::other("ZFS gave a file handle of an unknown kind"));
    }
    let mut object = [0; 8];
    object[..6].copy_from_slice(&handle.object);
    Ok((u64::from_le_bytes(object), handle.generation))
}

/// ZFS does not promise this call's layout, so the answer is only a hint.
pub fn guess_path(device: &File, snapshot: &str, object: u64) -> Option<Vec<u8>> {
    let mut command = vec![0_u8; COMMAND_BYTES];
    command[..VALUE_AT].get_mut(..snapshot.len())?.copy_from_slice(snapshot.as_bytes());
    command[OBJECT_AT..][..8].copy_from_slice(&object.to_ne_bytes());
    // SAFETY: the buffer is larger than the structure, whose pointers are all null.
    unsafe { super::ioctl(device, OBJECT_TO_PATH, command.as_mut_ptr().cast()) }.ok()?;
    Some(CStr::from_bytes_until_nul(&command[VALUE_AT..]).ok()?.to_bytes().into())
}
