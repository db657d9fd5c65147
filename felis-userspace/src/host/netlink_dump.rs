//! Reading one of the kernel's long tables over netlink, entry by entry.

use std::io;

use rtnetlink::{
    packet_core::{
        NLM_F_DUMP, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage,
        NetlinkPayload, NetlinkSerializable,
    },
    sys::Socket,
};

/// Blocks until the last entry has been visited.
pub(super) fn run<M: NetlinkSerializable + NetlinkDeserializable>(
    protocol: isize,
    query: M,
    mut visit: impl FnMut(M),
) -> io::Result<()> {
    let mut request = NetlinkMessage::new(
        NetlinkHeader::default(),
        NetlinkPayload::InnerMessage(query),
    );
    request.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    let socket = Socket::new(protocol)?;
    socket.send(&bytes, 0)?;

    // The kernel fills at most 32 KiB at once, and only if it has been offered that much.
    let mut datagram = Vec::with_capacity(32 << 10);
    loop {
        datagram.clear();
        socket.recv(&mut datagram, 0)?;
        let mut rest = &datagram[..];
        while !rest.is_empty() {
            let message = NetlinkMessage::deserialize(rest).map_err(io::Error::other)?;
            rest = rest
                .get(message.header.length as usize..)
                .unwrap_or_default();
            match message.payload {
                NetlinkPayload::InnerMessage(entry) => visit(entry),
                NetlinkPayload::Error(error) => return Err(error.to_io()),
                NetlinkPayload::Done(done) if done.code < 0 => {
                    return Err(io::Error::from_raw_os_error(-done.code));
                }
                _ => return Ok(()),
            }
        }
    }
}
