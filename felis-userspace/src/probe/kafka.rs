//! `kafka`: the broker knows enough brokers, and a leader for every partition of the topic.

use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    cache::BuildCache,
    dialer::Dialer,
    error::{Detail, ProbeError, failed},
    kafka_wire::{Metadata, Request, Response, error_name},
    prober::{Attempt, Built, Prober, Probing, Weight},
    scram::{Credentials, Hash},
    tls::{self, Stream},
};
use crate::{
    config::{self, Sasl, SaslMechanism, limits},
    text::{count, some_of},
};

const NOT_KAFKA: &str = "the reply is not Kafka's; see whether this port needs `tls`";
/// The delay is the broker's `connection.failed.authentication.delay.ms`, whose default is also
/// that of a check's timeout.
const REFUSALS_ARE_LATE: &str = "the user or the password may be wrong, since Kafka delays a \
                                 refusal by 100ms or more. A longer `timeout` would show it";

struct Kafka {
    spec: Arc<config::Kafka>,
    tls: Option<tls::Client>,
    scram: Option<Credentials>,
}

pub(super) fn build(spec: Arc<config::Kafka>, cache: &mut BuildCache) -> Built {
    let tls = cache.tls.client(spec.tls.as_ref(), None)?;
    let scram = spec.sasl.as_ref().and_then(|sasl| {
        let hash = match sasl.mechanism {
            SaslMechanism::Plain => return None,
            SaslMechanism::ScramSha256 => Hash::Sha256,
            SaslMechanism::ScramSha512 => Hash::Sha512,
        };
        Some(Credentials::new(hash, &sasl.user, sasl.password.expose()))
    });
    Ok(Box::new(Kafka { spec, tls, scram }))
}

impl Prober for Kafka {
    fn probe<'a>(&'a mut self, attempt: &'a mut Attempt) -> Probing<'a> {
        Box::pin(self.query(attempt))
    }

    fn weight(&self) -> Weight {
        Weight::with_tls(self.tls.is_some())
    }
}

impl Kafka {
    async fn query(&mut self, attempt: &mut Attempt) -> Result<Detail, ProbeError> {
        let spec = &*self.spec;
        let dialer = Dialer {
            server: &spec.server,
            proxy_protocol: None,
            tls: self.tls.as_ref(),
            is_http2: false,
        };
        let mut broker = Broker {
            stream: dialer.open(attempt).await?,
            client: &spec.client_id,
            last_id: 0,
        };

        attempt.doing = "asking for the broker's versions";
        let versions = broker
            .call(Request::ApiVersions, attempt, |body| {
                Response(body).versions()
            })
            .await?;
        if versions.error != 0 {
            return failed(format!(
                "the broker will not say its versions: {}",
                error_name(versions.error)
            ));
        }
        if let Some(sasl) = &spec.sasl {
            attempt.doing = "logging in";
            attempt.so_far = Some(REFUSALS_ARE_LATE.into());
            broker.log_in(sasl, self.scram.as_mut(), attempt).await?;
            attempt.so_far = None;
        }

        attempt.doing = "asking for metadata";
        let topic = spec.topic.as_deref();
        let is_old = !versions.has_metadata_version;
        let request = if is_old {
            Request::OldMetadata {
                all_topics: topic.is_some(),
            }
        } else {
            Request::Metadata { topic }
        };
        // A broker that wants a login hangs up on anything else.
        attempt.caveat = spec
            .sasl
            .is_none()
            .then_some("see whether this port needs `sasl`");
        let metadata = broker
            .call(request, attempt, |body| Response(body).metadata(is_old))
            .await?;
        attempt.caveat = None;
        judge(&metadata, spec)
    }
}

fn judge(metadata: &Metadata, spec: &config::Kafka) -> Result<Detail, ProbeError> {
    let brokers = count(metadata.brokers, "broker");
    if metadata.brokers < spec.min_brokers {
        return failed(format!("{brokers}, expected at least {}", spec.min_brokers));
    }
    let Some(name) = &spec.topic else {
        return Ok(brokers.into());
    };

    let topic = match metadata.topics.iter().find(|topic| topic.name == *name) {
        None => return failed(format!("topic {name} does not exist")),
        Some(topic) if topic.error != 0 => {
            return failed(format!("topic {name}: {}", error_name(topic.error)));
        }
        Some(topic) if topic.partitions.is_empty() => {
            return failed(format!("topic {name} has no partitions"));
        }
        Some(topic) => topic,
    };
    let partitions = count(topic.partitions.len(), "partition");
    let leaderless = topic
        .partitions
        .iter()
        .filter(|partition| !partition.has_leader);
    match some_of(leaderless.map(|partition| partition.index.to_string())).as_str() {
        "" => Ok(format!("{brokers}; topic {name} has {partitions}, each with a leader").into()),
        some => failed(format!(
            "topic {name} has {partitions}, and no leader for {some}"
        )),
    }
}

struct Broker<'a> {
    stream: Box<dyn Stream>,
    client: &'a str,
    last_id: i32,
}

impl Broker<'_> {
    async fn call<T>(
        &mut self,
        request: Request<'_>,
        attempt: &Attempt,
        read: impl FnOnce(&[u8]) -> Option<T>,
    ) -> Result<T, ProbeError> {
        let broken = |error| ProbeError::io(format_args!("finish {}", attempt.doing), &error);
        self.last_id += 1;
        let request = request.encode(self.last_id, self.client);
        self.stream.write_all(&request).await.map_err(broken)?;
        self.stream.flush().await.map_err(broken)?;

        let mut head = [[0; 4]; 2];
        self.stream
            .read_exact(head.as_flattened_mut())
            .await
            .map_err(broken)?;
        let [length, id] = head.map(i32::from_be_bytes);
        let length = usize::try_from(length)
            .ok()
            .and_then(|length| length.checked_sub(size_of_val(&id)));
        if id != self.last_id {
            return failed(NOT_KAFKA);
        }
        let mut body = match length {
            None => return failed(NOT_KAFKA),
            Some(length) if length > limits::REPLY_BYTES => {
                return failed("the reply is past the limit of 1 MiB");
            }
            Some(length) => vec![0; length],
        };
        self.stream.read_exact(&mut body).await.map_err(broken)?;
        read(&body).map_or_else(|| failed(NOT_KAFKA), Ok)
    }

    async fn log_in(
        &mut self,
        sasl: &Sasl,
        scram: Option<&mut Credentials>,
        attempt: &Attempt,
    ) -> Result<(), ProbeError> {
        let mechanism = &sasl.mechanism.as_str().to_ascii_uppercase();
        let request = Request::SaslHandshake { mechanism };
        let handshake = self
            .call(request, attempt, |body| Response(body).handshake())
            .await?;
        if handshake.error != 0 {
            let offered = some_of(&handshake.mechanisms);
            let error = error_name(handshake.error);
            return failed(format!(
                "the broker refused {mechanism} with {error}, and offers [{offered}]"
            ));
        }

        let Some(scram) = scram else {
            let message = format!("\0{}\0{}", sasl.user, sasl.password.expose());
            self.authenticate(&message, attempt).await?;
            return Ok(());
        };
        let exchange = scram.begin()?;
        let challenge = self
            .authenticate(&exchange.first_message(), attempt)
            .await?;
        let proof = scram
            .prove(&exchange, &challenge, &attempt.stopwatch)
            .await?;
        proof.verify(&self.authenticate(&proof.message, attempt).await?)
    }

    async fn authenticate(
        &mut self,
        message: &str,
        attempt: &Attempt,
    ) -> Result<Vec<u8>, ProbeError> {
        let request = Request::SaslAuthenticate {
            message: message.as_bytes(),
        };
        let reply = self
            .call(request, attempt, |body| Response(body).authentication())
            .await?;
        if reply.error != 0 {
            let error = error_name(reply.error);
            return failed(format!(
                "the broker refused the login with {error}: {}",
                reply.explanation
            ));
        }
        Ok(reply.message)
    }
}
