//! A connection to a database, as far as the two protocols are alike.

use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};

use crate::{
    config::limits,
    probe::{error::ProbeError, tls::Stream},
};

#[derive(Debug)]
pub enum Error {
    /// The server has said no, and the connection is as good as before.
    Refused(String),
    Broken(ProbeError),
}

impl Error {
    pub fn broken(detail: impl Into<String>) -> Self {
        Self::Broken(ProbeError::Failed(detail.into()))
    }

    /// This fault as a probe's error, with what was being done in front.
    pub fn during(self, action: &str) -> ProbeError {
        match self {
            Self::Refused(detail) | Self::Broken(ProbeError::Failed(detail)) => {
                ProbeError::Failed(format!("{action}: {detail}"))
            }
            Self::Broken(other) => other,
        }
    }
}

impl From<ProbeError> for Error {
    fn from(error: ProbeError) -> Self {
        Self::Broken(error)
    }
}

pub async fn send(stream: &mut impl Stream, bytes: &[u8]) -> Result<(), Error> {
    let sent = async {
        stream.write_all(bytes).await?;
        stream.flush().await
    };
    Ok(sent.await.map_err(|error| ProbeError::io("send", &error))?)
}

pub async fn receive(stream: &mut impl Stream, length: usize) -> Result<Vec<u8>, Error> {
    if length > limits::REPLY_BYTES {
        return Err(Error::broken(
            "a message is past the limit of 1 MiB, or is of another protocol",
        ));
    }
    let mut bytes = vec![0; length];
    let read = stream.read_exact(&mut bytes).await;
    read.map_err(|error| ProbeError::io("receive", &error))?;
    Ok(bytes)
}

/// The connection. It is buffered only after any TLS has begun, so that no plain text can slip into
/// it.
pub type Wire = BufReader<Box<dyn Stream>>;
