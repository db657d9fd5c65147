//! A TLS stream whose errors are in plain words.
//!
//! In TLS 1.3 a server refuses a client's certificate after the handshake, so any read may bring an
//! alert. HTTP/2 keeps only the text of such an error, so it cannot be explained later.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::host::tls_error::{self, TlsSetting};

/// The name by which the user knows a setting, if this client has it.
pub type KeyNames = fn(TlsSetting) -> Option<&'static str>;

pub fn plain_text(error: &rustls::Error, keys: KeyNames) -> String {
    let (text, setting) = tls_error::describe(error);
    match setting.and_then(keys) {
        Some(key) => format!("{text}; see `{key}`"),
        None => text,
    }
}

pub fn plain_error(error: io::Error, keys: KeyNames) -> io::Error {
    match tls_error::inside(&error) {
        Some(inner) => io::Error::new(error.kind(), plain_text(inner, keys)),
        None => error,
    }
}

pub struct PlainErrorStream<S> {
    pub stream: S,
    pub keys: KeyNames,
}

impl<S: AsyncRead + Unpin> AsyncRead for PlainErrorStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.stream).poll_read(context, buffer);
        read.map_err(|error| plain_error(error, self.keys))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for PlainErrorStream<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
