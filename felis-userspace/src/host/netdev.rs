//! Asking the kernel what an interface's driver can do, over generic netlink.

use anyhow::{Context, Result};
use neli::{
    FromBytes, Size, ToBytes,
    consts::{nl::NlmF, socket::NlFamily},
    genl::{AttrTypeBuilder, Genlmsghdr, GenlmsghdrBuilder, NlattrBuilder},
    nl::{NlPayload, NlmsghdrBuilder},
    socket::synchronous::NlSocketHandle,
    utils::Groups,
};

// From the kernel's `genetlink.h` and `netdev.h`.
const GENL_ID_CTRL: u16 = 16;
const CTRL_CMD_GETFAMILY: u8 = 3;
const CTRL_ATTR_FAMILY_ID: u16 = 1;
const CTRL_ATTR_FAMILY_NAME: u16 = 2;
const NETDEV_CMD_DEV_GET: u8 = 1;
const NETDEV_A_DEV_IFINDEX: u16 = 1;
const NETDEV_A_DEV_XDP_FEATURES: u16 = 3;
const NETDEV_XDP_ACT_BASIC: u64 = 1;

/// Whether the driver has native XDP with its present settings. Linux tells from 6.3 on.
pub fn has_native_xdp(index: u32) -> Result<bool> {
    let name = (CTRL_ATTR_FAMILY_NAME, "netdev");
    let family = get(GENL_ID_CTRL, CTRL_CMD_GETFAMILY, name, CTRL_ATTR_FAMILY_ID)?;
    let device = (NETDEV_A_DEV_IFINDEX, index);
    let features: u64 = get(
        family,
        NETDEV_CMD_DEV_GET,
        device,
        NETDEV_A_DEV_XDP_FEATURES,
    )?;
    Ok(features & NETDEV_XDP_ACT_BASIC != 0)
}

/// Sends a request with one attribute, and returns one attribute of the reply.
fn get<T: FromBytes>(
    family: u16,
    command: u8,
    (kind, value): (u16, impl Size + ToBytes),
    wanted: u16,
) -> Result<T> {
    let attribute = NlattrBuilder::default()
        .nla_type(AttrTypeBuilder::default().nla_type(kind).build()?)
        .nla_payload(value);
    let body: Genlmsghdr<u8, u16> = GenlmsghdrBuilder::default()
        .cmd(command)
        .version(1)
        .attrs([attribute.build()?].into_iter().collect())
        .build()?;
    let request = NlmsghdrBuilder::default()
        .nl_type(family)
        .nl_flags(NlmF::REQUEST)
        .nl_payload(NlPayload::Payload(body));

    let socket = NlSocketHandle::connect(NlFamily::Generic, None, Groups::empty())?;
    socket.send(&request.build()?)?;
    let (mut replies, _) = socket.recv::<u16, Genlmsghdr<u8, u16>>()?;
    let reply = replies.next().context("the kernel gave no reply")??;
    let body = reply.get_payload().context("the kernel refused")?;
    Ok(body.attrs().get_attr_handle().get_attr_payload_as(wanted)?)
}
