//! Messages between two processes in one network namespace.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::Instant,
};

use nix::sys::socket::{UnixCredentials, getsockopt, sockopt};
use serde::Serialize;
use socket2::{Domain, SockAddr, SockRef, Socket, Type};

use super::{descriptors, memory_file::MemoryFile};

pub struct Channel(Socket);

pub struct Received {
    pub body: MemoryFile,
    pub fds: Vec<OwnedFd>,
}

/// A socket, and the abstract address `name`. An abstract address leaves no file behind, and has no
/// owner: each end must ask who the other is.
fn socket_for(name: &str) -> io::Result<(Socket, SockAddr)> {
    let socket = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
    Ok((socket, SockAddr::unix(format!("\0{name}"))?))
}

impl From<OwnedFd> for Channel {
    fn from(accepted: OwnedFd) -> Self {
        Self(accepted.into())
    }
}

impl Channel {
    pub fn listen(name: &str) -> io::Result<OwnedFd> {
        let (socket, address) = socket_for(name)?;
        socket.bind(&address)?;
        socket.listen(128)?;
        Ok(socket.into())
    }

    /// Accepts a connection, without waiting.
    pub fn accept(listener: &OwnedFd) -> io::Result<Self> {
        Ok(Self(SockRef::from(listener).accept()?.0))
    }

    /// Connects. `None` if nobody listens under that name.
    pub fn connect(name: &str) -> io::Result<Option<Self>> {
        let (socket, address) = socket_for(name)?;
        match socket.connect(&address) {
            Ok(()) => Ok(Some(Self(socket))),
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The credentials of the process that connected, or of the one that began to listen.
    pub fn peer(&self) -> io::Result<UnixCredentials> {
        Ok(getsockopt(&self.0, sockopt::PeerCredentials)?)
    }

    /// Sends a message with descriptors, without waiting.
    pub fn send(&self, body: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
        let body = MemoryFile::of(body)?;
        descriptors::send(&self.0, &[fds, &[body.as_fd()]].concat())
    }

    /// Waits for a message. Fails with `TimedOut`, or with `UnexpectedEof` if the other end has
    /// gone.
    pub fn receive(&self, deadline: Instant) -> io::Result<Received> {
        loop {
            match descriptors::receive(&self.0) {
                Ok(fds) => {
                    let mut fds = fds.unwrap_or_default();
                    let body = fds.pop().ok_or(io::ErrorKind::UnexpectedEof)?.into();
                    return Ok(Received { body, fds });
                }
                // What it sent before it went can still be read.
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => continue,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }

            if Instant::now() >= deadline {
                return Err(io::ErrorKind::TimedOut.into());
            }
            self.wait(deadline);
        }
    }

    /// Waits until there is something to receive, or the other end has gone. Returns false at the
    /// deadline.
    pub fn wait(&self, deadline: Instant) -> bool {
        descriptors::wait_until_readable(self.0.as_fd(), deadline)
    }
}
