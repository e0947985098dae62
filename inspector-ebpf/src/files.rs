//! The first witness to files: which inodes were born, got a new change time, or are gone.

use aya_ebpf::{
    EbpfContext,
    macros::{kprobe, raw_tracepoint},
    programs::{ProbeContext, RawTracePointContext},
};
use turnpoint_inspector_common::kind;

use crate::{
    kernel::{offset, read},
    watch::Sandbox,
};

const BTRFS_MAGIC: u64 = 0x9123_683e;
/// Its value in every kernel that has these hooks.
const I_NEW: u32 = 1;
const TYPE_MASK: u16 = 0o170_000;
const REGULAR: u16 = 0o100_000;
const SYMLINK: u16 = 0o120_000;

/// On the hooks that set an inode's change time. That is also done for one that is being made, which
/// has a hook of its own, and for one that is being read from disk. Both are new to memory.
#[raw_tracepoint]
fn ctime_set(ctx: RawTracePointContext) -> i32 {
    let _ = report(&ctx, ctx.arg(0), |inode| if is_new(inode)? { None } else { touched(inode) });
    0
}

/// Where there are no such hooks: on the functions that give an inode's new times. With `noatime`
/// a read calls none of them.
#[kprobe]
fn time_asked(ctx: ProbeContext) -> u32 {
    let _ = ctx.arg(0).and_then(|inode| report(&ctx, inode, touched));
    0
}

#[raw_tracepoint]
fn inode_born(ctx: RawTracePointContext) -> i32 {
    let _ = report(&ctx, ctx.arg(0), |_| Some(kind::INODE_BORN));
    0
}

#[raw_tracepoint]
fn inode_evicted(ctx: RawTracePointContext) -> i32 {
    let _ = report(&ctx, ctx.arg(0), |inode| deleted(inode)?.then_some(kind::INODE_GONE));
    0
}

/// On the function through which ZFS makes every change. Its types are in no BTF, so the file is not
/// known.
#[kprobe]
fn zfs_changing(ctx: ProbeContext) -> u32 {
    if let Some(sandbox) = Sandbox::current() {
        sandbox.send(&ctx, kind::SOME_FILE_TOUCHED, 0);
    }
    0
}

#[inline(always)]
fn is_new(inode: u64) -> Option<bool> {
    Some(read::<u32>(inode, offset!(inode_state))? & I_NEW != 0)
}

#[inline(always)]
fn deleted(inode: u64) -> Option<bool> {
    Some(read::<u32>(inode, offset!(inode_nlink))? == 0)
}

#[inline(always)]
fn touched(inode: u64) -> Option<u64> {
    Some(match read::<u16>(inode, offset!(inode_mode))? & TYPE_MASK {
        REGULAR | SYMLINK if deleted(inode)? => kind::DELETED_TOUCHED,
        REGULAR | SYMLINK => kind::FILE_TOUCHED,
        _ => kind::OTHER_TOUCHED,
    })
}

/// Sends an event for the hook's inode, if it is in the current sandbox's own tree.
#[inline(always)]
fn report(ctx: &impl EbpfContext, inode: u64, classify: impl Fn(u64) -> Option<u64>) -> Option<()> {
    let sandbox = Sandbox::current().filter(Sandbox::may_send)?;
    let kind = classify(inode)?;
    let magic: u64 = read(read(inode, offset!(inode_sb))?, offset!(super_block_magic))?;
    if magic != BTRFS_MAGIC {
        return None;
    }
    let root = read(inode.wrapping_sub(offset!(btrfs_inode_vfs_inode)), offset!(btrfs_inode_root))?;
    if read::<u64>(root, offset!(btrfs_root_id))? == sandbox.volume() {
        sandbox.send(ctx, kind, read(inode, offset!(inode_ino))?);
    }
    Some(())
}
