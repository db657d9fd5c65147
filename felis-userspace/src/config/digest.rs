//! A digest of the files that is the same on nodes whose files differ only by their own values.
//!
//! It is made from the trees, with the placeholders unfilled. Parts are added up, so that neither
//! their order nor the file that they are in matters.

use ring::hmac;
use siphasher::sip::SipHasher13;

use super::{
    Secret,
    document::{Kind, Node},
    value::Scalar,
};

/// The keys that hold a node's own values.
const OWN_KEYS: [&[&str]; 12] = [
    &["api"],
    &["bgp", "listen_address"],
    &["bgp", "neighbors"],
    &["include"],
    &["kubernetes", "node_name"],
    &["kubernetes", "policy", "announce", "weight"],
    &["kubernetes", "pools", "policy", "announce", "weight"],
    &["paths"],
    &["router"],
    &["site", "key"],
    &["vips", "policy", "announce", "weight"],
    &["xdp"],
];

#[derive(Clone, Copy, Default)]
pub(super) struct Digest(u64);

impl Digest {
    pub fn add_file(&mut self, root: &Node) {
        self.0 = self.0.wrapping_add(hash(root, &mut Vec::new()));
    }

    /// The digest as text. Without the site's key, it is no help in guessing a password.
    pub fn finish(self, key: &Secret) -> String {
        let key = hmac::Key::new(hmac::HMAC_SHA256, key.expose().as_bytes());
        let tag = hmac::sign(&key, format!("felis config {}", self.0).as_bytes());
        let start = tag.as_ref().first_chunk().copied().unwrap_or_default();
        format!("{:08x}", u32::from_be_bytes(start))
    }
}

/// The hash of the value under the keys in `path`. It is zero for one that says nothing.
fn hash<'a>(node: &'a Node, path: &mut Vec<&'a str>) -> u64 {
    if OWN_KEYS.contains(&&path[..]) || *path == ["vips"] && is_own_address(node) {
        return 0;
    }
    let mut sum = 0_u64;
    match &node.kind {
        Kind::Null => {}
        Kind::Text(text) => sum = sip(format!("{}={}", path.join("."), text.trim()).as_bytes()),
        Kind::List(items) => {
            for item in items.iter() {
                // Hashed again, so that two tables cannot trade their keys unnoticed.
                let item = match hash(item, path) {
                    whole @ 1.. if item.raw().is_none() => sip(&whole.to_le_bytes()),
                    other => other,
                };
                sum = sum.wrapping_add(item);
            }
        }
        Kind::Table(entries) => {
            for entry in entries.iter() {
                let key = entry.key.raw().unwrap_or_default();
                if !["x-", ".", "$"]
                    .iter()
                    .any(|ignored| key.starts_with(ignored))
                {
                    path.push(key);
                    sum = sum.wrapping_add(hash(&entry.value, path));
                    path.pop();
                }
            }
        }
    }
    sum
}

/// Whether a VIP is one that a drain of the node leaves alone.
fn is_own_address(vip: &Node) -> bool {
    let node_drain = vip
        .get("policy")
        .and_then(|policy| policy.get("node_drain")?.raw());
    node_drain.is_some_and(|text| bool::parse(text.trim()) == Ok(false))
}

fn sip(bytes: &[u8]) -> u64 {
    SipHasher13::new().hash(bytes)
}
