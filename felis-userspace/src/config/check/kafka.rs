//! The `kafka` table.

use super::{
    scope::Scope,
    tls::{Tls, table_with_tls},
};
use crate::config::{
    Endpoint, Host, Name, Secret,
    declare::{keywords, table},
    reader::Reader,
    value::{Port, Positive, Scalar},
};

keywords!(SaslMechanism {
    Plain = "plain",
    ScramSha256 = "scram-sha-256",
    ScramSha512 = "scram-sha-512",
});

table_with_tls!(KafkaTable {
    /// Where to connect. Default: the VIP.
    host: Host,
    /// Default 9092.
    port: Port,
    /// What the broker's log and quotas call this client. Default felis.
    client_id: Name,
    /// A topic that must exist, with a leader for every partition.
    topic: Topic,
    /// How many brokers the cluster must have. Default 1.
    min_brokers: Positive<usize, 10_000>,
    /// How to log in. Default: not at all.
    sasl: SaslTable,
    /// Whether to use TLS.
    tls: bool,
});

table!(
    #[derive(Clone)]
    SaslTable {
        /// plain, scram-sha-256 or scram-sha-512.
        mechanism: SaslMechanism = required,
        /// Whom to log in as.
        user: String = required,
        /// That user's password.
        password: Secret = required,
    }
);

#[derive(Clone, Debug, PartialEq)]
pub struct Kafka {
    pub server: Endpoint,
    pub tls: Option<Tls>,
    pub client_id: Name,
    pub topic: Option<String>,
    pub min_brokers: usize,
    pub sasl: Option<Sasl>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sasl {
    pub mechanism: SaslMechanism,
    pub user: String,
    pub password: Secret,
}

#[derive(Clone)]
pub(in crate::config) struct Topic(String);

impl Scalar for Topic {
    fn parse(text: &str) -> Result<Self, String> {
        let is_allowed = |c: u8| c.is_ascii_alphanumeric() || b"._-".contains(&c);
        if (1..250).contains(&text.len()) && text.bytes().all(is_allowed) {
            Ok(Self(text.into()))
        } else {
            Err("a topic has up to 249 letters, digits, dots, hyphens and underscores".into())
        }
    }

    fn schema() -> serde_json::Value {
        <Name as Scalar>::schema()
    }
}

impl KafkaTable {
    pub fn resolve(mut self, scope: &mut Scope, reader: &mut Reader) -> Option<Kafka> {
        let tls_keys = self.take_tls_keys();
        let sasl = self.sasl.value.and_then(|sasl| sasl.resolve(scope, reader));
        let server = scope.endpoint(self.host, Some(self.port.or(Positive(9092))), reader)?;
        Some(Kafka {
            tls: tls_keys.resolve(self.tls.is_on().then(|| server.host.clone()), scope, reader),
            server,
            client_id: self.client_id.or("felis".into()),
            topic: self.topic.value.map(|topic| topic.0),
            min_brokers: self.min_brokers.or(Positive(1)).0,
            sasl,
        })
    }
}

impl SaslTable {
    fn resolve(self, scope: &mut Scope, reader: &mut Reader) -> Option<Sasl> {
        scope.redact(&self.password);
        let sasl = Sasl {
            mechanism: self.mechanism.value?,
            user: self.user.value?,
            password: self.password.value?,
        };
        if sasl.user.contains('\0') || sasl.password.expose().contains('\0') {
            return reader.refuse(self.span, "a user and a password hold no NUL");
        }
        Some(sasl)
    }
}
