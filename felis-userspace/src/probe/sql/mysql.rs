//! The protocol of MySQL and MariaDB: packets, and queries in text.

use mysql_common::{
    constants::{CapabilityFlags as Flags, Command, StatusFlags},
    io::ParseBuf,
    packets::{self, CommonOkPacket, OkPacketDeserializer},
};

use super::{
    rows::{Column, Kind, Rows},
    wire::{self, Error, Wire},
};
use crate::probe::tls::Stream;

/// A packet's first byte.
pub(super) const OK: u8 = 0x00;
pub(super) const MORE_DATA: u8 = 0x01;
const NULL: u8 = 0xfb;
pub(super) const END_OR_SWITCH: u8 = 0xfe;
const ERROR: u8 = 0xff;

/// The errors with which a server closes a connection: at shutdown, at a `KILL`, and when it is idle.
const DISCONNECT_ERRORS: [u16; 3] = [1053, 1927, 4031];

/// The capabilities to ask for. They lack `CLIENT_LOCAL_FILES`, so that a server cannot ask for a
/// file.
pub(super) const WANTED: Flags = Flags::CLIENT_PROTOCOL_41
    .union(Flags::CLIENT_LONG_PASSWORD)
    .union(Flags::CLIENT_SECURE_CONNECTION)
    .union(Flags::CLIENT_PLUGIN_AUTH)
    .union(Flags::CLIENT_PLUGIN_AUTH_LENENC_CLIENT_DATA)
    .union(Flags::CLIENT_TRANSACTIONS)
    .union(Flags::CLIENT_MULTI_RESULTS);
/// The most columns that either server allows.
const MAX_COLUMNS: u64 = 4096;

pub struct Connection<S = Wire> {
    pub(super) stream: S,
    pub(super) sequence: u8,
}

pub(super) fn malformed<E>(_: E) -> Error {
    Error::broken("the reply is not MySQL's")
}

impl Connection {
    pub fn over(stream: Box<dyn Stream>) -> Self {
        Self {
            stream: Wire::new(stream),
            sequence: 0,
        }
    }

    pub async fn query(&mut self, statement: &str, rows: &mut Rows) -> Result<(), Error> {
        self.command(Command::COM_QUERY, statement).await?;
        // A procedure gives several results.
        while self
            .read_result(rows)
            .await?
            .contains(StatusFlags::SERVER_MORE_RESULTS_EXISTS)
        {}
        Ok(())
    }

    async fn read_result(&mut self, rows: &mut Rows) -> Result<StatusFlags, Error> {
        let first = self.receive().await?;
        if let [OK, ..] = first[..] {
            let ok: OkPacketDeserializer<CommonOkPacket> =
                ParseBuf(&first).parse(WANTED).map_err(malformed)?;
            return Ok(ok.into_inner().status_flags());
        }
        let count = ParseBuf(&first).checked_eat_lenenc_int();
        let count = count
            .filter(|count| (1..=MAX_COLUMNS).contains(count))
            .ok_or(())
            .map_err(malformed)?;

        let mut columns = Vec::new();
        for _ in 0..count {
            columns.push(column(&self.receive().await?)?);
        }
        rows.set_columns(columns);
        let _end_of_columns = self.receive().await?;
        loop {
            let packet = self.receive().await?;
            if let [END_OR_SWITCH, _, _, low, high] = packet[..] {
                return Ok(StatusFlags::from_bits_truncate(u16::from_le_bytes([
                    low, high,
                ])));
            }
            rows.push(&values(&packet).ok_or(()).map_err(malformed)?);
        }
    }

    /// Sends `COM_QUIT`, so that the server counts no aborted connection.
    pub(super) async fn close(mut self) {
        self.command(Command::COM_QUIT, "").await.ok();
    }

    async fn command(&mut self, command: Command, text: &str) -> Result<(), Error> {
        self.sequence = 0;
        self.send(&[&[command as u8], text.as_bytes()].concat())
            .await
    }
}

impl<S: Stream> Connection<S> {
    pub(super) async fn send(&mut self, packet: &[u8]) -> Result<(), Error> {
        let [low, middle, high, ..] = packet.len().to_le_bytes();
        let framed = [&[low, middle, high, self.sequence], packet].concat();
        self.sequence = self.sequence.wrapping_add(1);
        wire::send(&mut self.stream, &framed).await
    }

    pub(super) async fn receive(&mut self) -> Result<Vec<u8>, Error> {
        let head = wire::receive(&mut self.stream, 4).await?;
        let length = u32::from_le_bytes([head[0], head[1], head[2], 0]);
        self.sequence = head[3].wrapping_add(1);
        let packet = wire::receive(&mut self.stream, length as usize).await?;
        let [ERROR, low, high, rest @ ..] = &packet[..] else {
            return Ok(packet);
        };
        // An error in place of the greeting has no SQL state.
        let message = rest
            .strip_prefix(b"#")
            .and_then(|rest| rest.get(5..))
            .unwrap_or(rest);
        let code = u16::from_le_bytes([*low, *high]);
        let detail = format!("{} ({code})", String::from_utf8_lossy(message));
        Err(if DISCONNECT_ERRORS.contains(&code) {
            Error::broken(detail)
        } else {
            Error::Refused(detail)
        })
    }
}

fn column(packet: &[u8]) -> Result<Column, Error> {
    let column: packets::Column = ParseBuf(packet).parse(()).map_err(malformed)?;
    let name = column.name_str();
    Ok(Column {
        name: name[..name.floor_char_boundary(256)].into(),
        kind: if column.column_type().is_numeric_type() {
            Kind::Number
        } else {
            Kind::Text
        },
    })
}

fn values(packet: &[u8]) -> Option<Vec<Option<&[u8]>>> {
    let mut rest = ParseBuf(packet);
    let mut values = Vec::new();
    while let [first, ..] = rest.0 {
        let value = rest.checked_eat_lenenc_str()?;
        values.push((*first != NULL).then_some(value));
    }
    Some(values)
}
