//! A driver's name, and its offloads.
#![allow(unsafe_code, reason = "an ioctl")]

use std::{ffi::CStr, io, os::fd::AsRawFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

// From the kernel's `ethtool.h`.
const GDRVINFO: u32 = 0x03;
const GSTRINGS: u32 = 0x1b;
const GFEATURES: u32 = 0x3a;
const SFEATURES: u32 = 0x3b;
const SS_FEATURES: u32 = 4;
const NAME_LENGTH: usize = 32;

/// Room for any of these requests, and for four times as many features as Linux has.
type Request = [u32; 3 + 256 * NAME_LENGTH / 4];

/// Sends a request that starts with these words, and returns it as the kernel has filled it in.
fn request(interface: &str, start: &[u32]) -> io::Result<Request> {
    let mut words = [0; size_of::<Request>() / 4];
    words[..start.len()].copy_from_slice(start);
    let mut name = [0; libc::IFNAMSIZ];
    for (to, from) in name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
        *to = libc::c_char::from_ne_bytes([from]);
    }
    let mut outer = libc::ifreq {
        ifr_name: name,
        ifr_ifru: libc::__c_anonymous_ifr_ifru {
            ifru_data: words.as_mut_ptr().cast(),
        },
    };

    let socket = socket_with(
        AddressFamily::INET,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    // SAFETY: the kernel writes only to `words`, which has room for the answer.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL, &raw mut outer) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(words)
}

/// The names that follow one another in these words.
fn names(words: &[u32]) -> impl Iterator<Item = String> {
    words.chunks(NAME_LENGTH / 4).map(|name| {
        let bytes: Vec<u8> = name.iter().flat_map(|word| word.to_ne_bytes()).collect();
        CStr::from_bytes_until_nul(&bytes)
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    })
}

/// The name of the interface's driver, such as `bnxt_en`.
pub fn driver(interface: &str) -> io::Result<String> {
    Ok(names(&request(interface, &[GDRVINFO])?[1..])
        .next()
        .unwrap_or_default())
}

/// Switches a feature on or off, by its name in `ethtool -K`. Returns whether that has changed it.
pub fn set_feature(interface: &str, feature: &str, is_on: bool) -> io::Result<bool> {
    let strings = request(interface, &[GSTRINGS, SS_FEATURES])?;
    let Some(number) = names(&strings[3..]).position(|name| name == feature) else {
        return Ok(false);
    };
    let (block, bit) = (number / 32, 1 << (number % 32));

    let features = request(interface, &[GFEATURES, 8])?;
    let blocks = features[1];
    let [changeable, _, active] = [0, 1, 2].map(|field| features[2 + 4 * block + field] & bit != 0);
    if !changeable || active == is_on {
        return Ok(false);
    }

    let mut change = vec![0; 2 + 2 * (block + 1)];
    change[..2].copy_from_slice(&[SFEATURES, blocks]);
    change[2 + 2 * block..].copy_from_slice(&[bit, if is_on { bit } else { 0 }]);
    request(interface, &change).map(|_| true)
}
