//! What a check sends.

use bytes::Bytes;

use crate::config::{
    document::{Kind, Node},
    reader::{Reader, Value},
    value::Number,
};

/// Text, or a list of bytes. It may hold a password.
#[derive(Clone, Default)]
pub(in crate::config) struct Payload(pub Bytes);

impl Value for Payload {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        reader.hide(node);
        let bytes: Vec<u8> = match node.kind {
            Kind::List(_) => Vec::<Number<u8, 0, 255>>::read(node, reader)?
                .iter()
                .map(|byte| byte.0)
                .collect(),
            _ => reader.free_text(node)?.as_bytes().to_vec(),
        };
        // The largest payload of a UDP datagram.
        if bytes.len() > 65_507 {
            return reader.refuse(
                node.span,
                "past the limit of 65,507 bytes for what a check sends",
            );
        }
        Some(Self(bytes.into()))
    }

    fn schema() -> serde_json::Value {
        serde_json::json!({
            "type": ["string", "array"],
            "items": Number::<u8, 0, 255>::schema(),
            "writeOnly": true,
        })
    }
}
