//! NOTIFICATION messages, and their meaning in words.

use std::fmt;

use crate::text::one_line;

/// An error code and subcode (RFC 4271, section 4.5).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code {
    pub error: u8,
    pub subcode: u8,
}

impl Code {
    pub const NOT_SYNCHRONIZED: Self = Self::new(1, 1);
    pub const BAD_LENGTH: Self = Self::new(1, 2);
    pub const BAD_TYPE: Self = Self::new(1, 3);
    pub const MALFORMED_OPEN: Self = Self::new(2, 0);
    pub const UNSUPPORTED_VERSION: Self = Self::new(2, 1);
    pub const BAD_PEER_AS: Self = Self::new(2, 2);
    pub const BAD_IDENTIFIER: Self = Self::new(2, 3);
    pub const UNSUPPORTED_PARAMETER: Self = Self::new(2, 4);
    pub const UNACCEPTABLE_HOLD_TIME: Self = Self::new(2, 6);
    pub const UNSUPPORTED_CAPABILITY: Self = Self::new(2, 7);
    pub const MALFORMED_ATTRIBUTES: Self = Self::new(3, 1);
    pub const UNRECOGNIZED_WELL_KNOWN: Self = Self::new(3, 2);
    pub const BAD_OPTIONAL_ATTRIBUTE: Self = Self::new(3, 9);
    pub const INVALID_NETWORK: Self = Self::new(3, 10);
    pub const HOLD_TIMER_EXPIRED: Self = Self::new(4, 0);
    // The subcodes of RFC 6608.
    pub const UNEXPECTED_IN_OPEN_SENT: Self = Self::new(5, 1);
    pub const UNEXPECTED_IN_OPEN_CONFIRM: Self = Self::new(5, 2);
    pub const UNEXPECTED_IN_ESTABLISHED: Self = Self::new(5, 3);
    // The subcodes of RFC 4486 and RFC 9384.
    pub const SHUTDOWN: Self = Self::new(6, 2);
    pub const DECONFIGURED: Self = Self::new(6, 3);
    pub const RESET: Self = Self::new(6, 4);
    pub const CONFIGURATION_CHANGE: Self = Self::new(6, 6);
    pub const COLLISION: Self = Self::new(6, 7);
    pub const BFD_DOWN: Self = Self::new(6, 10);
    // The code of RFC 9687.
    pub const SEND_HOLD_TIMER_EXPIRED: Self = Self::new(8, 0);

    /// Each code's name, then its subcodes' from 1 on.
    const NAMES: [&[&str]; 8] = [
        &[
            "Message Header Error",
            "Connection Not Synchronized",
            "Bad Message Length",
            "Bad Message Type",
        ],
        &[
            "OPEN Message Error",
            "Unsupported Version Number",
            "Bad Peer AS",
            "Bad BGP Identifier",
            "Unsupported Optional Parameter",
            "Authentication Failure",
            "Unacceptable Hold Time",
            "Unsupported Capability",
            "",
            "",
            "",
            "Role Mismatch",
        ],
        &[
            "UPDATE Message Error",
            "Malformed Attribute List",
            "Unrecognized Well-known Attribute",
            "Missing Well-known Attribute",
            "Attribute Flags Error",
            "Attribute Length Error",
            "Invalid ORIGIN Attribute",
            "AS Routing Loop",
            "Invalid NEXT_HOP Attribute",
            "Optional Attribute Error",
            "Invalid Network Field",
            "Malformed AS_PATH",
        ],
        &["Hold Timer Expired"],
        &[
            "Finite State Machine Error",
            "Unexpected Message in OpenSent",
            "Unexpected Message in OpenConfirm",
            "Unexpected Message in Established",
        ],
        &[
            "Cease",
            "Maximum Number of Prefixes Reached",
            "Administrative Shutdown",
            "Peer De-configured",
            "Administrative Reset",
            "Connection Rejected",
            "Other Configuration Change",
            "Connection Collision Resolution",
            "Out of Resources",
            "Hard Reset",
            "BFD Down",
        ],
        &["ROUTE-REFRESH Message Error", "Invalid Message Length"],
        &["Send Hold Timer Expired"],
    ];

    pub const fn new(error: u8, subcode: u8) -> Self {
        Self { error, subcode }
    }

    pub fn with(self, data: impl Into<Vec<u8>>) -> Notification {
        Notification {
            code: self,
            data: data.into(),
        }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { error, subcode } = *self;
        let position = usize::from(error).checked_sub(1);
        let names = position
            .and_then(|position| Self::NAMES.get(position).copied())
            .unwrap_or(&["Unknown Error"]);

        f.write_str(names[0])?;
        if let Some(name) = names.get(usize::from(subcode))
            && subcode != 0
            && !name.is_empty()
        {
            write!(f, ": {name}")?;
        }
        write!(f, " ({error}/{subcode})")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notification {
    pub code: Code,
    pub data: Vec<u8>,
}

impl From<Code> for Notification {
    fn from(code: Code) -> Self {
        code.with([])
    }
}

impl Notification {
    /// A shutdown with a message for the router's operator (RFC 9003, section 2).
    pub fn shutdown(message: &str) -> Self {
        // Routers that know only RFC 8203 take no more.
        let message = &message.as_bytes()[..message.floor_char_boundary(128)];
        Code::SHUTDOWN.with([&[message.len().to_le_bytes()[0]], message].concat())
    }

    fn message(&self) -> Option<String> {
        if !matches!(self.code, Code::SHUTDOWN | Code::RESET) {
            return None;
        }
        let (length, text) = self.data.split_first()?;
        let text = text
            .get(..usize::from(*length))
            .filter(|text| !text.is_empty())?;
        Some(one_line(&String::from_utf8_lossy(text)))
    }
}

impl fmt::Display for Notification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.code.fmt(f)?;
        if let Some(message) = self.message() {
            write!(f, ": \"{message}\"")?;
        }
        Ok(())
    }
}
