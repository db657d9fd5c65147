//! Just enough of an HTTP client to say exactly what goes on the wire.

use std::{
    io::{self, Read, Write},
    net::TcpStream,
};

use crate::{Host, TIMEOUT};

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub body: String,
}

impl Reply {
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

/// Sends a request, which is a method and a path. Each header is a whole line.
pub fn request(
    from: &Host,
    server: &str,
    request: &str,
    headers: &[&str],
    body: &str,
) -> io::Result<Reply> {
    let mut stream = from.enter(|| TcpStream::connect(server))?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    let host = format!("Host: {server}");
    let host = headers
        .iter()
        .all(|line| !line.starts_with("Host:"))
        .then_some(host.as_str());
    let headers: String = headers
        .iter()
        .copied()
        .chain(host)
        .flat_map(|line| [line, "\r\n"])
        .collect();
    let length = body.len();
    stream.write_all(
        format!(
            "{request} HTTP/1.1\r\n{headers}Connection: close\r\nContent-Length: {length}\r\n\r\n\
             {body}"
        )
        .as_bytes(),
    )?;

    let mut reply = Vec::new();
    let mut chunk = vec![0; 1 << 16];
    let mut expected = None;
    while expected.is_none_or(|length| reply.len() < length) {
        let count = stream.read(&mut chunk)?;
        reply.extend(&chunk[..count]);
        expected = if count == 0 {
            Some(0)
        } else {
            expected.or_else(|| whole_length(&reply))
        };
    }
    let reply = String::from_utf8_lossy(&reply);
    let (head, body) = reply
        .split_once("\r\n\r\n")
        .ok_or(io::ErrorKind::UnexpectedEof)?;
    let status = head
        .split(' ')
        .nth(1)
        .and_then(|status| status.parse().ok())
        .ok_or(io::ErrorKind::InvalidData)?;
    let chunks = || body.split("\r\n").skip(1).step_by(2).collect();
    Ok(Reply {
        status,
        body: if head.contains("chunked") {
            chunks()
        } else {
            body.to_owned()
        },
    })
}

fn whole_length(reply: &[u8]) -> Option<usize> {
    let head = reply.windows(4).position(|end| end == b"\r\n\r\n")? + 4;
    let text = String::from_utf8_lossy(&reply[..head]).to_lowercase();
    Some(
        head + text.lines().find_map(|line| {
            line.strip_prefix("content-length:")?
                .trim()
                .parse::<usize>()
                .ok()
        })?,
    )
}
