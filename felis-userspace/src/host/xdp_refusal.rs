//! A driver's own reason for refusing native XDP. A BPF link gives only an error number, whereas
//! netlink passes on the driver's message.

use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::{Result, bail};
use rtnetlink::{
    packet_core::{
        NLM_F_ACK, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload, NlasIterator, parse_string,
    },
    packet_route::{
        RouteNetlinkMessage,
        link::{LinkAttribute, LinkMessage, LinkXdp},
    },
    sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE},
};

// From the kernel's `if_link.h` and `netlink.h`.
const XDP_FLAGS_UPDATE_IF_NOEXIST: u32 = 1;
const XDP_FLAGS_DRV_MODE: u32 = 1 << 2;
const NLMSGERR_ATTR_MSG: u16 = 1;
const HEADER_LENGTH: usize = 16;

/// Asks again for an attachment that has just been refused, and returns the kernel's message.
pub fn why_native_xdp_is_refused(index: u32, program: BorrowedFd) -> Result<Option<String>> {
    let socket = Socket::new(NETLINK_ROUTE)?;
    socket.set_ext_ack(true)?;
    socket.set_cap_ack(true)?;
    let Err(details) = set_program(
        &socket,
        index,
        program.as_raw_fd(),
        XDP_FLAGS_UPDATE_IF_NOEXIST,
    )?
    else {
        // The cause has passed. Such an attachment would outlive the daemon.
        set_program(&socket, index, -1, 0)?.ok();
        return Ok(None);
    };
    let mut attributes =
        NlasIterator::new(details.get(HEADER_LENGTH..).unwrap_or_default()).flatten();
    let message = attributes.find(|attribute| attribute.kind() == NLMSGERR_ATTR_MSG);
    Ok(message
        .map(|message| parse_string(message.value()))
        .transpose()?)
}

/// The inner `Err` is a refusal: the request's header, and then the kernel's attributes.
fn set_program(
    socket: &Socket,
    index: u32,
    program: i32,
    flags: u32,
) -> Result<Result<(), Vec<u8>>> {
    let mut link = LinkMessage::default();
    link.header.index = index;
    link.attributes = vec![LinkAttribute::Xdp(vec![
        LinkXdp::Fd(program),
        LinkXdp::Flags(XDP_FLAGS_DRV_MODE | flags),
    ])];
    let mut request = NetlinkMessage::from(RouteNetlinkMessage::SetLink(link));
    request.header.flags = NLM_F_REQUEST | NLM_F_ACK;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    socket.send_to(&bytes, &SocketAddr::new(0, 0), 0)?;

    let (reply, _) = socket.recv_from_full()?;
    match NetlinkMessage::<RouteNetlinkMessage>::deserialize(&reply)?.payload {
        NetlinkPayload::Error(error) if error.code.is_some() => Ok(Err(error.header)),
        NetlinkPayload::Error(_) => Ok(Ok(())),
        _ => bail!("the kernel has not answered"),
    }
}
