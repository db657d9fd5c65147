//! Asking the kernel which thread serves an interface's receive ring.

use anyhow::{Context, Result};
use felis_lab::Host;
use neli::{
    consts::{nl::NlmF, socket::NlFamily},
    genl::{AttrTypeBuilder, Genlmsghdr, GenlmsghdrBuilder, NlattrBuilder},
    nl::NlPayload,
    router::synchronous::NlRouter,
    utils::Groups,
};
use rustix::process::Pid;

// From the kernel's `netdev.h`. The command came in Linux 6.8.
const NETDEV_CMD_NAPI_GET: u8 = 11;
const NETDEV_A_NAPI_IFINDEX: u16 = 1;
const NETDEV_A_NAPI_PID: u16 = 4;

type Message = Genlmsghdr<u8, u16>;

/// The thread of an interface, which must be threaded and have one ring.
pub fn thread(host: &Host, interface: &str) -> Result<Pid> {
    let index: u32 = serde_json::from_value(host.link(interface)["ifindex"].take())?;
    let (netlink, _) =
        host.enter(|| NlRouter::connect(NlFamily::Generic, None, Groups::empty()))?;
    let kind = AttrTypeBuilder::default().nla_type(NETDEV_A_NAPI_IFINDEX);
    let attribute = NlattrBuilder::default()
        .nla_type(kind.build()?)
        .nla_payload(index);
    let request: Message = GenlmsghdrBuilder::default()
        .cmd(NETDEV_CMD_NAPI_GET)
        .version(1)
        .attrs([attribute.build()?].into_iter().collect())
        .build()?;

    let family = netlink.resolve_genl_family("netdev")?;
    let mut replies =
        netlink.send::<_, _, u16, Message>(family, NlmF::DUMP, NlPayload::Payload(request))?;
    let reply = replies.next().context("the interface has no ring")??;
    let ring = reply.get_payload().context("the interface has no ring")?;
    let attributes = ring.attrs().get_attr_handle();
    Pid::from_raw(attributes.get_attr_payload_as(NETDEV_A_NAPI_PID)?)
        .context("the ring has no thread")
}
