//! Why a session is not up, and what an operator can do about it.

use std::{fmt, io, net::IpAddr};

use super::{Code, Notification};
use crate::config::{Asn, Neighbor};

#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    /// No connection came about.
    Unreachable {
        cause: io::ErrorKind,
        on_link: bool,
    },
    /// The connection ended with no NOTIFICATION.
    Lost(Option<io::ErrorKind>),
    /// The interface that the router is on is down.
    LinkDown(String),
    /// The host has lost the address at this end.
    NoAddress(IpAddr),
    /// The router's address is not known, for this reason.
    NotFound(String),
    /// The link or the default route now leads to another router.
    Replaced,
    WrongAsn(Asn),
    Sent(Notification),
    Received(Notification),
    /// A failure from before a take-over, in the predecessor's words.
    Inherited(String),
}

impl Failure {
    /// What to tell the neighbor.
    pub(super) fn notification(&self) -> Option<Notification> {
        match self {
            Self::WrongAsn(_) => Some(Code::BAD_PEER_AS.into()),
            Self::Sent(notification) => Some(notification.clone()),
            Self::Replaced => Some(Code::DECONFIGURED.into()),
            _ => None,
        }
    }

    /// Whether the failure is in the network, and says nothing of what the router thinks of us.
    fn is_network_failure(&self) -> bool {
        !matches!(
            self,
            Self::Lost(_) | Self::WrongAsn(_) | Self::Sent(_) | Self::Received(_)
        )
    }

    pub(super) fn code(&self) -> Option<Code> {
        if let Self::Sent(notification) | Self::Received(notification) = self {
            Some(notification.code)
        } else {
            None
        }
    }

    /// Whether `next` is not worth telling after this. That is so if it is the same, or if the
    /// router has already said why it refuses us and now only hangs up or keeps its port closed.
    pub(super) fn explains(&self, next: &Self) -> bool {
        let is_closed = matches!(
            next,
            Self::Unreachable {
                cause: io::ErrorKind::ConnectionRefused,
                ..
            }
        );
        self == next
            || matches!(next, Self::Lost(_)) && !self.is_network_failure()
            || is_closed && self.is_switched_off()
    }

    /// Whether the router has said that its operator wants no session.
    fn is_switched_off(&self) -> bool {
        matches!(self, Self::Received(said) if [Code::SHUTDOWN, Code::DECONFIGURED].contains(&said.code))
    }

    /// Whether the router is there and refuses the session, so that trying again soon would not
    /// help.
    pub(super) fn is_refusal(&self, was_established: bool) -> bool {
        const TRANSIENT: [Code; 6] = [
            Code::HOLD_TIMER_EXPIRED,
            Code::SHUTDOWN,
            Code::RESET,
            Code::CONFIGURATION_CHANGE,
            Code::COLLISION,
            Code::BFD_DOWN,
        ];
        match self {
            _ if self.is_network_failure() => false,
            _ if !was_established => self.code() != Some(Code::COLLISION),
            _ => self.code().is_some_and(|code| !TRANSIENT.contains(&code)),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unreachable { cause, .. } => write!(f, "cannot connect: {cause}"),
            Self::LinkDown(link) => write!(f, "{link} is down, or has no carrier"),
            Self::NoAddress(address) => write!(f, "this host does not have {address}"),
            Self::NotFound(reason) | Self::Inherited(reason) => f.write_str(reason),
            Self::Replaced => f.write_str("another router has taken its place"),
            Self::Lost(None) => f.write_str("the router closed the connection"),
            Self::Lost(Some(cause)) => write!(f, "the connection broke: {cause}"),
            Self::WrongAsn(Asn(asn)) => {
                write!(f, "sent {}: the router is AS {asn}", Code::BAD_PEER_AS)
            }
            Self::Sent(notification) => write!(f, "sent {notification}"),
            Self::Received(notification) => write!(f, "received {notification}"),
        }
    }
}

/// The likely cause of the failures that say little by themselves.
pub(super) fn hint(
    failure: Option<&Failure>,
    neighbor: &Neighbor,
    has_been_up: bool,
) -> Option<&'static str> {
    use io::ErrorKind::{
        AddrNotAvailable, ConnectionRefused, ConnectionReset, HostUnreachable, TimedOut,
    };
    // A session that has been up has shown the key to be right.
    let has_key = neighbor.password.is_some() && !has_been_up;
    Some(match failure {
        Some(Failure::LinkDown(_) | Failure::NotFound(_) | Failure::Replaced) => return None,
        Some(Failure::WrongAsn(asn)) if *asn == neighbor.local_asn => {
            "the router is in our own AS; for iBGP set `peer_asn = \"internal\"`"
        }
        Some(failure) if failure.is_switched_off() => {
            "the session has been switched off at the router"
        }
        Some(Failure::NoAddress(_)) => "felis waits for the address; see `local_address`",
        Some(Failure::Unreachable {
            cause: HostUnreachable | TimedOut,
            ..
        }) if has_been_up => {
            "the router has gone silent: it or the link to it is down, \
             or something drops the packets"
        }
        Some(Failure::Unreachable {
            cause: HostUnreachable,
            on_link: true,
        }) => {
            "nothing on the link has the router's address: the router or the link is down, \
             or `address` is wrong"
        }
        Some(Failure::WrongAsn(_)) => "`peer_asn` is not the router's ASN",
        Some(Failure::Received(notification)) if notification.code == Code::BAD_PEER_AS => {
            "the router expects another ASN of us than `router.asn` or `local_asn`"
        }
        Some(failure) if failure.code() == Some(Code::BAD_IDENTIFIER) => {
            "the router may have the same router ID"
        }
        Some(Failure::Unreachable {
            cause: HostUnreachable | TimedOut,
            on_link: false,
        }) if !neighbor.multihop && (neighbor.ttl == 1 || neighbor.min_ttl > 0) => {
            "the router is on none of our subnets; if it is more than one hop away, \
             set `enable_multihop`"
        }
        Some(Failure::Unreachable {
            cause: TimedOut, ..
        }) if has_key => {
            "the router or the link may be down; a wrong MD5 key is met with silence too, \
             so check that `auth_password` is the router's"
        }
        Some(Failure::Unreachable {
            cause: TimedOut, ..
        }) => {
            "the router is down or filtered, or expects an MD5 key (`auth_password`) or \
             `ttl_security`"
        }
        Some(Failure::Unreachable {
            cause: ConnectionRefused,
            ..
        }) => "nothing listens there; check `port`",
        Some(Failure::Unreachable {
            cause: AddrNotAvailable,
            ..
        }) => "`local_address` is not an address of this host",
        _ if neighbor.passive && has_key => {
            "waiting for the router to connect; it must not be passive too, \
             and must have the same MD5 key"
        }
        _ if neighbor.passive => {
            "waiting for the router to connect; if it is passive too, neither end ever will"
        }
        Some(Failure::Lost(None | Some(ConnectionReset))) => {
            "if this repeats, the router does not know our address"
        }
        _ => return None,
    })
}
