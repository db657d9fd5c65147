//! Logging in to MySQL or MariaDB.
//!
//! The server blocks a host after `max_connect_errors` logins in a row that were broken off, until
//! an administrator lifts that. A refused login does not count. So where felis cannot go on, it
//! gets itself refused.

use mysql_common::{
    auth::plugins::{AuthProc, ChallengeResponsePlugin, Context},
    collations::CollationId,
    constants::CapabilityFlags as Flags,
    io::ParseBuf,
    packets::{AuthPlugin, AuthSwitchRequest, HandshakePacket, HandshakeResponse, SslRequest},
    proto::MySerialize,
};
use tokio::net::TcpStream;

use super::{
    mysql::{Connection, END_OR_SWITCH, MORE_DATA, OK, WANTED, malformed},
    mysql_guard,
    wire::Error,
};
use crate::{
    config::Sql,
    probe::{prober::Attempt, tls, tls_deferred::DeferredVerification},
};

/// Stands in for the server's version, which only chooses the character set. The library's parser of
/// versions panics on digits that are not ASCII.
const FIRST_WITH_UTF8MB4: (u16, u16, u16) = (5, 5, 3);
const MAX_PACKET_BYTES: u32 = 1 << 24;
/// The most packets in a login. A real one takes up to four, and one of them costs an RSA
/// encryption.
const MAX_LOGIN_PACKETS: usize = 8;
/// Who logs in, with no password, to a server that is not trusted. The check's own user might be
/// locked out for that.
const PLACEHOLDER_USER: &[u8] = b"felis_gave_up";

#[derive(Debug)]
pub struct LoginError {
    pub error: Error,
    /// Whether the server may have counted it towards `max_connect_errors`.
    pub is_broken_off: bool,
}

impl From<Error> for LoginError {
    fn from(error: Error) -> Self {
        Self {
            is_broken_off: matches!(error, Error::Broken(_)),
            error,
        }
    }
}

pub(super) async fn open(
    stream: TcpStream,
    spec: &Sql,
    tls: Option<&tls::Client>,
    attempt: &mut Attempt,
) -> Result<Connection, LoginError> {
    let before_login = |error| LoginError {
        error,
        is_broken_off: false,
    };
    let mut plain = Connection {
        stream,
        sequence: 0,
    };
    let greeting = plain.receive().await.map_err(before_login)?;
    let greeting = mysql_guard::greeting(&greeting).ok_or_else(|| before_login(malformed(())))?;

    let mut flags = WANTED & greeting.capabilities();
    flags.set(Flags::CLIENT_CONNECT_WITH_DB, spec.database.is_some());
    let (stream, trust): (Box<dyn tls::Stream>, _) = match tls {
        None => (Box::new(plain.stream), Ok(())),
        Some(_) if !greeting.capabilities().contains(Flags::CLIENT_SSL) => (
            Box::new(plain.stream),
            Err(Error::broken("the server does not offer TLS")),
        ),
        Some(tls) => {
            flags |= Flags::CLIENT_SSL;
            let collation = CollationId::UTF8MB4_GENERAL_CI as u8;
            plain
                .send(&encode(&SslRequest::new(
                    flags,
                    MAX_PACKET_BYTES,
                    collation,
                )))
                .await?;
            let (verification, config) = DeferredVerification::begin(tls);
            let stream = tls.handshake(config, plain.stream, attempt).await;
            let stream =
                stream.map_err(|error| Error::from(tls::explain_handshake(&error, attempt)))?;
            (stream, verification.finish(attempt).map_err(Error::from))
        }
    };

    let mut connection = Connection::over(stream);
    connection.sequence = plain.sequence;
    if let Err(error) = trust {
        let is_broken_off = connection.log_in_as_nobody(flags).await.is_err();
        connection.close().await;
        return Err(LoginError {
            error,
            is_broken_off,
        });
    }
    connection.log_in(&greeting, flags, spec).await?;
    Ok(connection)
}

impl Connection {
    pub async fn log_in(
        &mut self,
        greeting: &HandshakePacket<'_>,
        flags: Flags,
        spec: &Sql,
    ) -> Result<(), LoginError> {
        let mut login = AuthContext {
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
            if let [OK, ..] = packet[..] {
                return Ok(());
            }
            match login.respond(&packet, &mut plugin) {
                Ok(Some(answer)) => self.send(&answer).await?,
                Ok(None) => {}
                Err(error) => {
                    let is_broken_off = self.get_refused(packet).await.is_err();
                    return Err(LoginError {
                        error,
                        is_broken_off,
                    });
                }
            }
        }
        Err(Error::broken("the server asks for one proof after another").into())
    }

    /// Takes a login to its end, and sends nothing that the check has configured.
    async fn log_in_as_nobody(&mut self, flags: Flags) -> Result<(), Error> {
        let response = HandshakeResponse::new(
            None::<&[u8]>,
            FIRST_WITH_UTF8MB4,
            Some(PLACEHOLDER_USER),
            None::<&[u8]>,
            Some(AuthPlugin::MysqlNativePassword),
            flags - Flags::CLIENT_CONNECT_WITH_DB,
            None,
            MAX_PACKET_BYTES,
        );
        self.send(&encode(&response)).await?;
        match self.receive_challenge().await? {
            Some(challenge) => self.get_refused(challenge).await,
            None => Ok(()),
        }
    }

    /// Answers this challenge and any more without the password, until the server has decided.
    async fn get_refused(&mut self, mut challenge: Vec<u8>) -> Result<(), Error> {
        for _ in 0..MAX_LOGIN_PACKETS {
            // MariaDB takes an Ed25519 signature of another length for a broken login.
            let is_ed25519 = challenge.starts_with(b"\xfeclient_ed25519\0");
            self.send(if is_ed25519 { &[0; 64] } else { &[] }).await?;
            match self.receive_challenge().await? {
                Some(next) => challenge = next,
                None => return Ok(()),
            }
        }
        Err(malformed(()))
    }

    /// The server's next challenge. `None` if it has accepted or refused the login.
    async fn receive_challenge(&mut self) -> Result<Option<Vec<u8>>, Error> {
        match self.receive().await {
            Ok(packet) if packet.first() != Some(&OK) => Ok(Some(packet)),
            Ok(_) | Err(Error::Refused(_)) => Ok(None),
            Err(broken) => Err(broken),
        }
    }
}

fn encode(packet: &impl MySerialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    packet.serialize(&mut bytes);
    bytes
}

/// What a plugin of authentication may need to know.
struct AuthContext<'a> {
    password: &'a str,
    has_tls: bool,
    nonce: Vec<u8>,
}

impl Context for &AuthContext<'_> {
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

impl AuthContext<'_> {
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

    /// What to send in response to a packet, which may switch to another plugin.
    fn respond(&mut self, packet: &[u8], plugin: &mut AuthProc) -> Result<Option<Vec<u8>>, Error> {
        match packet {
            [END_OR_SWITCH, ..] => {
                let switch: AuthSwitchRequest = ParseBuf(packet).parse(()).map_err(malformed)?;
                *plugin = self.start(&switch.auth_plugin())?;
                self.nonce = switch.plugin_data().to_vec();
                self.answer(plugin, &self.nonce)
            }
            [MORE_DATA, cache_state] => self.answer(plugin, &[*cache_state]),
            [MORE_DATA, key @ ..] => {
                let key = mysql_guard::server_key(key, self.password)?;
                self.answer(plugin, key.as_bytes())
            }
            _ => Err(malformed(())),
        }
    }

    fn answer(&self, plugin: &mut AuthProc, challenge: &[u8]) -> Result<Option<Vec<u8>>, Error> {
        let response = plugin
            .run(self, challenge)
            .map_err(|error| Error::broken(error.to_string()))?;
        Ok(response.data().map(Vec::from))
    }
}
