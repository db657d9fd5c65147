//! The site's other nodes. `docs/formats.md` has the protocol.
//!
//! The [`Greeter`] sends each node a [`Message`] for its daemon and an echo for its filter, round
//! after round. A `RemoteNode` draws the conclusions, which go to the filter's `LiveNodes` and into
//! a [`SiteStatus`]. Before a drain, a [`CoverageClient`] finds out which prefixes the others
//! serve, and an [`RpcClient`] asks them for anything longer. The greeter also does what the filter
//! has deferred: [`Lookups`] and [`fragments`].

mod coverage;
mod deferred;
pub mod fragments;
mod greeter;
mod keys;
mod lookups;
mod message;
mod remote_node;
mod rpc;
mod sockets;
mod transport;
mod uplinks;

pub use self::{
    coverage::{Coverage, CoverageClient, RequiredRoute},
    greeter::{Greeter, Responder, SiteStatus},
    keys::Keys,
    lookups::Lookups,
    message::{Message, ServedPrefixes},
    remote_node::RemoteNodeStatus,
    rpc::{MAX_REQUEST_BYTES, NoReply, Replies, RpcClient},
};
