//! A word that several CPUs, or the filter and the daemon, share.

use core::sync::atomic::AtomicU64;

#[repr(transparent)]
#[derive(Default)]
pub struct Word(AtomicU64);

#[cfg(not(target_arch = "bpf"))]
impl Word {
    pub fn get(&self) -> u64 {
        self.0.load(core::sync::atomic::Ordering::Relaxed)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, core::sync::atomic::Ordering::Relaxed);
    }

    pub fn add(&self, amount: u64) {
        self.0
            .fetch_add(amount, core::sync::atomic::Ordering::Relaxed);
    }
}

/// BPF has no atomic load or store before its fourth version, and needs none for an aligned word.
#[cfg(target_arch = "bpf")]
#[allow(unsafe_code, reason = "volatile access")]
impl Word {
    #[inline(always)]
    pub fn get(&self) -> u64 {
        // SAFETY: it is one instruction on a word that we borrow.
        unsafe { self.0.as_ptr().read_volatile() }
    }

    #[inline(always)]
    pub fn set(&self, value: u64) {
        // SAFETY: as above.
        unsafe { self.0.as_ptr().write_volatile(value) }
    }

    /// Adds atomically, with the one atomic instruction that BPF had before Linux 5.12.
    #[inline(always)]
    pub fn add(&self, amount: u64) {
        // SAFETY: as above.
        unsafe {
            core::arch::asm!(
                "lock *(u64 *)({} + 0) += {}",
                in(reg) self.0.as_ptr(),
                in(reg) amount,
            );
        }
    }
}

impl Word {
    #[inline(always)]
    pub fn is_set(&self) -> bool {
        self.get() != 0
    }
}
