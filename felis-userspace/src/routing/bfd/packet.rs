//! The control packet (RFC 5880, section 4.1).

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    AdminDown,
    Down,
    Init,
    Up,
}

impl State {
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::AdminDown => "admin_down",
            Self::Down => "down",
            Self::Init => "init",
            Self::Up => "up",
        }
    }
}

/// Why a session last went down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Diagnostic(pub u8);

impl Diagnostic {
    pub const NONE: Self = Self(0);
    pub const DETECTION_TIME_EXPIRED: Self = Self(1);
    pub const NEIGHBOR_SIGNALED_DOWN: Self = Self(3);
    pub const ADMINISTRATIVELY_DOWN: Self = Self(7);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    pub diagnostic: Diagnostic,
    pub state: State,
    pub poll: bool,
    pub is_final: bool,
    pub demand: bool,
    pub multiplier: u8,
    pub my_discriminator: u32,
    pub your_discriminator: u32,
    pub desired_transmit: Duration,
    pub required_receive: Duration,
}

const VERSION: u8 = 1;
const LENGTH: u8 = 24;
const POLL: u8 = 0x20;
const FINAL: u8 = 0x10;
const AUTHENTICATED: u8 = 0x04;
const DEMAND: u8 = 0x02;
const MULTIPOINT: u8 = 0x01;

pub const YOUR_DISCRIMINATOR_OFFSET: i32 = 8;

pub fn is_authenticated(bytes: &[u8]) -> bool {
    bytes.get(1).is_some_and(|flags| flags & AUTHENTICATED != 0)
}

impl Packet {
    /// Parses a packet. `None` for one that must be discarded (section 6.8.6).
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let [
            [first, flags, multiplier, length],
            mine,
            yours,
            transmit,
            receive,
            _echo,
        ] = *bytes.as_chunks().0.first_chunk()?;
        let microseconds = |field| Duration::from_micros(u32::from_be_bytes(field).into());
        let packet = Self {
            diagnostic: Diagnostic(first & 0x1f),
            state: [State::AdminDown, State::Down, State::Init, State::Up][usize::from(flags >> 6)],
            poll: flags & POLL != 0,
            is_final: flags & FINAL != 0,
            demand: flags & DEMAND != 0,
            multiplier,
            my_discriminator: u32::from_be_bytes(mine),
            your_discriminator: u32::from_be_bytes(yours),
            desired_transmit: microseconds(transmit),
            required_receive: microseconds(receive),
        };

        let is_sound = first >> 5 == VERSION
            && (LENGTH.into()..=bytes.len()).contains(&length.into())
            && multiplier != 0
            && flags & (AUTHENTICATED | MULTIPOINT) == 0
            && packet.my_discriminator != 0
            && (packet.your_discriminator != 0
                || matches!(packet.state, State::AdminDown | State::Down));
        is_sound.then_some(packet)
    }

    pub fn encode(&self) -> Vec<u8> {
        let flag = |is_set, bit| if is_set { bit } else { 0 };
        let flags = (self.state as u8) << 6
            | flag(self.poll, POLL)
            | flag(self.is_final, FINAL)
            | flag(self.demand, DEMAND);
        let microseconds = |interval: Duration| {
            u32::try_from(interval.as_micros())
                .unwrap_or(u32::MAX)
                .to_be_bytes()
        };
        let words = [
            [
                VERSION << 5 | self.diagnostic.0,
                flags,
                self.multiplier,
                LENGTH,
            ],
            self.my_discriminator.to_be_bytes(),
            self.your_discriminator.to_be_bytes(),
            microseconds(self.desired_transmit),
            microseconds(self.required_receive),
            // No echo function.
            [0; 4],
        ];
        words.concat()
    }
}
