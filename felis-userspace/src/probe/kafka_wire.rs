//! The four Kafka messages that a check needs, in versions from before the flexible encoding.

use bytes::{Buf, BufMut};

#[derive(Clone, Copy)]
pub enum Request<'a> {
    ApiVersions,
    /// Version 4, which can ask about a topic without creating it.
    Metadata {
        topic: Option<&'a str>,
    },
    /// Version 1, which would create a topic that it names, and so asks for all topics or none.
    OldMetadata {
        all_topics: bool,
    },
    SaslHandshake {
        mechanism: &'a str,
    },
    SaslAuthenticate {
        message: &'a [u8],
    },
}

const METADATA: i16 = 3;
const METADATA_VERSION: i16 = 4;

impl Request<'_> {
    /// The request's bytes, with its length in front.
    pub fn encode(self, id: i32, client: &str) -> Vec<u8> {
        let mut body = Vec::new();
        let (key, version) = match self {
            Self::ApiVersions => (18, 0),
            Self::Metadata { topic } => {
                body.put_i32(topic.is_some().into());
                if let Some(topic) = topic {
                    put_string(&mut body, topic);
                }
                let may_create_topic = false;
                body.put_u8(may_create_topic.into());
                (METADATA, METADATA_VERSION)
            }
            Self::OldMetadata { all_topics } => {
                body.put_i32(if all_topics { -1 } else { 0 });
                (METADATA, 1)
            }
            Self::SaslHandshake { mechanism } => {
                put_string(&mut body, mechanism);
                (17, 1)
            }
            Self::SaslAuthenticate { message } => {
                body = with_length(message);
                (36, 0)
            }
        };

        let mut message = Vec::new();
        message.put_i16(key);
        message.put_i16(version);
        message.put_i32(id);
        put_string(&mut message, client);
        message.extend(body);
        with_length(&message)
    }
}

/// Appends a string, which the file's limits keep short enough.
fn put_string(bytes: &mut Vec<u8>, text: &str) {
    bytes.put_i16(text.len().try_into().unwrap_or(i16::MAX));
    bytes.put_slice(text.as_bytes());
}

fn with_length(bytes: &[u8]) -> Vec<u8> {
    let length = i32::try_from(bytes.len()).unwrap_or(i32::MAX);
    [&length.to_be_bytes(), bytes].concat()
}

pub struct Versions {
    pub error: i16,
    pub has_metadata_version: bool,
}

pub struct Handshake {
    pub error: i16,
    pub mechanisms: Vec<String>,
}

pub struct Authentication {
    pub error: i16,
    pub explanation: String,
    pub message: Vec<u8>,
}

pub struct Metadata {
    pub brokers: usize,
    pub topics: Vec<Topic>,
}

pub struct Topic {
    pub error: i16,
    pub name: String,
    pub partitions: Vec<Partition>,
}

pub struct Partition {
    pub index: i32,
    pub has_leader: bool,
}

/// The body of a response. Each method gives `None` if that ends too soon.
pub struct Response<'a>(pub &'a [u8]);

impl<'a> Response<'a> {
    pub fn versions(mut self) -> Option<Versions> {
        let error = self.i16()?;
        let ranges = self.array(|api| Some((api.i16()?, api.i16()?..=api.i16()?)))?;
        Some(Versions {
            error,
            has_metadata_version: ranges
                .iter()
                .any(|(key, range)| *key == METADATA && range.contains(&METADATA_VERSION)),
        })
    }

    pub fn handshake(mut self) -> Option<Handshake> {
        Some(Handshake {
            error: self.i16()?,
            mechanisms: self.array(Self::string)?,
        })
    }

    pub fn authentication(mut self) -> Option<Authentication> {
        let error = self.i16()?;
        let explanation = self.string()?;
        let length = self.i32()?;
        Some(Authentication {
            error,
            explanation,
            message: self.take(length)?.to_vec(),
        })
    }

    pub fn metadata(mut self, is_old: bool) -> Option<Metadata> {
        if !is_old {
            let _throttle_time = self.i32()?;
        }
        let brokers = self.array(Self::skip_broker)?.len();
        if !is_old {
            let _cluster = self.string()?;
        }
        let _controller = self.i32()?;
        let topics = self.array(Self::topic)?;
        Some(Metadata { brokers, topics })
    }

    fn skip_broker(&mut self) -> Option<()> {
        let _id = self.i32()?;
        let _host = self.string()?;
        let _port = self.i32()?;
        let _rack = self.string()?;
        Some(())
    }

    fn topic(&mut self) -> Option<Topic> {
        let error = self.i16()?;
        let name = self.string()?;
        let _is_internal = self.take(1)?;
        let partitions = self.array(Self::partition)?;
        Some(Topic {
            error,
            name,
            partitions,
        })
    }

    fn partition(&mut self) -> Option<Partition> {
        // A partition that lacks only a replica has an error too, and still serves.
        let _error = self.i16()?;
        let index = self.i32()?;
        let leader = self.i32()?;
        let _replicas = self.array(Self::i32)?;
        let _in_sync = self.array(Self::i32)?;
        Some(Partition {
            index,
            has_leader: leader >= 0,
        })
    }

    fn i16(&mut self) -> Option<i16> {
        self.0.try_get_i16().ok()
    }

    fn i32(&mut self) -> Option<i32> {
        self.0.try_get_i32().ok()
    }

    /// Takes `length` bytes. A negative length is null, which reads as empty.
    fn take(&mut self, length: i32) -> Option<&'a [u8]> {
        self.0.split_off(..length.try_into().unwrap_or(0))
    }

    fn string(&mut self) -> Option<String> {
        let length = self.i16()?;
        Some(String::from_utf8_lossy(self.take(length.into())?).into())
    }

    /// Reads an array. It takes memory for the items that are there, whatever the count says.
    fn array<T>(&mut self, mut item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.i32()?).map(|_| item(self)).collect()
    }
}

pub fn error_name(code: i16) -> String {
    match code {
        3 => "UNKNOWN_TOPIC_OR_PARTITION".into(),
        5 => "LEADER_NOT_AVAILABLE".into(),
        17 => "INVALID_TOPIC_EXCEPTION".into(),
        29 => "TOPIC_AUTHORIZATION_FAILED".into(),
        33 => "UNSUPPORTED_SASL_MECHANISM".into(),
        34 => "ILLEGAL_SASL_STATE".into(),
        35 => "UNSUPPORTED_VERSION".into(),
        58 => "SASL_AUTHENTICATION_FAILED".into(),
        _ => format!("error {code}"),
    }
}
