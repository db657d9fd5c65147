//! Returning memory to the kernel.
#![allow(unsafe_code, reason = "a call into the C library")]

/// Reading a large file takes many times what is kept of it, and glibc would hold on to the
/// difference for good.
pub fn release_unused() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and may be called from any thread.
    unsafe {
        libc::malloc_trim(0);
    }
}
