//! The few BPF commands that aya lacks, or gives differently.
#![allow(unsafe_code, reason = "system calls")]

use std::{
    io,
    ops::AddAssign,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
};

use aya::{Pod, maps::MapData};

const MAP_CREATE: libc::c_int = 0;
const MAP_LOOKUP_ELEM: libc::c_int = 1;
const MAP_UPDATE_ELEM: libc::c_int = 2;
const PROG_TEST_RUN: libc::c_int = 10;
const OBJ_GET_INFO_BY_FD: libc::c_int = 15;
const MAP_LOOKUP_BATCH: libc::c_int = 24;
const MAP_UPDATE_BATCH: libc::c_int = 26;
const LINK_CREATE: libc::c_int = 28;
const LINK_UPDATE: libc::c_int = 29;
const ATTACH_XDP: u32 = 37;

/// The kernel's own number, which the C library has no name for.
const ENOTSUPP: i32 = 524;

/// # Safety
/// `attributes` must be the command's part of `union bpf_attr`, and any pointer in it must be good
/// for what the command does through it.
unsafe fn bpf<T>(command: libc::c_int, attributes: &mut T) -> io::Result<libc::c_long> {
    // SAFETY: the caller's promise.
    let result = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command,
            std::ptr::from_mut(attributes),
            size_of::<T>(),
        )
    };
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}

#[derive(Clone, Copy)]
pub enum MapKind {
    Array,
    /// It starts on a page.
    AlignedArray,
    PerCpuArray,
    /// Its entries are bytes, and it has no values.
    Ring,
}

/// Makes a map that the object does not describe.
pub fn create_map(kind: MapKind, value_size: usize, entries: u32) -> io::Result<OwnedFd> {
    const MAPPABLE: u32 = 1 << 10;
    let (number, key_size, flags) = match kind {
        MapKind::Array => (2, 4, 0),
        MapKind::AlignedArray => (2, 4, MAPPABLE),
        MapKind::PerCpuArray => (6, 4, 0),
        MapKind::Ring => (27, 0, 0),
    };
    let value_size = value_size.try_into().map_err(io::Error::other)?;
    // SAFETY: these are the first five fields for `MAP_CREATE`, and none is a pointer.
    unsafe {
        make(
            MAP_CREATE,
            &mut [number, key_size, value_size, entries, flags],
        )
    }
}

/// # Safety
/// As for `bpf`, and the command must return a descriptor.
unsafe fn make<T>(command: libc::c_int, attributes: &mut T) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    let made = RawFd::try_from(unsafe { bpf(command, attributes) }?).map_err(io::Error::other)?;
    // SAFETY: the kernel has just made this descriptor for us.
    Ok(unsafe { OwnedFd::from_raw_fd(made) })
}

/// What the program has put into a ring.
pub fn value_in<V: Pod>(bytes: &[u8]) -> Option<V> {
    // SAFETY: there are enough bytes, and a `Pod` may hold any.
    (bytes.len() == size_of::<V>()).then(|| unsafe { bytes.as_ptr().cast::<V>().read_unaligned() })
}

/// Attaches through a link, which ends with the process and never replaces another program. aya
/// would fall back to netlink, which does neither.
pub fn attach(program: BorrowedFd, interface: u32, flags: u32) -> io::Result<OwnedFd> {
    let mut attributes = [
        program.as_raw_fd().cast_unsigned(),
        interface,
        ATTACH_XDP,
        flags,
    ];
    // SAFETY: these are the first four fields of `link_create`, and none is a pointer.
    unsafe { make(LINK_CREATE, &mut attributes) }
}

/// Puts another program on a link in one step. The driver sees no detach.
pub fn replace_program(link: BorrowedFd, program: BorrowedFd) -> io::Result<()> {
    let mut attributes = [link.as_raw_fd(), program.as_raw_fd(), 0, 0];
    // SAFETY: these are the fields of `link_update`, and none is a pointer.
    unsafe { bpf(LINK_UPDATE, &mut attributes) }?;
    Ok(())
}

/// Runs a program once, with `input` for its packet.
pub fn run<V: Pod>(program: BorrowedFd, input: &[V]) -> io::Result<()> {
    /// `test`, as far as the `duration` that the kernel writes.
    #[repr(C)]
    #[derive(Default)]
    struct Run {
        program: RawFd,
        verdict: u32,
        input_length: u32,
        output_length: u32,
        input: u64,
        output: u64,
        repeat: u32,
        duration: u32,
    }

    let mut run = Run {
        program: program.as_raw_fd(),
        input_length: size_of_val(input).try_into().map_err(io::Error::other)?,
        input: input.as_ptr() as u64,
        ..Run::default()
    };
    // SAFETY: the kernel reads `input_length` bytes, and is given nowhere to write a packet.
    unsafe { bpf(PROG_TEST_RUN, &mut run) }?;
    Ok(())
}

/// The interface that a link is attached to; 0 once that is gone, or somebody has detached the
/// link.
pub fn linked_interface(link: BorrowedFd) -> io::Result<u32> {
    #[repr(C)]
    struct Query {
        link: RawFd,
        length: u32,
        answer: u64,
    }
    // `struct bpf_link_info` as far as `xdp.ifindex`.
    let mut answer = [0_u32; 5];
    let mut query = Query {
        link: link.as_raw_fd(),
        length: 5 * 4,
        answer: answer.as_mut_ptr() as u64,
    };
    // SAFETY: the kernel writes no more than `length` bytes to `answer`.
    unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut query) }?;
    Ok(answer[4])
}

#[repr(C)]
#[derive(Default)]
struct Element {
    map: u32,
    padding: u32,
    key: u64,
    value: u64,
    flags: u64,
}

#[repr(C)]
#[derive(Default)]
struct Batch {
    resume_from: u64,
    resume_to: u64,
    keys: u64,
    values: u64,
    count: u32,
    map: u32,
    element_flags: u64,
    flags: u64,
}

/// Fails unless the map has `u32` keys and values of `V`'s size, which is all that the kernel goes
/// by.
pub fn ensure_holds<V>(map: &MapData) -> io::Result<()> {
    let info = map.info().map_err(io::Error::other)?;
    if (info.key_size() as usize, info.value_size() as usize) != (size_of::<u32>(), size_of::<V>())
    {
        return Err(io::Error::other(
            "the map's layout is not the daemon's: run `cargo xtask ebpf`",
        ));
    }
    Ok(())
}

fn descriptor_of<V>(map: &MapData) -> io::Result<u32> {
    ensure_holds::<V>(map)?;
    Ok(map.fd().as_fd().as_raw_fd().cast_unsigned())
}

impl Batch {
    fn on<V>(map: &MapData, count: usize) -> io::Result<Self> {
        Ok(Self {
            map: descriptor_of::<V>(map)?,
            count: count.try_into().map_err(io::Error::other)?,
            ..Self::default()
        })
    }
}

/// Writes `values` to a plain array, from the index `first` on, in one call.
pub fn write_array<V: Pod>(map: &MapData, first: u32, values: &[V]) -> io::Result<()> {
    let keys: Vec<u32> = (first..).take(values.len()).collect();
    let mut batch = Batch {
        keys: keys.as_ptr() as u64,
        values: values.as_ptr() as u64,
        ..Batch::on::<V>(map, keys.len())?
    };
    // SAFETY: the kernel only reads, `count` keys and as many values, of the sizes that `on` has
    // checked.
    unsafe { bpf(MAP_UPDATE_BATCH, &mut batch) }?;
    Ok(())
}

pub fn clear_per_cpu<V: Pod + Default>(map: &MapData, index: u32) -> io::Result<()> {
    let zeros = vec![V::default(); cpus::<V>()?];
    let mut element = Element {
        map: descriptor_of::<V>(map)?,
        key: std::ptr::from_ref(&index) as u64,
        value: zeros.as_ptr() as u64,
        ..Element::default()
    };
    // SAFETY: the kernel only reads, one key and a value for every possible CPU.
    unsafe { bpf(MAP_UPDATE_ELEM, &mut element) }?;
    Ok(())
}

/// How many values an element of a per-CPU array has.
fn cpus<V>() -> io::Result<usize> {
    // The kernel pads each to eight bytes.
    const { assert!(size_of::<V>().is_multiple_of(8)) };
    aya::util::nr_cpus().map_err(|(_, error)| error)
}

/// The first `count` elements of a per-CPU array, each summed over the CPUs.
pub fn sum_per_cpu_array<V: Pod + Default + AddAssign>(
    map: &MapData,
    count: usize,
) -> io::Result<Vec<V>> {
    const AT_ONCE: usize = 256;
    let cpus = cpus::<V>()?;
    let mut sums = Vec::with_capacity(count);
    let mut keys = [0_u32; AT_ONCE];
    let mut values = vec![V::default(); AT_ONCE * cpus];
    let mut cursor = 0_u32;
    for start in (0..count).step_by(AT_ONCE) {
        let wanted = AT_ONCE.min(count - start);
        let cursor = std::ptr::from_mut(&mut cursor) as u64;
        let mut batch = Batch {
            resume_from: if start == 0 { 0 } else { cursor },
            resume_to: cursor,
            keys: keys.as_mut_ptr() as u64,
            values: values.as_mut_ptr() as u64,
            ..Batch::on::<V>(map, wanted)?
        };
        // SAFETY: there is room for `wanted` keys and for that many values for every possible CPU,
        // of the sizes that `on` has checked; the cursor is one key; and a `Pod` may hold any
        // bytes.
        match unsafe { bpf(MAP_LOOKUP_BATCH, &mut batch) } {
            Ok(_) => {}
            Err(error) if error.raw_os_error() == Some(ENOTSUPP) => {
                read_one_by_one(map, start, &mut values[..wanted * cpus])?;
            }
            Err(error) => return Err(error),
        }
        for element in values.chunks(cpus).take(wanted) {
            let mut sum = V::default();
            for value in element {
                sum += *value;
            }
            sums.push(sum);
        }
    }
    Ok(sums)
}

/// Fills `values` from the index `first` on. Per-CPU arrays got batches only in Linux 5.13.
fn read_one_by_one<V: Pod>(map: &MapData, first: usize, values: &mut [V]) -> io::Result<()> {
    let map = descriptor_of::<V>(map)?;
    let first = u32::try_from(first).map_err(io::Error::other)?;
    for (index, values) in (first..).zip(values.chunks_exact_mut(cpus::<V>()?)) {
        let mut element = Element {
            map,
            key: std::ptr::from_ref(&index) as u64,
            value: values.as_mut_ptr() as u64,
            ..Element::default()
        };
        // SAFETY: there is room for a value for every possible CPU, and a `Pod` may hold any bytes.
        unsafe { bpf(MAP_LOOKUP_ELEM, &mut element) }?;
    }
    Ok(())
}
