//! A route's weight, by which routers share traffic among the nodes.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// A weight, in the kbit/s of link bandwidth that it is sent as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Weight(u32);

impl Weight {
    /// The weight that a file gives as this number.
    pub fn new(number: u16) -> Self {
        Self(u32::from(number) * 1000)
    }

    /// The weight as a file would give it.
    pub fn number(self) -> f64 {
        f64::from(self.0) / 1000.0
    }

    #[must_use]
    pub fn scaled(self, percent: Percent) -> Self {
        Self(self.0 * u32::from(percent.0) / 100)
    }

    #[allow(
        clippy::cast_precision_loss,
        reason = "a weight has fewer than 24 bits"
    )]
    pub fn bytes_per_second(self) -> f32 {
        self.0 as f32 * 125.0
    }
}

/// A part of a weight, from 1% to 100%.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "u64")]
pub struct Percent(u8);

#[derive(Debug, thiserror::Error)]
#[error("expected a whole percentage from 1% to 100%; for no traffic at all, use `felis drain`")]
pub struct InvalidPercent;

impl Percent {
    pub const FULL: Self = Self(100);

    /// The steps by which `ramp_up` approaches the full weight.
    pub const RAMP: [Self; 4] = [Self(10), Self(25), Self(50), Self(75)];

    pub fn ratio(self) -> f64 {
        f64::from(self.0) / 100.0
    }
}

impl TryFrom<u64> for Percent {
    type Error = InvalidPercent;

    fn try_from(number: u64) -> Result<Self, InvalidPercent> {
        match u8::try_from(number) {
            Ok(number @ 1..=100) => Ok(Self(number)),
            _ => Err(InvalidPercent),
        }
    }
}

impl FromStr for Percent {
    type Err = InvalidPercent;

    /// The sign is required, or `felis weight 50` could be taken to set the weight itself.
    fn from_str(text: &str) -> Result<Self, InvalidPercent> {
        let number = text.trim().strip_suffix('%').ok_or(InvalidPercent)?;
        number
            .trim()
            .parse::<u64>()
            .or(Err(InvalidPercent))?
            .try_into()
    }
}

impl fmt::Display for Percent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.0)
    }
}
