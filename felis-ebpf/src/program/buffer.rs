//! A frame's first buffer.

use aya_ebpf::programs::XdpContext;
use felis_ebpf::frame::Frame;

/// No header lies 16 KiB into a frame.
pub const MAX_OFFSET: usize = 0x3fff;

/// The address `offset` bytes after `start`. The verifier knows the bounds only of the very pointer
/// that was checked, and must see a limit on the offset. The compiler would check one sum and use
/// another that is equal, and drop a limit that it has proved.
#[inline(always)]
pub fn advanced(start: usize, offset: usize) -> usize {
    let mut at = start;
    // SAFETY: it is arithmetic, and nothing is at address zero.
    unsafe {
        core::arch::asm!(
            "{offset} &= {mask}",
            "{at} += {offset}",
            at = inout(reg) at,
            offset = inout(reg) offset => _,
            mask = const MAX_OFFSET,
            options(nomem, nostack),
        );
        core::hint::assert_unchecked(at != 0);
    }
    at
}

/// The bounds of a frame's first buffer. They are valid until the frame is resized.
pub struct Buffer {
    start: usize,
    end: usize,
}

impl Buffer {
    #[inline(always)]
    pub fn of(context: &XdpContext) -> Self {
        // SAFETY: the kernel gave us the context. Unless the reads are volatile, the compiler may
        // move them to a caller and pass them as numbers, which the verifier no longer trusts.
        unsafe {
            Self {
                start: (&raw const (*context.ctx).data).read_volatile() as usize,
                end: (&raw const (*context.ctx).data_end).read_volatile() as usize,
            }
        }
    }

    #[inline(always)]
    pub fn length(&self) -> usize {
        self.end - self.start
    }

    #[inline(always)]
    fn bytes_from<const N: usize>(&self, at: usize) -> Option<&[u8; N]> {
        // SAFETY: the bytes lie inside the buffer, which outlives the program's run.
        (at + N <= self.end).then(|| unsafe { &*(at as *const [u8; N]) })
    }

    /// Reads a `T`, which must be valid for any bytes.
    #[inline(always)]
    pub fn read<T: Copy>(&self, offset: usize) -> Option<T> {
        let at = advanced(self.start, offset);
        // SAFETY: the bytes lie inside the buffer.
        (at + size_of::<T>() <= self.end).then(|| unsafe { (at as *const T).read_unaligned() })
    }

    #[inline(always)]
    pub fn write<T: Copy>(&mut self, offset: usize, value: T) -> Option<()> {
        let at = advanced(self.start, offset);
        // SAFETY: the bytes lie inside the buffer, and nothing borrows them.
        (at + size_of::<T>() <= self.end).then(|| unsafe { (at as *mut T).write_unaligned(value) })
    }
}

impl Frame for Buffer {
    #[inline(always)]
    fn bytes<const N: usize>(&self, offset: usize) -> Option<&[u8; N]> {
        self.bytes_from(advanced(self.start, offset))
    }
}
