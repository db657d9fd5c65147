//! Classic BPF on sockets. What a filter refuses is dropped in the kernel before it is queued, so
//! it neither takes another packet's place nor wakes a thread.

use std::{io, net::IpAddr};

use socket2::{SockFilter, Socket, Type};

const INTERFACE: i32 = libc::SKF_AD_OFF + libc::SKF_AD_IFINDEX;
const IP_HEADER: i32 = libc::SKF_NET_OFF;
const LOOPBACK: u32 = 1;

const ACCEPT: SockFilter = SockFilter::new(0x06, 0, 0, u32::MAX);
const DROP: SockFilter = SockFilter::new(0x06, 0, 0, 0);
const COPY_TO_INDEX: SockFilter = SockFilter::new(0x07, 0, 0, 0);
const ADD_INDEX: SockFilter = SockFilter::new(0x0c, 0, 0, 0);

const fn load_word(offset: i32) -> SockFilter {
    SockFilter::new(0x20, 0, 0, offset.cast_unsigned())
}

const fn load_byte(offset: i32) -> SockFilter {
    SockFilter::new(0x30, 0, 0, offset.cast_unsigned())
}

const fn multiply(factor: u32) -> SockFilter {
    SockFilter::new(0x24, 0, 0, factor)
}

const fn skip(instructions: u32) -> SockFilter {
    SockFilter::new(0x05, 0, 0, instructions)
}

const fn if_equal(value: u32, then: SockFilter) -> [SockFilter; 2] {
    [SockFilter::new(0x15, 0, 1, value), then]
}

const fn unless_equal(value: u32, then: SockFilter) -> [SockFilter; 2] {
    [SockFilter::new(0x15, 1, 0, value), then]
}

/// A filter that is built from conditions, all of which a packet must meet.
pub struct SocketFilter {
    is_ipv4: bool,
    program: Vec<SockFilter>,
}

impl SocketFilter {
    /// The most values in all of a filter's lists. Before Linux 6.9 a socket has 20 KiB for it.
    pub const MAX_VALUES: usize = 512;

    /// A filter with no conditions. `like` is any address of the socket's family.
    pub fn new(like: IpAddr) -> Self {
        Self {
            is_ipv4: like.is_ipv4(),
            program: Vec::new(),
        }
    }

    /// Attaches the filter. On a TCP socket, newer kernels allow this only with `CAP_NET_ADMIN`.
    /// Without that, the socket goes unfiltered.
    pub fn attach(mut self, socket: &Socket) -> io::Result<()> {
        self.program.push(ACCEPT);
        match socket.attach_filter(&self.program) {
            Err(error)
                if error.raw_os_error() == Some(libc::EPERM)
                    && socket.r#type()? == Type::STREAM =>
            {
                Ok(())
            }
            result => result,
        }
    }

    /// Exempts what this host sends to itself from the conditions that follow.
    pub fn except_loopback(mut self) -> Self {
        self.program.push(load_word(INTERFACE));
        self.program.extend(if_equal(LOOPBACK, ACCEPT));
        self
    }

    pub fn not_through(mut self, interfaces: &[u32]) -> Self {
        self.program.push(load_word(INTERFACE));
        for index in interfaces {
            self.program.extend(if_equal(*index, DROP));
        }
        self
    }

    /// Requires that the packet has crossed no router (RFC 5082).
    pub fn ttl_is_255(mut self) -> Self {
        self.program
            .push(load_byte(IP_HEADER + if self.is_ipv4 { 8 } else { 7 }));
        self.program.extend(unless_equal(255, DROP));
        self
    }

    /// Requires one of `words` at `offset`, which counts from the start of a UDP datagram's
    /// payload.
    pub fn payload_word_among(mut self, offset: i32, words: &[u32]) -> Self {
        self.program.push(load_word(8 + offset));
        self.loaded_among(words)
    }

    pub fn source_among(self, addresses: &[IpAddr]) -> Self {
        let offset = if self.is_ipv4 { 12 } else { 8 };
        self.address_among(IP_HEADER + offset, addresses)
    }

    pub fn destination_among(self, addresses: &[IpAddr]) -> Self {
        let offset = if self.is_ipv4 { 16 } else { 24 };
        self.address_among(IP_HEADER + offset, addresses)
    }

    /// Requires one of `addresses` at `offset`. An IPv6 address is compared by a hash with a random
    /// key, which keeps the program small.
    fn address_among(mut self, offset: i32, addresses: &[IpAddr]) -> Self {
        let key = [(); 4].map(|()| fastrand::u32(..) | 1);
        self.program.push(load_word(offset));
        if !self.is_ipv4 {
            self.program.push(multiply(key[0]));
            for (at, factor) in [4, 8, 12].into_iter().zip(&key[1..]) {
                self.program.extend([
                    COPY_TO_INDEX,
                    load_word(offset + at),
                    multiply(*factor),
                    ADD_INDEX,
                ]);
            }
        }

        let of_family = addresses
            .iter()
            .filter(|address| address.is_ipv4() == self.is_ipv4);
        let values: Vec<u32> = of_family
            .map(|address| match address {
                IpAddr::V4(address) => address.to_bits(),
                IpAddr::V6(address) => {
                    let octets = address.octets();
                    let words = octets
                        .as_chunks()
                        .0
                        .iter()
                        .map(|word| u32::from_be_bytes(*word));
                    words.zip(key).fold(0, |sum, (word, factor)| {
                        word.wrapping_mul(factor).wrapping_add(sum)
                    })
                }
            })
            .collect();
        self.loaded_among(&values)
    }

    fn loaded_among(mut self, values: &[u32]) -> Self {
        let mut to_the_end = u32::try_from(2 * values.len() + 1).unwrap_or(u32::MAX);
        for value in values {
            to_the_end -= 2;
            self.program.extend(if_equal(*value, skip(to_the_end)));
        }
        self.program.push(DROP);
        self
    }
}
