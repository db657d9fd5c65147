//! Ethernet frames, made by hand and fed to XDP programs.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream},
    os::fd::{AsFd, AsRawFd},
};

use socket2::{Domain, Socket, Type};

use crate::{Host, listen};

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const ACK: u8 = 0x10;

/// Where frames come from.
const IPV4_SOURCE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const IPV6_SOURCE: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1);

/// A frame to `to` with these VLAN tags' protocol identifiers, padded with zeros to `length`.
pub fn frame(tags: &[u16], to: IpAddr, protocol: u8, payload: &[u8], length: usize) -> Vec<u8> {
    let mut frame = [[2, 0, 0, 0, 0, 2], [2, 0, 0, 0, 0, 1]].concat();
    frame.extend(
        tags.iter()
            .flat_map(|tag| [tag.to_be_bytes(), [0, 7]])
            .flatten(),
    );

    let header = frame.len() + 2 + if to.is_ipv4() { 20 } else { 40 };
    let carried =
        u16::try_from(payload.len().max(length.saturating_sub(header))).expect("a frame's length");
    match to {
        IpAddr::V4(to) => {
            let [high, low] = (20 + carried).to_be_bytes();
            frame.extend([8, 0, 0x45, 0, high, low, 0, 0, 0, 0, 64, protocol, 0, 0]);
            frame.extend(IPV4_SOURCE.octets());
            frame.extend(to.octets());
            let sum = checksum(&frame[header - 20..]);
            frame[header - 10..header - 8].copy_from_slice(&sum);
        }
        IpAddr::V6(to) => {
            let [high, low] = carried.to_be_bytes();
            frame.extend([0x86, 0xdd, 0x60, 0, 0, 0, high, low, protocol, 64]);
            frame.extend(IPV6_SOURCE.octets());
            frame.extend(to.octets());
        }
    }
    frame.extend(payload);
    frame.resize(header + usize::from(carried), 0);
    frame
}

/// Changes the source of a frame that `frame` has made, behind this many tags. It leaves the
/// checksums alone.
pub fn with_source(mut frame: Vec<u8>, tags: usize, source: IpAddr) -> Vec<u8> {
    let ip = &mut frame[14 + 4 * tags..];
    match source {
        IpAddr::V4(source) => ip[12..16].copy_from_slice(&source.octets()),
        IpAddr::V6(source) => ip[8..24].copy_from_slice(&source.octets()),
    }
    frame
}

/// An untagged UDP frame from anybody.
pub fn datagram(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    let datagram = udp_datagram(from.port(), to.port(), payload);
    with_source(frame(&[], to.ip(), UDP, &datagram, 0), 0, from.ip())
}

/// The Internet checksum (RFC 1071).
pub fn checksum(bytes: &[u8]) -> [u8; 2] {
    let words = bytes
        .chunks(2)
        .map(|word| u32::from(word[0]) << 8 | u32::from(*word.get(1).unwrap_or(&0)));
    let sum: u32 = words.sum();
    let sum = (sum & 0xffff) + (sum >> 16);
    let [_, _, high, low] = (!(sum + (sum >> 16))).to_be_bytes();
    [high, low]
}

/// Fills in the checksum of a TCP segment that `frame` has made, behind this many tags.
pub fn with_tcp_checksum(mut frame: Vec<u8>, tags: usize) -> Vec<u8> {
    let ip = 14 + 4 * tags;
    let (addresses, tcp) = if frame[ip] >> 4 == 4 {
        (ip + 12, ip + 20)
    } else {
        (ip + 8, ip + 40)
    };
    let length = u16::try_from(frame.len() - tcp).expect("a frame's length");
    let sum = checksum(&[&[0, TCP], &length.to_be_bytes(), &frame[addresses..]].concat());
    frame[tcp + 16..tcp + 18].copy_from_slice(&sum);
    frame
}

pub fn tcp_header(from_port: u16, to_port: u16, flags: u8) -> Vec<u8> {
    tcp_header_at(from_port, to_port, flags, [0, 0])
}

/// `numbers` are the sequence and the acknowledgment number.
pub fn tcp_header_at(from_port: u16, to_port: u16, flags: u8, numbers: [u32; 2]) -> Vec<u8> {
    let ports = [from_port.to_be_bytes(), to_port.to_be_bytes()].concat();
    [
        &ports[..],
        &numbers.map(u32::to_be_bytes).concat(),
        &[0x50, flags],
        &[0; 6],
    ]
    .concat()
}

/// A UDP datagram without a checksum.
pub fn udp_datagram(from_port: u16, to_port: u16, payload: &[u8]) -> Vec<u8> {
    let length = u16::try_from(8 + payload.len()).expect("a datagram's length");
    [
        &[from_port, to_port, length, 0]
            .map(u16::to_be_bytes)
            .concat(),
        payload,
    ]
    .concat()
}

/// Has a host hold both ends of a connection to `vip`, from the address that frames come from.
pub fn hold_connection(host: &Host, from_port: u16, vip: SocketAddr) -> [TcpStream; 2] {
    let client = match vip {
        SocketAddr::V4(_) => SocketAddr::from((IPV4_SOURCE, from_port)),
        SocketAddr::V6(_) => SocketAddr::from((IPV6_SOURCE, from_port)),
    };
    for address in [client, vip] {
        let flags = if vip.is_ipv6() { " nodad" } else { "" };
        host.run(&format!("ip address add {} dev lo{flags}", address.ip()));
    }

    let listener = listen(host, vip.port());
    let connect = || {
        let socket = Socket::new(Domain::for_address(client), Type::STREAM, None)?;
        socket.bind(&client.into())?;
        socket.connect(&vip.into())?;
        std::io::Result::Ok([socket.into(), listener.accept()?.0])
    };
    host.enter(connect).expect("a connection over loopback")
}

/// The ID by which bpftool knows a program.
pub fn program_id(program: impl AsFd) -> String {
    let about =
        std::fs::read_to_string(format!("/proc/self/fdinfo/{}", program.as_fd().as_raw_fd()))
            .expect("an open program");
    about
        .lines()
        .find_map(|line| line.strip_prefix("prog_id:"))
        .expect("a program")
        .trim()
        .to_owned()
}

/// Runs an XDP program on a frame, `repeat` times. Returns its verdict, and the mean nanoseconds of
/// a run.
pub fn test_run(program: impl AsFd, frame: &[u8], repeat: u32) -> (u32, u32) {
    run_into(program, frame, None, repeat, &mut Vec::new())
}

/// Like `rewrite`, for a frame of which only the `first` bytes are in its first buffer. Linux can
/// do that from 6.18 on, and for no fewer than 14 bytes.
pub fn rewrite_split(program: impl AsFd, frame: &[u8], first: usize) -> (u32, Vec<u8>) {
    let mut output = vec![0; frame.len() + 256];
    (
        run_into(program, frame, Some(first), 1, &mut output).0,
        output,
    )
}

/// Runs it once. Returns its verdict, and the frame as it has left it.
pub fn rewrite(program: impl AsFd, frame: &[u8]) -> (u32, Vec<u8>) {
    let mut output = vec![0; frame.len() + 256];
    (run_into(program, frame, None, 1, &mut output).0, output)
}

#[allow(unsafe_code, reason = "aya runs only the programs that it still owns")]
fn run_into(
    program: impl AsFd,
    frame: &[u8],
    first: Option<usize>,
    repeat: u32,
    output: &mut Vec<u8>,
) -> (u32, u32) {
    /// The `test` member of `union bpf_attr`.
    #[repr(C)]
    #[derive(Default)]
    struct Test {
        program: i32,
        verdict: u32,
        sizes: [u32; 2],
        data: [u64; 2],
        repeat: u32,
        nanoseconds: u32,
        context_sizes: [u32; 2],
        context: [u64; 2],
    }

    const PROG_TEST_RUN: libc::c_int = 10;
    let program = program.as_fd().as_raw_fd();
    let sizes = [frame.len(), output.len()].map(|size| size.try_into().expect("a frame's length"));
    let room = if output.is_empty() {
        0
    } else {
        output.as_mut_ptr() as u64
    };
    let mut test = Test {
        program,
        sizes,
        data: [frame.as_ptr() as u64, room],
        repeat,
        ..Test::default()
    };

    // `struct xdp_md`, whose second field is `data_end`.
    let mut context = [0_u32; 6];
    if let Some(first) = first {
        context[1] = first.try_into().expect("a frame's length");
        test.context_sizes[0] = 24;
        test.context[0] = context.as_ptr() as u64;
    }

    // SAFETY: the kernel reads `frame` and `context`, and writes only to `test` and `output`,
    // within their sizes.
    let result = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            PROG_TEST_RUN,
            &raw mut test,
            size_of::<Test>(),
        )
    };

    assert_eq!(
        result,
        0,
        "BPF_PROG_TEST_RUN: {}",
        std::io::Error::last_os_error()
    );
    output.truncate(test.sizes[1] as usize);
    (test.verdict, test.nanoseconds)
}
