//! A neighbor's `bfd` table.

use std::time::Duration;

use serde_json::json;

use super::{
    declare::table,
    duration::parse_duration,
    limits,
    reader::{Key, Reader},
    value::{Port, Positive, Scalar},
};

/// A BFD interval: a duration or, as in pathosd, a number of microseconds.
#[derive(Clone)]
pub(in crate::config) struct BfdInterval(Duration);

impl Scalar for BfdInterval {
    const ZERO_IS_UNSET: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        let interval = text
            .replace('_', "")
            .parse()
            .map(Duration::from_micros)
            .or_else(|_| parse_duration(text))?;
        if (limits::MIN_INTERVAL..=Duration::from_hours(1)).contains(&interval) {
            Ok(Self(interval))
        } else {
            Err("expected 10ms to 1h; a bare number is microseconds".into())
        }
    }

    fn schema() -> serde_json::Value {
        json!({ "type": ["integer", "string"] })
    }
}

table!(#[derive(Clone)] BfdTable {
    /// Whether to run BFD with this neighbor.
    enabled: bool,
    /// Whether BFD is multihop (RFC 5883), as BIRD's is for iBGP. Default: `enable_multihop`.
    multihop: bool,
    /// Send this neighbor no routes, and use no default route of its, while BFD is down.
    strict: bool,
    /// The UDP port at both ends. Default 3784, or 4784 for multihop.
    port: Port,
    /// How often we would like to send: a duration, or microseconds. Default 300ms.
    desired_minimum_tx_interval: BfdInterval,
    /// How often the router may send: a duration, or microseconds. Default 300ms.
    required_minimum_receive: BfdInterval,
    /// How many of our packets the router may miss. Default 3.
    detection_multiplier: Positive<u8, 255>,
});

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bfd {
    pub multihop: bool,
    pub strict: bool,
    pub port: u16,
    pub transmit: Duration,
    pub receive: Duration,
    pub multiplier: u8,
}

impl BfdTable {
    pub fn inherit(&mut self, defaults: &Self) {
        self.enabled.inherit(&defaults.enabled);
        self.multihop.inherit(&defaults.multihop);
        self.strict.inherit(&defaults.strict);
        self.port.inherit(&defaults.port);
        self.desired_minimum_tx_interval
            .inherit(&defaults.desired_minimum_tx_interval);
        self.required_minimum_receive
            .inherit(&defaults.required_minimum_receive);
        self.detection_multiplier
            .inherit(&defaults.detection_multiplier);
    }

    pub fn resolve(self, is_bgp_multihop: bool, reader: &mut Reader) -> Option<Bfd> {
        let multihop = self.multihop.or(is_bgp_multihop);
        if !self.enabled.given {
            reader.warn(self.span, "BFD is off without `enabled = true`");
        }
        let interval = |key: Key<BfdInterval>| key.or(BfdInterval(Duration::from_millis(300))).0;
        self.enabled.is_on().then(|| Bfd {
            multihop,
            strict: self.strict.is_on(),
            port: self.port.or(Positive(if multihop { 4784 } else { 3784 })).0,
            transmit: interval(self.desired_minimum_tx_interval),
            receive: interval(self.required_minimum_receive),
            multiplier: self.detection_multiplier.or(Positive(3)).0,
        })
    }
}
