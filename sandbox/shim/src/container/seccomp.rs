//! The system calls that a sandbox may not make, on both of x86's ABIs. Most make state that a
//! checkpoint could not hold, or could not see change.
//!
//! The filter is assembled here because libseccomp would have to be on every host, and the pure
//! Rust compilers cover one ABI.

use std::io;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET, BPF_W, EINVAL,
    ENOSYS, ENOTTY, EPERM, SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, sock_filter,
};

const ABIS: [u32; 2] = [0xc000_003e, 0x4000_0003];
/// Newer calls, and x32's, have not been weighed. Programs fall back as on an older kernel.
const LAST_KNOWN_CALL: u32 = 469;
const NONE: u32 = u32::MAX;
const ALLOW: i32 = 0;

struct Rule {
    /// In the order of [`ABIS`].
    call: [u32; 2],
    /// An argument's index, a mask, and what the masked argument must equal.
    when: Option<(u32, u32, u32)>,
    errno: i32,
}

const fn always(call: [u32; 2], errno: i32) -> Rule {
    Rule { call, when: None, errno }
}

const fn when(call: [u32; 2], argument: u32, mask: u32, equals: u32, errno: i32) -> Rule {
    Rule { call, when: Some((argument, mask, equals)), errno }
}

const IOCTL: [u32; 2] = [16, 54];
const SOCKET: [u32; 2] = [41, 359];
const NEW_USER: u32 = libc::CLONE_NEWUSER as u32;

/// The first rule that matches decides.
const RULES: &[Rule] = &[
    // Anyone may make a btrfs subvolume, and snapshots leave it out. Reflinks are harmless.
    when(IOCTL, 1, !0, 0x4004_9409, ALLOW), // FICLONE
    when(IOCTL, 1, !0, 0x4020_940d, ALLOW), // FICLONERANGE
    when(IOCTL, 1, 0xff00, 0x9400, ENOTTY),
    when(IOCTL, 1, 0xffff, 0x6685, ENOTTY), // FS_IOC_ENABLE_VERITY
    // CRIU cannot save what these make.
    always([425, 425], ENOSYS),                           // io_uring_setup
    always([426, 426], ENOSYS),                           // io_uring_enter
    always([427, 427], ENOSYS),                           // io_uring_register
    always([240, 277], ENOSYS),                           // mq_open
    always([248, 286], ENOSYS),                           // add_key
    always([249, 287], ENOSYS),                           // request_key
    always([250, 288], ENOSYS),                           // keyctl
    always([444, 444], ENOSYS),                           // landlock_create_ruleset
    always([447, 447], ENOSYS),                           // memfd_secret
    always([462, 462], ENOSYS),                           // mseal
    always([323, 374], EPERM),                            // userfaultfd
    always([298, 336], EPERM),                            // perf_event_open
    always([321, 357], EPERM),                            // bpf
    always([300, 338], EPERM),                            // fanotify_init
    when([72, 55], 1, !0, libc::F_NOTIFY as u32, EINVAL), // fcntl
    when([NONE, 221], 1, !0, libc::F_NOTIFY as u32, EINVAL), // fcntl64
    when([157, 172], 0, !0, libc::PR_SET_MDWE as u32, EINVAL), // prctl
    // Nested namespaces. The flags of clone3 are out of a filter's sight.
    when([56, 120], 0, NEW_USER, NEW_USER, EPERM), // clone
    when([272, 310], 0, NEW_USER, NEW_USER, EPERM), // unshare
    always([435, 435], ENOSYS),                    // clone3
    // These change a sleeping process and leave no trace.
    always([438, 438], EPERM),         // pidfd_getfd
    when(IOCTL, 1, !0, 0x5412, EPERM), // TIOCSTI
    // These lead out of the sandbox's namespaces.
    when(SOCKET, 0, !0, libc::AF_VSOCK as u32, EPERM),
    when(SOCKET, 0, !0, libc::AF_ALG as u32, EPERM),
    when([NONE, 102], 0, !0, 1, ENOSYS), // socket through socketcall, which hides the family
    always([103, 103], EPERM),           // syslog
];

pub fn install() -> io::Result<()> {
    let mut code = assemble();
    let program = libc::sock_fprog { len: code.len() as u16, filter: code.as_mut_ptr() };
    // SAFETY: the kernel copies the program, which outlives the call.
    match unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &program) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn assemble() -> Vec<sock_filter> {
    // Offsets in `seccomp_data`. Only an argument's low half is read: these are all 32 bits wide.
    let (call, abi, argument) = (0, 4, |index: u32| 16 + 8 * index);
    let op = |code: u32, k: u32| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let load = |offset| op(BPF_LD | BPF_W | BPF_ABS, offset);
    let skip_unless =
        |test, k, count: usize| sock_filter { jf: count as u8, ..op(BPF_JMP | test, k) };
    let answer = |errno| match errno {
        ALLOW => op(BPF_RET, SECCOMP_RET_ALLOW),
        errno => op(BPF_RET, SECCOMP_RET_ERRNO | errno as u32),
    };

    let mut code = Vec::new();
    for (index, id) in ABIS.into_iter().enumerate() {
        let mut block = vec![load(call), skip_unless(BPF_JGT, LAST_KNOWN_CALL, 1), answer(ENOSYS)];
        for rule in RULES {
            let test = rule.when.map(|(index, mask, equals)| {
                [
                    load(argument(index)),
                    op(BPF_ALU | BPF_AND, mask),
                    skip_unless(BPF_JEQ, equals, 1),
                ]
            });
            let test = test.as_ref().map_or(&[][..], |test| test);
            block.extend([load(call), skip_unless(BPF_JEQ, rule.call[index], test.len() + 1)]);
            block.extend(test);
            block.push(answer(rule.errno));
        }
        block.push(answer(ALLOW));
        let enter = sock_filter { jt: 1, ..op(BPF_JMP | BPF_JEQ, id) };
        code.extend([load(abi), enter, op(BPF_JMP | BPF_JA, block.len() as u32)]);
        code.extend(block);
    }
    code.push(answer(ENOSYS));
    code
}
