//! PostgreSQL's protocol, version 3: logging in, and simple queries.

use std::io;

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use postgres_protocol::{
    authentication::md5_hash,
    message::{
        backend::{DataRowBody, ErrorResponseBody, Header, Message, RowDescriptionBody},
        frontend,
    },
};
use tokio::net::TcpStream;

use super::{
    rows::{Column, Kind, Rows},
    wire::{self, Error, Wire},
};
use crate::{
    config::Sql,
    probe::{
        prober::Attempt,
        scram::{Credentials, Hash},
        stopwatch::Stopwatch,
        tls::{self, Stream},
    },
};

const SCRAM: &str = "SCRAM-SHA-256";

pub struct Connection(Wire);

fn malformed<E>(_: E) -> Error {
    Error::broken("the reply is not PostgreSQL's")
}

/// The credentials for SCRAM. The server goes by the user of the first message, and normalises a
/// password where it can.
pub fn credentials(spec: &Sql) -> Credentials {
    let password = spec.password.expose();
    Credentials::new(
        Hash::Sha256,
        "",
        &stringprep::saslprep(password).unwrap_or(password.into()),
    )
}

impl Connection {
    pub fn over(stream: Box<dyn Stream>) -> Self {
        Self(Wire::new(stream))
    }

    pub(super) async fn open(
        mut stream: TcpStream,
        spec: &Sql,
        tls: Option<&tls::Client>,
        scram: &mut Credentials,
        attempt: &mut Attempt,
    ) -> Result<Self, Error> {
        if tls.is_some() {
            let mut request = BytesMut::new();
            frontend::ssl_request(&mut request);
            wire::send(&mut stream, &request).await?;
            if wire::receive(&mut stream, 1).await? != b"S" {
                return Err(Error::broken("the server does not offer TLS"));
            }
        }
        let mut connection = Self::over(tls::secure(tls, stream, attempt).await?);

        attempt.doing = "logging in";
        let parameters = [
            ("user", spec.user.as_str()),
            ("database", spec.database.as_ref().unwrap_or(&spec.user)),
            ("application_name", "felis"),
            ("client_encoding", "UTF8"),
        ];
        connection
            .send(|bytes| frontend::startup_message(parameters, bytes))
            .await?;
        connection.log_in(spec, scram, &attempt.stopwatch).await?;
        Ok(connection)
    }

    pub async fn log_in(
        &mut self,
        spec: &Sql,
        scram: &mut Credentials,
        stopwatch: &Stopwatch,
    ) -> Result<(), Error> {
        let password = spec.password.expose().as_bytes();
        loop {
            match self.receive().await? {
                Message::ReadyForQuery(_) => return Ok(()),
                Message::AuthenticationOk | Message::BackendKeyData(_) => {}
                Message::AuthenticationCleartextPassword => {
                    self.send(|bytes| frontend::password_message(password, bytes))
                        .await?;
                }
                Message::AuthenticationMd5Password(body) => {
                    let hash = md5_hash(spec.user.as_bytes(), password, body.salt());
                    self.send(|bytes| frontend::password_message(hash.as_bytes(), bytes))
                        .await?;
                }
                Message::AuthenticationSasl(body)
                    if body
                        .mechanisms()
                        .any(|name| Ok(name == SCRAM))
                        .unwrap_or(false) =>
                {
                    self.prove(scram, stopwatch).await?;
                }
                _ => {
                    return Err(Error::broken(
                        "the server wants a way of logging in other than a password",
                    ));
                }
            }
        }
    }

    async fn prove(&mut self, scram: &mut Credentials, stopwatch: &Stopwatch) -> Result<(), Error> {
        let exchange = scram.begin()?;
        let first = exchange.first_message();
        self.send(|bytes| frontend::sasl_initial_response(SCRAM, first.as_bytes(), bytes))
            .await?;
        let Message::AuthenticationSaslContinue(challenge) = self.receive().await? else {
            return Err(malformed(()));
        };

        let proof = scram.prove(&exchange, challenge.data(), stopwatch).await?;
        self.send(|bytes| frontend::sasl_response(proof.message.as_bytes(), bytes))
            .await?;
        let Message::AuthenticationSaslFinal(reply) = self.receive().await? else {
            return Err(malformed(()));
        };
        Ok(proof.verify(reply.data())?)
    }

    pub async fn query(&mut self, statement: &str, rows: &mut Rows) -> Result<(), Error> {
        self.send(|bytes| frontend::query(statement, bytes)).await?;
        let mut refusal = None;
        loop {
            match self.receive().await {
                Ok(Message::ReadyForQuery(_)) => return refusal.map_or(Ok(()), Err),
                Ok(Message::RowDescription(body)) => {
                    rows.set_columns(columns(&body).map_err(malformed)?);
                }
                Ok(Message::DataRow(body)) => rows.push(&values(&body).map_err(malformed)?),
                Ok(Message::CommandComplete(_) | Message::EmptyQueryResponse) => {}
                Ok(_) => return Err(Error::broken("a check cannot use COPY")),
                Err(refused @ Error::Refused(_)) => refusal = Some(refused),
                Err(broken) => return Err(broken),
            }
        }
    }

    /// Sends Terminate, so that the server logs no lost connection.
    pub(super) async fn close(mut self) {
        let terminate = |bytes: &mut BytesMut| {
            frontend::terminate(bytes);
            Ok(())
        };
        self.send(terminate).await.ok();
    }

    async fn send(
        &mut self,
        encode: impl FnOnce(&mut BytesMut) -> io::Result<()>,
    ) -> Result<(), Error> {
        let mut bytes = BytesMut::new();
        encode(&mut bytes).map_err(|error| Error::broken(error.to_string()))?;
        wire::send(&mut self.0, &bytes).await
    }

    /// The next message, passing over those that may come at any time.
    async fn receive(&mut self) -> Result<Message, Error> {
        loop {
            let mut bytes = BytesMut::from(&*wire::receive(&mut self.0, 5).await?);
            let header = Header::parse(&bytes)
                .ok()
                .flatten()
                .ok_or(())
                .map_err(malformed)?;
            let length = usize::try_from(header.len() - 4).map_err(malformed)?;
            bytes.extend(wire::receive(&mut self.0, length).await?);
            match Message::parse(&mut bytes).map_err(malformed)? {
                Some(
                    Message::NoticeResponse(_)
                    | Message::NotificationResponse(_)
                    | Message::ParameterStatus(_),
                ) => {}
                Some(Message::ErrorResponse(body)) => return Err(explain(&body)),
                Some(message) => return Ok(message),
                None => return Err(malformed(())),
            }
        }
    }
}

fn explain(body: &ErrorResponseBody) -> Error {
    let field = |kind| {
        let found = body.fields().find(|field| Ok(field.type_() == kind));
        let text = found
            .ok()
            .flatten()
            .map(|field| String::from_utf8_lossy(field.value_bytes()).into_owned());
        text.unwrap_or_default()
    };
    let detail = format!("{} ({})", field(b'M'), field(b'C'));
    // After anything worse than an error, the server hangs up.
    if field(b'V') == "ERROR" {
        Error::Refused(detail)
    } else {
        Error::broken(detail)
    }
}

fn columns(body: &RowDescriptionBody) -> io::Result<Vec<Column>> {
    const BOOLEAN: u32 = 16;
    // int8, int2, int4, oid, float4, float8 and numeric.
    const NUMBERS: [u32; 7] = [20, 21, 23, 26, 700, 701, 1700];
    let columns = body.fields().map(|field| {
        let kind = match field.type_oid() {
            BOOLEAN => Kind::Boolean,
            oid if NUMBERS.contains(&oid) => Kind::Number,
            _ => Kind::Text,
        };
        Ok(Column {
            name: field.name().into(),
            kind,
        })
    });
    columns.collect()
}

fn values(body: &DataRowBody) -> io::Result<Vec<Option<&[u8]>>> {
    let values = body
        .ranges()
        .map(|range| Ok(range.and_then(|range| body.buffer().get(range))));
    values.collect()
}
