//! What the routers hear of a VIP.

use serde::{Deserialize, Serialize};

/// A VIP's state. The numbers are those of the metric `felis_vip_state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum VipState {
    Withdrawn = 0,
    Announced = 1,
    Pessimized = 2,
}

impl VipState {
    pub const ALL: [Self; 3] = [Self::Withdrawn, Self::Announced, Self::Pessimized];

    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Withdrawn => "withdrawn",
            Self::Announced => "announced",
            Self::Pessimized => "pessimized",
        }
    }
}
