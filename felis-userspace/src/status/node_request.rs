//! What one node asks of the others, and how their replies are packed.

use std::{fmt, io::Read, net::IpAddr};

use anyhow::{Context, Result, ensure};
use flate2::{
    Compression,
    bufread::{DeflateDecoder, DeflateEncoder},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{blocks::BlockChange, site_view::Query, view::SiteNode};
use crate::{
    dataplane::site::{MAX_REQUEST_BYTES, NoReply, Replies},
    host::threads,
};

/// The most that a reply may inflate to.
const MAX_REPLY_BYTES: u64 = 8 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeRequest {
    Report(Query),
    Blocks {
        change: BlockChange,
        by: Option<String>,
    },
}

impl NodeRequest {
    pub fn encode(&self) -> Result<Vec<u8>> {
        let request = serde_json::to_vec(self)?;
        ensure!(
            request.len() <= MAX_REQUEST_BYTES,
            "past the limit of 64 KiB for a request to the other nodes"
        );
        Ok(request)
    }
}

/// Why a node has not replied.
pub enum NodeRequestError {
    /// It does not answer greetings, perhaps for a known reason.
    Silent(Option<String>),
    Outdated,
    TimedOut,
    Unreadable(String),
}

impl fmt::Display for NodeRequestError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Silent(why) => f.write_str(why.as_deref().unwrap_or("it does not answer")),
            Self::Outdated => f.write_str("it runs 0.2.0, which takes no requests"),
            Self::TimedOut => f.write_str("it answers greetings, and has not replied within 3s"),
            Self::Unreadable(error) => write!(f, "its reply cannot be read: {error}"),
        }
    }
}

/// Packs this node's reply. `None` says that it does not understand the request.
pub async fn encode_reply(reply: Option<impl Serialize + Send + 'static>) -> Vec<u8> {
    let deflated = threads::blocking(move || {
        let json = serde_json::to_vec(&reply).unwrap_or_default();
        let mut deflated = Vec::new();
        DeflateEncoder::new(&json[..], Compression::fast())
            .read_to_end(&mut deflated)
            .ok();
        deflated
    });
    deflated.await.unwrap_or_default()
}

/// Each of the other nodes, with its reply.
pub fn decode_replies<T: DeserializeOwned>(
    nodes: Vec<SiteNode>,
    mut replies: Replies,
) -> Vec<(IpAddr, Result<T, NodeRequestError>)> {
    let with_reply = |node: SiteNode| {
        let reply = match replies.remove(&node.address) {
            Some(Ok(reply)) => {
                decode(&reply).map_err(|error| NodeRequestError::Unreadable(error.to_string()))
            }
            None | Some(Err(NoReply::Silent)) => Err(NodeRequestError::Silent(node.problem)),
            Some(Err(NoReply::Outdated)) => Err(NodeRequestError::Outdated),
            Some(Err(NoReply::TimedOut)) => Err(NodeRequestError::TimedOut),
        };
        (node.address, reply)
    };
    nodes.into_iter().map(with_reply).collect()
}

fn decode<T: DeserializeOwned>(reply: &[u8]) -> Result<T> {
    let mut json = Vec::new();
    DeflateDecoder::new(reply)
        .take(MAX_REPLY_BYTES)
        .read_to_end(&mut json)?;
    serde_json::from_slice::<Option<T>>(&json)?.context("it does not understand the request")
}
