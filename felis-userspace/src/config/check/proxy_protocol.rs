//! The `proxy_protocol` key.

use crate::config::value::{Number, Scalar};

/// The version of the PROXY protocol header that opens a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyProtocol {
    V1,
    V2,
}

impl Scalar for ProxyProtocol {
    fn parse(text: &str) -> Result<Self, String> {
        match text.strip_prefix(['v', 'V']).unwrap_or(text) {
            "1" => Ok(Self::V1),
            "2" => Ok(Self::V2),
            _ => Err("expected the PROXY protocol's version, 1 or 2".into()),
        }
    }

    fn schema() -> serde_json::Value {
        <Number<u8, 1, 2> as Scalar>::schema()
    }
}
