//! An array map in memory that the daemon shares with the kernel.
#![allow(unsafe_code, reason = "shared memory")]

use std::{io, os::fd::AsFd, ptr};

use aya::maps::MapData;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::sys;

pub(super) struct Mapping<T> {
    pub start: *mut T,
    count: usize,
}

// SAFETY: the mapping belongs to the process, and only unsafe code can reach into it.
unsafe impl<T> Send for Mapping<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Mapping<T> {}

impl<T> Mapping<T> {
    /// Fails unless the map has at least `count` values of `T`'s size.
    pub fn of(map: &MapData, count: usize) -> io::Result<Self> {
        sys::ensure_holds::<T>(map)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let length = count * size_of::<T>();
        // SAFETY: the kernel picks an address that is not in use.
        let start = unsafe {
            mmap(
                ptr::null_mut(),
                length,
                access,
                MapFlags::SHARED,
                map.fd().as_fd(),
                0,
            )
        }?;
        Ok(Self {
            start: start.cast(),
            count,
        })
    }
}

impl<T> Drop for Mapping<T> {
    fn drop(&mut self) {
        // SAFETY: nothing else points into the mapping.
        unsafe { munmap(self.start.cast(), self.count * size_of::<T>()) }.ok();
    }
}
