//! The TCP connections that netfilter's NAT sends somewhere else, such as to a container.

use std::{fs, io, net::SocketAddr};

use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
    conntrack::{
        ConntrackAttribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple,
        Protocol, Status, Tuple,
    },
};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use super::netlink_dump;

/// `TCP_CONNTRACK_ESTABLISHED`, `FIN_WAIT` and `CLOSE_WAIT`, in which an end may still send.
const OPEN_STATES: [u8; 3] = [3, 4, 5];

/// A connection's addresses, as the client has them and after NAT. Each pair is a source and a
/// destination.
pub(super) struct Translation {
    pub original: [SocketAddr; 2],
    pub reply: [SocketAddr; 2],
}

pub(super) fn for_each_translation(mut visit: impl FnMut(Translation)) -> io::Result<()> {
    // Asking would load the modules on a host that tracks nothing.
    let count = fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count");
    if !count.is_ok_and(|count| count.trim() != "0") {
        return Ok(());
    }

    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    let query = NetfilterMessage::new(header, ConntrackMessage::Get(Vec::new()));
    netlink_dump::run(NETLINK_NETFILTER, query, |message| {
        if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) = message.inner
            && let Some(translation) = translation(&attributes)
        {
            visit(translation);
        }
    })
}

fn translation(attributes: &[ConntrackAttribute]) -> Option<Translation> {
    // A stray segment makes an entry too, but not an assured one.
    let wanted = Status::DstNat | Status::Assured;
    let (mut original, mut reply) = (None, None);
    for attribute in attributes {
        match attribute {
            ConntrackAttribute::CtaTupleOrig(tuple) => original = tcp_ends(tuple),
            ConntrackAttribute::CtaTupleReply(tuple) => reply = tcp_ends(tuple),
            ConntrackAttribute::CtaStatus(status) if !status.contains(wanted) => return None,
            ConntrackAttribute::CtaProtoInfo(info) if info.iter().any(is_closed) => return None,
            _ => {}
        }
    }
    Some(Translation {
        original: original?,
        reply: reply?,
    })
}

fn is_closed(info: &ProtoInfo) -> bool {
    let ProtoInfo::TCP(fields) = info else {
        return false;
    };
    fields
        .iter()
        .any(|field| matches!(field, ProtoInfoTCP::State(state) if !OPEN_STATES.contains(state)))
}

fn tcp_ends(tuple: &[Tuple]) -> Option<[SocketAddr; 2]> {
    let [Tuple::Ip(addresses), Tuple::Proto(ports), ..] = tuple else {
        return None;
    };
    let [
        IPTuple::SourceAddress(source),
        IPTuple::DestinationAddress(destination),
    ] = addresses[..]
    else {
        return None;
    };
    let [
        ProtoTuple::Protocol(Protocol::Tcp),
        ProtoTuple::SourcePort(from),
        ProtoTuple::DestinationPort(to),
    ] = ports[..]
    else {
        return None;
    };
    Some([(source, from).into(), (destination, to).into()])
}
