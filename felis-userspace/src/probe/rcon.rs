//! `rcon`: a Source RCON login, and perhaps a command, succeed.

use std::sync::Arc;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{
    cache::BuildCache,
    error::{ProbeError, failed},
    prober::{Attempt, Built, Prober, Probing},
    resolve,
};
use crate::config::{Rcon, limits};

const RESPONSE: i32 = 0;
/// The type of a command, and of the reply to a login: the protocol uses one number for both.
const COMMAND: i32 = 2;
const LOGIN_RESPONSE: i32 = 2;
const LOGIN: i32 = 3;
/// A packet's bytes beside its body: the ID, the type and two NULs.
const OVERHEAD: usize = 10;
/// The length from which more may follow. Servers cut a long reply into packets of about 4,096
/// bytes, and do not mark the last.
const FULL_PACKET: usize = 4000;

#[derive(Debug, PartialEq, Eq)]
pub struct Packet {
    pub id: i32,
    pub kind: i32,
    pub body: Vec<u8>,
}

impl Packet {
    pub fn encode(&self) -> Vec<u8> {
        let size = i32::try_from(self.body.len() + OVERHEAD).unwrap_or(i32::MAX);
        [
            [size, self.id, self.kind]
                .map(i32::to_le_bytes)
                .as_flattened(),
            &self.body,
            &[0, 0],
        ]
        .concat()
    }

    /// Takes the first packet off `bytes`, if all of it is there.
    pub fn decode(bytes: &mut &[u8]) -> Result<Option<Self>, &'static str> {
        let Some((size, rest)) = bytes.split_first_chunk() else {
            return Ok(None);
        };
        let size = u32::from_le_bytes(*size) as usize;
        if !(OVERHEAD..=limits::REPLY_BYTES).contains(&size) {
            return Err("the reply is not RCON");
        }

        let Some((packet, rest)) = rest.split_at_checked(size) else {
            return Ok(None);
        };
        let ([id, kind, ..], _) = packet.as_chunks() else {
            return Ok(None);
        };
        let id = i32::from_le_bytes(*id);
        let kind = i32::from_le_bytes(*kind);
        let body = &packet[8..size - 2];
        *bytes = rest;
        Ok(Some(Self {
            id,
            kind,
            body: body.to_vec(),
        }))
    }
}

pub(super) fn build(spec: Arc<Rcon>, _: &mut BuildCache) -> Built {
    Ok(Box::new(spec))
}

impl Prober for Arc<Rcon> {
    fn probe<'a>(&'a mut self, attempt: &'a mut Attempt) -> Probing<'a> {
        Box::pin(async {
            let mut connection = RconConnection {
                stream: resolve::connect(&self.server, attempt).await?,
                received: Vec::new(),
                used: 0,
            };
            attempt.doing = "logging in";
            connection.send(1, LOGIN, self.password.expose()).await?;
            if connection.receive(LOGIN_RESPONSE).await?.id != 1 {
                return failed("the server refused the password");
            }
            let Some(command) = &self.command else {
                return Ok("logged in".into());
            };
            attempt.doing = "waiting for the command's reply";
            connection.send(2, COMMAND, command.expose()).await?;
            let mut reply = Vec::new();
            loop {
                let packet = connection.receive(RESPONSE).await?;
                if packet.id != 2 {
                    continue;
                }
                reply.extend(&packet.body);
                if self
                    .regex
                    .as_ref()
                    .is_none_or(|regex| regex.is_match(&reply))
                {
                    return Ok("the command was answered".into());
                } else if packet.body.len() < FULL_PACKET {
                    return failed(format!(
                        "the reply does not match `response_regex`: {}",
                        String::from_utf8_lossy(&reply)
                    ));
                }
            }
        })
    }
}

struct RconConnection {
    stream: TcpStream,
    received: Vec<u8>,
    used: usize,
}

impl RconConnection {
    async fn send(&mut self, id: i32, kind: i32, body: &str) -> Result<(), ProbeError> {
        let packet = Packet {
            id,
            kind,
            body: body.into(),
        };
        let sent = self.stream.write_all(&packet.encode()).await;
        sent.map_err(|error| ProbeError::io("send", &error))
    }

    /// The next packet of this kind. Source servers send an empty response before the login's.
    async fn receive(&mut self, kind: i32) -> Result<Packet, ProbeError> {
        loop {
            let mut rest = &self.received[self.used..];
            let packet = Packet::decode(&mut rest).or_else(failed)?;
            self.used = self.received.len() - rest.len();
            match packet {
                Some(packet) if packet.kind == kind => return Ok(packet),
                Some(_) => {}
                None if self.received.len() > limits::REPLY_BYTES => {
                    return failed("the reply is past the limit of 1 MiB");
                }
                None => {
                    self.received.reserve(8 << 10);
                    let read = self.stream.read_buf(&mut self.received).await;
                    if read.map_err(|error| ProbeError::io("receive", &error))? == 0 {
                        return failed("the server closed the connection");
                    }
                }
            }
        }
    }
}
