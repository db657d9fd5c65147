//! Making sure of memory, and returning it to the kernel.
#![allow(unsafe_code, reason = "calls into the C library")]

use std::{io, ptr};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

/// Fails unless the process's limits and the kernel's accounting allow that many more bytes.
pub fn ensure_room(bytes: usize) -> io::Result<()> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks an address that is not in use, and nothing else learns it.
    unsafe {
        let mapping = mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE)?;
        Ok(munmap(mapping, bytes)?)
    }
}

/// Makes each thread's heap give back what is free at its end. Left alone, glibc raises the amount
/// that it keeps there whenever a large block is freed, and [`release_unused`] reaches only the end
/// of the main heap. The daemon would grow by megabytes as one thread after another had a busy
/// moment. Call it before any thread starts.
pub fn fix_trim_threshold() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and only sets a threshold.
    unsafe {
        // The value is glibc's own first one. Setting it is what stops it from rising.
        libc::mallopt(libc::M_TRIM_THRESHOLD, 128 << 10);
    }
}

/// Returns freed memory to the kernel. Reading a large file takes many times what is kept of it,
/// and glibc would hold on to the difference for good.
pub fn release_unused() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and may be called from any thread.
    unsafe {
        libc::malloc_trim(0);
    }
}
