//! Reading a neighbor's UPDATE for its default routes, and nothing else. Sections are those of RFC
//! 7606, which says how much to give up when one is malformed.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use super::{
    Code, Notification,
    packet::{counted, take, unicast},
    update::{self, Encoding},
};
use crate::config::{Community, Family, PerFamily};

/// A default route that a neighbor has sent.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct OfferedDefault {
    pub next_hop: IpAddr,
    pub link_local: Option<Ipv6Addr>,
    /// Whether the router is about to go down (RFC 8326).
    pub is_shutting_down: bool,
}

pub type OfferedDefaults = PerFamily<Option<OfferedDefault>>;

const ORIGIN: u8 = 1;
const AS_PATH: u8 = 2;
const NEXT_HOP: u8 = 3;
const MED: u8 = 4;
const LOCAL_PREF: u8 = 5;
const ATOMIC_AGGREGATE: u8 = 6;
const AGGREGATOR: u8 = 7;
const COMMUNITIES: u8 = 8;
const ORIGINATOR_ID: u8 = 9;
const CLUSTER_LIST: u8 = 10;
const EXTENDED_COMMUNITIES: u8 = 16;
const AS4_PATH: u8 = 17;
const IPV6_EXTENDED_COMMUNITIES: u8 = 25;
const LARGE_COMMUNITIES: u8 = 32;

const OPTIONAL: u8 = 0x80;
const TRANSITIVE: u8 = 0x40;
const LONG: u8 = 0x10;

/// Applies an UPDATE to `defaults`. An error ends the session. Returns why routes were treated as
/// withdrawn, if they were.
pub fn apply(
    mut body: &[u8],
    encoding: &Encoding,
    defaults: &mut OfferedDefaults,
) -> Result<Option<&'static str>, Notification> {
    let withdrawn = counted::<2>(&mut body).ok_or(Code::MALFORMED_ATTRIBUTES)?;
    let attributes = counted::<2>(&mut body).ok_or(Code::MALFORMED_ATTRIBUTES)?;
    let loses_default = has_default(withdrawn, Family::Ipv4).ok_or(Code::INVALID_NETWORK)?;
    let gains_default = has_default(body, Family::Ipv4).ok_or(Code::INVALID_NETWORK)?;

    let mut found = Attributes::default();
    found.read_all(attributes, encoding)?;
    let has_routes = !body.is_empty() || found.has_seen(update::MP_REACH_NLRI);
    // Section 5.2: the routes may be in what could not be read.
    if found.fault.is_some() && !has_routes {
        return Err(Code::MALFORMED_ATTRIBUTES.into());
    }
    // Section 3, (d).
    let lacks_mandatory = !found.has_seen(ORIGIN)
        || !found.has_seen(AS_PATH)
        || !body.is_empty() && !found.has_seen(NEXT_HOP);
    if has_routes && lacks_mandatory {
        found
            .fault
            .get_or_insert("a mandatory attribute is missing");
    }

    if loses_default {
        defaults[Family::Ipv4] = None;
    }
    if let Some(family) = found.withdrawn_default {
        defaults[family] = None;
    }
    if gains_default {
        defaults[Family::Ipv4] = found.next_hop.and_then(|hop| found.offer(hop.into(), None));
    }
    if let Some(MpReach {
        family,
        next_hop,
        link_local,
    }) = found.announced_default
    {
        defaults[family] = found.offer(next_hop, link_local);
    }
    Ok(found.fault)
}

/// Whether the prefixes include the default route. `None` if they cannot be read (section 5.3).
fn has_default(mut nlri: &[u8], family: Family) -> Option<bool> {
    let longest = if family == Family::Ipv4 { 32 } else { 128 };
    let mut has_default = false;
    while let Some([length]) = take(&mut nlri) {
        if length > longest {
            return None;
        }
        nlri = nlri.get(usize::from(length.div_ceil(8))..)?;
        has_default |= length == 0;
    }
    Some(has_default)
}

#[derive(Clone, Copy)]
struct MpReach {
    family: Family,
    next_hop: IpAddr,
    link_local: Option<Ipv6Addr>,
}

#[derive(Default)]
struct Attributes {
    /// A bit for each type of attribute that has been seen.
    seen: [u128; 2],
    /// Why the routes are to be treated as withdrawn.
    fault: Option<&'static str>,
    has_loop: bool,
    is_shutting_down: bool,
    next_hop: Option<Ipv4Addr>,
    announced_default: Option<MpReach>,
    withdrawn_default: Option<Family>,
}

impl Attributes {
    fn has_seen(&self, kind: u8) -> bool {
        self.seen[usize::from(kind >> 7)] >> (kind & 127) & 1 == 1
    }

    fn offer(&self, next_hop: IpAddr, link_local: Option<Ipv6Addr>) -> Option<OfferedDefault> {
        (self.fault.is_none() && !self.has_loop).then_some(OfferedDefault {
            next_hop,
            link_local,
            is_shutting_down: self.is_shutting_down,
        })
    }

    fn read_all(&mut self, mut bytes: &[u8], encoding: &Encoding) -> Result<(), Notification> {
        while !bytes.is_empty() {
            let whole = bytes;
            let head = take::<2>(&mut bytes);
            let value = head.and_then(|[flags, _]| {
                if flags & LONG == 0 {
                    counted::<1>(&mut bytes)
                } else {
                    counted::<2>(&mut bytes)
                }
            });
            let is_multiprotocol = head.is_some_and(|[_, kind]| {
                matches!(kind, update::MP_REACH_NLRI | update::MP_UNREACH_NLRI)
            });
            // Section 4; and section 3, (j).
            let (Some([flags, kind]), Some(value)) = (head, value) else {
                self.fault = Some("an attribute overruns the message");
                return if is_multiprotocol {
                    Err(Code::MALFORMED_ATTRIBUTES.into())
                } else {
                    Ok(())
                };
            };
            let whole = &whole[..whole.len() - bytes.len()];

            // Section 3, (g).
            match (self.has_seen(kind), is_multiprotocol) {
                (true, true) => return Err(Code::MALFORMED_ATTRIBUTES.into()),
                (true, false) => continue,
                (false, _) => self.seen[usize::from(kind >> 7)] |= 1 << (kind & 127),
            }

            if is_multiprotocol {
                let read = self
                    .read_multiprotocol(kind, value)
                    .filter(|()| flags & (OPTIONAL | TRANSITIVE) == OPTIONAL);
                read.ok_or_else(|| Code::BAD_OPTIONAL_ATTRIBUTE.with(whole))?;
            } else if let Some((kind_of_flags, is_sound)) = self.read(kind, value, encoding) {
                // Section 3, (c).
                if !is_sound || flags & (OPTIONAL | TRANSITIVE) != kind_of_flags {
                    self.fault = Some("an attribute is malformed");
                }
            } else if flags & OPTIONAL == 0
                && !matches!(kind, LOCAL_PREF | ATOMIC_AGGREGATE | AGGREGATOR)
            {
                return Err(Code::UNRECOGNIZED_WELL_KNOWN.with(whole));
            }
        }
        Ok(())
    }

    /// The flags that an attribute should have, and whether its value is sound (section 7). `None`
    /// for one that is unknown, or is to be discarded whatever it holds.
    fn read(&mut self, kind: u8, value: &[u8], encoding: &Encoding) -> Option<(u8, bool)> {
        let is_list_of = |size: usize| !value.is_empty() && value.len().is_multiple_of(size);
        Some(match kind {
            ORIGIN => (TRANSITIVE, matches!(value, [0..=2])),
            AS_PATH => {
                let width = if encoding.four_byte_asn { 4 } else { 2 };
                (TRANSITIVE, self.read_path(value, width, encoding).is_some())
            }
            AS4_PATH if !encoding.four_byte_asn => {
                self.read_path(value, 4, encoding);
                return None;
            }
            NEXT_HOP => {
                self.next_hop = <[u8; 4]>::try_from(value).ok().map(Ipv4Addr::from);
                (TRANSITIVE, self.next_hop.is_some())
            }
            MED => (OPTIONAL, value.len() == 4),
            LOCAL_PREF if encoding.is_internal => (TRANSITIVE, value.len() == 4),
            ORIGINATOR_ID if encoding.is_internal => (OPTIONAL, value.len() == 4),
            CLUSTER_LIST if encoding.is_internal => (OPTIONAL, is_list_of(4)),
            COMMUNITIES => {
                let mut communities = value
                    .as_chunks()
                    .0
                    .iter()
                    .map(|bytes| Community::Standard(u32::from_be_bytes(*bytes)));
                self.is_shutting_down =
                    communities.any(|community| community == Community::GRACEFUL_SHUTDOWN);
                (OPTIONAL | TRANSITIVE, is_list_of(4))
            }
            EXTENDED_COMMUNITIES => (OPTIONAL | TRANSITIVE, is_list_of(8)),
            IPV6_EXTENDED_COMMUNITIES => (OPTIONAL | TRANSITIVE, is_list_of(20)),
            LARGE_COMMUNITIES => (OPTIONAL | TRANSITIVE, is_list_of(12)),
            _ => return None,
        })
    }

    /// Reads an AS path. `None` if it is malformed, which AS 0 makes it too (RFC 7607).
    fn read_path(&mut self, mut path: &[u8], width: usize, encoding: &Encoding) -> Option<()> {
        while !path.is_empty() {
            let [1..=4, count @ 1..=255] = take(&mut path)? else {
                return None;
            };
            for hop in path.split_off(..usize::from(count) * width)?.chunks(width) {
                let asn = hop.iter().fold(0, |asn, byte| asn << 8 | u32::from(*byte));
                self.has_loop |= asn == encoding.asn.0;
                if asn == 0 {
                    return None;
                }
            }
        }
        Some(())
    }

    /// Reads `MP_REACH_NLRI` or `MP_UNREACH_NLRI`. `None` if the prefixes cannot be found or read
    /// (sections 7.11 and 7.12).
    fn read_multiprotocol(&mut self, kind: u8, mut value: &[u8]) -> Option<()> {
        let [high, low, safi] = take(&mut value)?;
        let Some(family) = unicast([high, low], safi) else {
            return Some(());
        };
        if kind == update::MP_UNREACH_NLRI {
            self.withdrawn_default = has_default(value, family)?.then_some(family);
            return Some(());
        }

        let mut hops = counted::<1>(&mut value)?;
        let (next_hop, link_local) = match hops.len() {
            4 if family == Family::Ipv4 => (take::<4>(&mut hops)?.into(), None),
            16 | 32 => {
                let first = Ipv6Addr::from(take::<16>(&mut hops)?);
                let second = take::<16>(&mut hops).map(Ipv6Addr::from);
                (
                    first.into(),
                    second
                        .into_iter()
                        .chain([first])
                        .find(Ipv6Addr::is_unicast_link_local),
                )
            }
            _ => return None,
        };
        let [_reserved] = take(&mut value)?;
        self.announced_default = has_default(value, family)?.then_some(MpReach {
            family,
            next_hop,
            link_local,
        });
        Some(())
    }
}
