//! A model router: it reads BGP with a parser of its own, and holds what it is told.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct HeldRoute {
    pub origin: u8,
    pub path_length: u8,
    pub med: Option<u32>,
    pub has_community: bool,
}

#[derive(Default)]
pub struct Router {
    pub connected: bool,
    pub table: BTreeMap<IpNet, HeldRoute>,
    inbox: Vec<u8>,
}

pub fn keepalive() -> Vec<u8> {
    message(4, &[])
}

fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    [
        &[0xff; 16][..],
        &[0, 19 + u8::try_from(body.len()).unwrap(), kind],
        body,
    ]
    .concat()
}

/// An OPEN from AS 65000, with a hold time of 9 s, both families and four-byte ASNs.
pub fn open() -> Vec<u8> {
    let capabilities = [1, 4, 0, 1, 0, 1, 1, 4, 0, 2, 0, 1, 65, 4, 0, 0, 0xfd, 0xe8];
    message(
        1,
        &[
            &[4, 0xfd, 0xe8, 0, 9, 192, 0, 2, 1, 20, 2, 18][..],
            &capabilities,
        ]
        .concat(),
    )
}

fn counted<'a>(bytes: &mut &'a [u8], width: usize) -> &'a [u8] {
    let length = bytes
        .split_off(..width)
        .unwrap()
        .iter()
        .fold(0, |length, byte| length << 8 | usize::from(*byte));
    bytes.split_off(..length).unwrap()
}

fn prefixes<const N: usize>(mut bytes: &[u8], to_address: fn([u8; N]) -> IpAddr) -> Vec<IpNet> {
    let mut prefixes = Vec::new();
    while let Some(&length) = bytes.split_off_first() {
        let given = bytes.split_off(..usize::from(length.div_ceil(8))).unwrap();
        let mut octets = [0; N];
        octets[..given.len()].copy_from_slice(given);
        prefixes.push(IpNet::new(to_address(octets), length).unwrap());
    }
    prefixes
}

impl Router {
    pub fn receive(&mut self, bytes: &[u8]) -> Result<(), String> {
        self.inbox.extend(bytes);
        while let Some(length) = self
            .inbox
            .get(16..18)
            .map(|length| usize::from(length[0]) << 8 | usize::from(length[1]))
            && self.inbox.len() >= length
        {
            let message: Vec<u8> = self.inbox.drain(..length).collect();
            if message[18] == 2 {
                self.update(&message[19..])?;
            }
        }
        Ok(())
    }

    fn update(&mut self, mut body: &[u8]) -> Result<(), String> {
        let mut withdrawn = prefixes::<4>(counted(&mut body, 2), IpAddr::from);
        let mut attributes = counted(&mut body, 2);
        let mut announced = prefixes::<4>(body, IpAddr::from);
        let mut held = HeldRoute::default();
        while let Some(&[flags, kind]) = attributes.split_off(..2) {
            let value = counted(&mut attributes, if flags & 0x10 == 0 { 1 } else { 2 });
            match kind {
                1 => held.origin = value[0],
                2 => held.path_length = value[1],
                4 => held.med = Some(u32::from_be_bytes(value.try_into().unwrap())),
                8 => held.has_community = true,
                14 => announced.extend(prefixes::<16>(&value[21..], IpAddr::from)),
                15 => withdrawn.extend(prefixes::<16>(&value[3..], IpAddr::from)),
                _ => {}
            }
        }

        for prefix in withdrawn {
            if self.table.remove(&prefix).is_none() {
                return Err(format!("an UPDATE changed nothing for {prefix}"));
            }
        }
        for prefix in announced {
            if self.table.insert(prefix, held) == Some(held) {
                return Err(format!("an UPDATE changed nothing for {prefix}"));
            }
        }
        Ok(())
    }
}
