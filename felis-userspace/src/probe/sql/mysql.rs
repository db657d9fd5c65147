//! The protocol of MySQL and MariaDB: logging in, and queries in text.

use mysql_common::{
    auth::plugins::{AuthProc, ChallengeResponsePlugin, Context},
    collations::CollationId,
    constants::{CapabilityFlags as Flags, Command, StatusFlags},
    io::ParseBuf,
    packets::{
        self, AuthPlugin, AuthSwitchRequest, CommonOkPacket, HandshakePacket, HandshakeResponse,
        OkPacketDeserializer, SslRequest,
    },
    proto::MySerialize,
};
use tokio::net::TcpStream;

use super::{
    mysql_guard,
    rows::{Column, Kind, Rows},
    wire::{self, Error, Wire},
};
use crate::{
    config::Sql,
    probe::{
        prober::Attempt,
        tls::{self, Stream},
    },
};

/// A packet's first byte.
const OK: u8 = 0x00;
const MORE_DATA: u8 = 0x01;
const NULL: u8 = 0xfb;
const END_OR_SWITCH: u8 = 0xfe;
const ERROR: u8 = 0xff;

/// The errors with which a server closes a connection: at shutdown, at a `KILL`, and when it is idle.
const DISCONNECT_ERRORS: [u16; 3] = [1053, 1927, 4031];

/// The capabilities to ask for. They lack `CLIENT_LOCAL_FILES`, so that a server cannot ask for a
/// file.
const WANTED: Flags = Flags::CLIENT_PROTOCOL_41
    .union(Flags::CLIENT_LONG_PASSWORD)
    .union(Flags::CLIENT_SECURE_CONNECTION)
    .union(Flags::CLIENT_PLUGIN_AUTH)
    .union(Flags::CLIENT_PLUGIN_AUTH_LENENC_CLIENT_DATA)
    .union(Flags::CLIENT_TRANSACTIONS)
    .union(Flags::CLIENT_MULTI_RESULTS);
/// Stands in for the server's version, which only chooses the character set. The library's parser of
/// versions panics on digits that are not ASCII.
const FIRST_WITH_UTF8MB4: (u16, u16, u16) = (5, 5, 3);
const MAX_PACKET_BYTES: u32 = 1 << 24;
/// The most packets in a login. A real one takes up to four, and one of them costs an RSA
/// encryption.
const MAX_LOGIN_PACKETS: usize = 8;
/// The most columns that either server allows.
const MAX_COLUMNS: u64 = 4096;

pub struct Connection<S = Wire> {
    stream: S,
    sequence: u8,
}

fn malformed<E>(_: E) -> Error {
    Error::broken("the reply is not MySQL's")
}

fn encode(packet: &impl MySerialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    packet.serialize(&mut bytes);
    bytes
}

/// What a plugin of authentication may need to know.
struct Login<'a> {
    password: &'a str,
    has_tls: bool,
    nonce: Vec<u8>,
}

impl Context for &Login<'_> {
    fn pass(&self) -> &[u8] {
        self.password.as_bytes()
    }

    fn is_ipc_transport(&self) -> bool {
        false
    }

    fn is_tls_transport(&self) -> bool {
        self.has_tls
    }

    fn scramble(&self) -> &[u8] {
        &self.nonce
    }

    fn server_key_pem(&self) -> Option<&[u8]> {
        None
    }
}

impl Login<'_> {
    fn start(&self, plugin: &AuthPlugin) -> Result<AuthProc, Error> {
        let name = String::from_utf8_lossy(plugin.as_bytes());
        match plugin {
            AuthPlugin::MysqlNativePassword
            | AuthPlugin::CachingSha2Password
            | AuthPlugin::Sha256Password => {}
            AuthPlugin::MysqlClearPassword if self.has_tls => {}
            AuthPlugin::MysqlClearPassword => {
                return Err(Error::broken(format!("{name} needs `tls`")));
            }
            _ => {
                return Err(Error::broken(format!(
                    "the user's plugin, {name}, is unsupported"
                )));
            }
        }
        plugin.init().map_err(malformed)
    }

    fn answer(&self, plugin: &mut AuthProc, challenge: &[u8]) -> Result<Option<Vec<u8>>, Error> {
        let response = plugin
            .run(self, challenge)
            .map_err(|error| Error::broken(error.to_string()))?;
        Ok(response.data().map(Vec::from))
    }
}

impl Connection {
    pub fn over(stream: Box<dyn Stream>) -> Self {
        Self {
            stream: Wire::new(stream),
            sequence: 0,
        }
    }

    pub(super) async fn open(
        stream: TcpStream,
        spec: &Sql,
        tls: Option<&tls::Client>,
        attempt: &mut Attempt,
    ) -> Result<Self, Error> {
        let mut plain = Connection {
            stream,
            sequence: 0,
        };
        let greeting = plain.receive().await?;
        let greeting = mysql_guard::greeting(&greeting)
            .ok_or(())
            .map_err(malformed)?;
        let mut flags = WANTED & greeting.capabilities();
        flags.set(Flags::CLIENT_CONNECT_WITH_DB, spec.database.is_some());
        if tls.is_some() {
            if !greeting.capabilities().contains(Flags::CLIENT_SSL) {
                return Err(Error::broken("the server does not offer TLS"));
            }
            flags |= Flags::CLIENT_SSL;
            let collation = CollationId::UTF8MB4_GENERAL_CI as u8;
            plain
                .send(&encode(&SslRequest::new(
                    flags,
                    MAX_PACKET_BYTES,
                    collation,
                )))
                .await?;
        }

        let mut connection = Self::over(tls::secure(tls, plain.stream, attempt).await?);
        connection.sequence = plain.sequence;
        attempt.doing = "logging in";
        connection.log_in(&greeting, flags, spec).await?;
        Ok(connection)
    }

    pub async fn log_in(
        &mut self,
        greeting: &HandshakePacket<'_>,
        flags: Flags,
        spec: &Sql,
    ) -> Result<(), Error> {
        let mut login = Login {
            password: spec.password.expose(),
            has_tls: spec.tls.is_some(),
            nonce: greeting.nonce(),
        };
        // The server says so if the user has another.
        let first = match greeting.auth_plugin() {
            Some(plugin @ AuthPlugin::CachingSha2Password) => plugin,
            _ => AuthPlugin::MysqlNativePassword,
        };
        let mut plugin = login.start(&first)?;
        let response = HandshakeResponse::new(
            login.answer(&mut plugin, &login.nonce)?,
            FIRST_WITH_UTF8MB4,
            Some(spec.user.as_bytes()),
            spec.database.as_deref().map(str::as_bytes),
            Some(first),
            flags,
            None,
            MAX_PACKET_BYTES,
        );
        self.send(&encode(&response)).await?;

        for _ in 0..MAX_LOGIN_PACKETS {
            let packet = self.receive().await?;
            let answer = match &packet[..] {
                [OK, ..] => return Ok(()),
                [END_OR_SWITCH, ..] => {
                    let switch: AuthSwitchRequest =
                        ParseBuf(&packet).parse(()).map_err(malformed)?;
                    plugin = login.start(&switch.auth_plugin())?;
                    login.nonce = switch.plugin_data().to_vec();
                    login.answer(&mut plugin, &login.nonce)?
                }
                [MORE_DATA, cache_state] => login.answer(&mut plugin, &[*cache_state])?,
                [MORE_DATA, key @ ..] => {
                    let key = mysql_guard::server_key(key, login.password)?;
                    login.answer(&mut plugin, key.as_bytes())?
                }
                _ => return Err(malformed(())),
            };
            if let Some(answer) = answer {
                self.send(&answer).await?;
            }
        }
        Err(Error::broken("the server asks for one proof after another"))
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
    async fn send(&mut self, packet: &[u8]) -> Result<(), Error> {
        let [low, middle, high, ..] = packet.len().to_le_bytes();
        let framed = [&[low, middle, high, self.sequence], packet].concat();
        self.sequence = self.sequence.wrapping_add(1);
        wire::send(&mut self.stream, &framed).await
    }

    async fn receive(&mut self) -> Result<Vec<u8>, Error> {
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
