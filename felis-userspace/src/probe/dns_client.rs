//! One DNS question and its answer.

use std::{fmt::Display, net::SocketAddr};

use hickory_proto::{
    op::{Header, Message, MessageType, OpCode, Query, ResponseCode},
    serialize::binary::BinDecodable,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    error::{ProbeError, failed},
    net,
    prober::Attempt,
    tls::Stream,
};

pub struct Question {
    request: Message,
    bytes: Vec<u8>,
}

impl Question {
    pub fn new(query: &Query, recursion_desired: bool) -> Result<Self, ProbeError> {
        let mut request = Message::new(fastrand::u16(..), MessageType::Query, OpCode::Query);
        request.metadata.recursion_desired = recursion_desired;
        request.add_query(query.clone());
        let bytes = request
            .to_vec()
            .or_else(|error| failed(format!("cannot ask for {}: {error}", query.name())))?;
        Ok(Self { request, bytes })
    }

    /// Asks over UDP and, if the reply is truncated, over TCP. A datagram that does not answer this
    /// very question is passed over (RFC 5452, section 9.1).
    pub async fn ask(
        &self,
        server: SocketAddr,
        attempt: &mut Attempt,
    ) -> Result<Message, ProbeError> {
        let broken = |error| ProbeError::io(format_args!("query {server}"), &error);
        let (socket, _) = net::datagrams(server, attempt)?;
        socket.send(&self.bytes).await.map_err(broken)?;
        // Without EDNS a server may send 512 bytes; some send more.
        let mut datagram = Vec::with_capacity(4096);
        loop {
            datagram.clear();
            let received = socket.recv_buf(&mut datagram).await;
            attempt.note_any_answer(&received);
            received.map_err(broken)?;
            // A truncated reply may end in the middle of a record.
            let header = Header::from_bytes(&datagram).ok();
            if header.is_some_and(|header| {
                header.metadata.id == self.request.metadata.id && header.metadata.truncation
            }) {
                drop(socket);
                let stream = Box::pin(net::connect_to(server, attempt)).await?;
                return Box::pin(self.ask_over(stream, server, attempt)).await;
            } else if let Some(reply) = answer_to(&self.request, &datagram) {
                return Ok(reply);
            }
        }
    }

    pub async fn ask_over(
        &self,
        mut stream: impl Stream,
        server: impl Display,
        attempt: &mut Attempt,
    ) -> Result<Message, ProbeError> {
        attempt.doing = "waiting for a reply over TCP";
        let reply = async {
            let [.., high, low] = self.bytes.len().to_be_bytes();
            stream
                .write_all(&[&[high, low], &self.bytes[..]].concat())
                .await?;
            stream.flush().await?;
            let mut reply = vec![0; stream.read_u16().await?.into()];
            stream.read_exact(&mut reply).await.map(|_| reply)
        };
        let reply = reply
            .await
            .map_err(|error| ProbeError::io(format_args!("query {server} over TCP"), &error))?;
        answer_to(&self.request, &reply).map_or_else(
            || failed("the reply over TCP does not answer the question"),
            Ok,
        )
    }
}

/// The reply in `bytes`, if it is one to `request`.
pub fn answer_to(request: &Message, bytes: &[u8]) -> Option<Message> {
    Message::from_vec(bytes).ok().filter(|reply| {
        // A refusal need not repeat the question.
        let is_bare_error =
            reply.queries.is_empty() && reply.metadata.response_code != ResponseCode::NoError;
        reply.metadata.id == request.metadata.id
            && reply.metadata.message_type == MessageType::Response
            && (reply.queries == request.queries || is_bare_error)
    })
}
