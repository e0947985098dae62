//! Init is in every process image, and secrets pass through it: in commands, and in what they print.
//! So it keeps no trace of anything that it is done with.

use std::alloc::{GlobalAlloc, Layout, System};

#[global_allocator]
static ALLOCATOR: Wiping = Wiping;

struct Wiping;

// SAFETY: it is the system's allocator, but for writing to a block that is still allocated. The
// provided `realloc` goes through these two.
unsafe impl GlobalAlloc for Wiping {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller has the same duties to this call.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block has this size, and is the caller's until it is freed.
        unsafe {
            libc::explicit_bzero(block.cast(), layout.size());
            System.dealloc(block, layout);
        }
    }
}

/// `memcpy` leaves up to two kilobytes of what it copied in the vector registers, which a dump saves.
pub fn vector_registers() {
    /// What `xsave` writes for registers that have never been used.
    #[repr(align(64))]
    struct Unused([u32; 1024]);
    const MXCSR_WORD: usize = 6;
    /// SSE, AVX and the three parts of AVX-512.
    const PARTS: u32 = 0b1110_0110;

    let mut unused = Box::new(Unused([0; 1024]));
    unused.0[MXCSR_WORD] = 0x1f80;
    if std::arch::is_x86_feature_detected!("xsave") {
        // SAFETY: the area is aligned and valid, and the registers that it resets are clobbers.
        unsafe {
            std::arch::asm!("xrstor64 [{}]", in(reg) &raw const *unused, in("eax") PARTS, in("edx") 0, clobber_abi("C"));
        }
    }
}
