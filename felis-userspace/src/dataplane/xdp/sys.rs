//! The few BPF commands that aya lacks, or gives differently.
#![allow(unsafe_code, reason = "system calls")]

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
};

use aya::{
    Pod,
    maps::{MapData, MapType},
};

const OBJ_GET_INFO_BY_FD: libc::c_int = 15;
const MAP_LOOKUP_BATCH: libc::c_int = 24;
const MAP_UPDATE_BATCH: libc::c_int = 26;
const LINK_CREATE: libc::c_int = 28;
const LINK_UPDATE: libc::c_int = 29;
const LINK_DETACH: libc::c_int = 34;
const ATTACH_XDP: u32 = 37;

/// The kernel's internal error number, which the C library has no name for.
pub const ENOTSUPP: i32 = 524;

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
    /// An array that starts on a page.
    AlignedArray,
    PerCpuArray,
    /// A ring buffer, whose size is in bytes and which has no values.
    Ring,
}

/// Makes a map that the object does not describe.
pub fn create_map(kind: MapKind, value_size: usize, entries: u32) -> anyhow::Result<MapData> {
    use aya_obj::generated::BPF_F_MMAPABLE;
    let (map_type, key_size, flags) = match kind {
        MapKind::Array => (MapType::Array, 4, 0),
        MapKind::AlignedArray => (MapType::Array, 4, BPF_F_MMAPABLE),
        MapKind::PerCpuArray => (MapType::PerCpuArray, 4, 0),
        MapKind::Ring => (MapType::RingBuf, 0, 0),
    };
    let value_size = value_size.try_into()?;
    let map = aya_obj::Map::new_from_params(map_type as u32, key_size, value_size, entries, flags);
    Ok(MapData::create(map, "felis", None)?)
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
    let link = unsafe { bpf(LINK_CREATE, &mut attributes) }?;
    let link = RawFd::try_from(link).map_err(io::Error::other)?;
    // SAFETY: the kernel has just made this descriptor for us.
    Ok(unsafe { OwnedFd::from_raw_fd(link) })
}

/// Puts another program on a link in one step. The driver sees no detach.
pub fn replace_program(link: BorrowedFd, program: BorrowedFd) -> io::Result<()> {
    let mut attributes = [link.as_raw_fd(), program.as_raw_fd(), 0, 0];
    // SAFETY: these are the fields of `link_update`, and none is a pointer.
    unsafe { bpf(LINK_UPDATE, &mut attributes) }?;
    Ok(())
}

/// Takes the program off its interface, whoever else still has the link open.
pub fn detach(link: BorrowedFd) -> io::Result<()> {
    // SAFETY: this is the one field of `link_detach`.
    unsafe { bpf(LINK_DETACH, &mut link.as_raw_fd()) }?;
    Ok(())
}

pub struct LinkInfo {
    pub id: u32,
    /// The interface's index; 0 once that is gone, or somebody has detached the link.
    pub interface: u32,
}

pub fn link_info(link: BorrowedFd) -> io::Result<LinkInfo> {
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
    Ok(LinkInfo {
        id: answer[1],
        interface: answer[4],
    })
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

impl Batch {
    fn on<V>(map: &MapData, count: usize) -> io::Result<Self> {
        ensure_holds::<V>(map)?;
        Ok(Self {
            map: map.fd().as_fd().as_raw_fd().cast_unsigned(),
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

/// How many values an element of a per-CPU array has.
pub fn cpus() -> io::Result<usize> {
    aya::util::nr_cpus().map_err(|(_, error)| error)
}

/// Hands over the first `count` elements of a per-CPU array, each with its index.
pub fn read_per_cpu_array<const WIDTH: usize>(
    map: &MapData,
    count: usize,
    mut each: impl FnMut(usize, &[[u64; WIDTH]]),
) -> io::Result<()> {
    const BATCH: usize = 256;
    let cpus = cpus()?;
    let mut keys = [0_u32; BATCH];
    let mut values = vec![[0; WIDTH]; BATCH * cpus];
    let mut cursor = 0_u32;
    for start in (0..count).step_by(BATCH) {
        let wanted = BATCH.min(count - start);
        let cursor = std::ptr::from_mut(&mut cursor) as u64;
        let mut batch = Batch {
            resume_from: if start == 0 { 0 } else { cursor },
            resume_to: cursor,
            keys: keys.as_mut_ptr() as u64,
            values: values.as_mut_ptr() as u64,
            ..Batch::on::<[u64; WIDTH]>(map, wanted)?
        };
        // SAFETY: there is room for `wanted` keys and for that many values for every possible CPU,
        // of the sizes that `on` has checked, and the cursor is one key.
        unsafe { bpf(MAP_LOOKUP_BATCH, &mut batch) }?;
        for (index, per_cpu) in (start..).zip(values.chunks(cpus).take(wanted)) {
            each(index, per_cpu);
        }
    }
    Ok(())
}
