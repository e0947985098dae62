//! Finds in the running kernel's BTF where it keeps the fields that the probes read.

use btf_rs::{Btf, Struct, Type};
use turnpoint_inspector_common::Layout;

const VMLINUX: &str = "/sys/kernel/btf/vmlinux";
const BTRFS_MODULE: &str = "/sys/kernel/btf/btrfs";

/// The layout, and whether its btrfs fields were found. The others are required.
pub fn resolve() -> Result<(Layout, bool), String> {
    let base =
        Btf::from_file(VMLINUX).map_err(|cause| format!("cannot read {VMLINUX}: {cause}"))?;
    let btf = Btf::from_split_file(BTRFS_MODULE, &base).unwrap_or(base);
    let lacks = |what: &str| format!("the kernel's BTF has no {what}");
    let at = |path: &str| offset(&btf, path).ok_or_else(|| lacks(path));
    let btrfs =
        ["btrfs_inode.vfs_inode", "btrfs_inode.root", "btrfs_root.root_key.objectid"].map(at);
    let has_btrfs = btrfs.iter().all(Result::is_ok);
    let [btrfs_inode_vfs_inode, btrfs_inode_root, btrfs_root_id] =
        btrfs.map(Result::unwrap_or_default);
    let layout = Layout {
        task_cgroups: at("task_struct.cgroups")?,
        task_group_leader: at("task_struct.group_leader")?,
        task_jobctl: at("task_struct.jobctl")?,
        task_mm: at("task_struct.mm")?,
        task_start_time: at("task_struct.start_time")?,
        task_thread_pid: at("task_struct.thread_pid")?,
        css_set_dfl_cgrp: at("css_set.dfl_cgrp")?,
        cgroup_kn: at("cgroup.kn")?,
        kernfs_node_id: at("kernfs_node.id")?,
        pid_level: at("pid.level")?,
        pid_numbers: at("pid.numbers")?,
        upid_size: structures(&btf, "upid").next().ok_or_else(|| lacks("upid"))?.size() as u64,
        mm_owner: at("mm_struct.owner")?,
        regs_syscall: at("pt_regs.orig_ax")?,
        sock_socket: at("sock.sk_socket")?,
        socket_file: at("socket.file")?,
        file_inode: at("file.f_inode")?,
        inode_ino: at("inode.i_ino")?,
        inode_mode: at("inode.i_mode")?,
        inode_nlink: at("inode.i_nlink")?,
        inode_state: at("inode.i_state")?,
        inode_sb: at("inode.i_sb")?,
        super_block_magic: at("super_block.s_magic")?,
        btrfs_inode_vfs_inode,
        btrfs_inode_root,
        btrfs_root_id,
    };
    Ok((layout, has_btrfs))
}

fn structures(btf: &Btf, name: &str) -> impl Iterator<Item = Struct> {
    btf.resolve_types_by_name(name).into_iter().flatten().filter_map(as_structure)
}

fn as_structure(found: Type) -> Option<Struct> {
    match found {
        Type::Struct(structure) | Type::Union(structure) => Some(structure),
        _ => None,
    }
}

/// `path` is a structure's name and then fields, joined by dots.
fn offset(btf: &Btf, path: &str) -> Option<u64> {
    let names: Vec<_> = path.split('.').collect();
    structures(btf, names[0]).find_map(|structure| offset_within(btf, &structure, &names[1..]))
}

fn offset_within(btf: &Btf, structure: &Struct, fields: &[&str]) -> Option<u64> {
    structure.members.iter().find_map(|member| {
        let rest = match btf.resolve_name(member).unwrap_or_default().as_str() {
            "" => fields,
            name if name == fields[0] => &fields[1..],
            _ => return None,
        };
        let inner = match rest {
            [] => 0,
            _ => offset_within(btf, &as_structure(btf.resolve_chained_type(member).ok()?)?, rest)?,
        };
        Some(u64::from(member.bit_offset() / 8) + inner)
    })
}
