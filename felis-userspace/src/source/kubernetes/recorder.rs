//! Posts Events on Services, at a bounded rate. Of those that wait, a Service has only its latest
//! of each severity.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, Mutex},
    time::Duration,
};

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
};
use tokio::{sync::Notify, time::Instant};

use super::{
    client::{REQUEST_TIMEOUT, RequestError, answer_to},
    service::Service,
};
use crate::{config::Name, sync::lock};

const INTERVAL: Duration = Duration::from_secs(1);
const BURST: u32 = 25;
const MAX_WAITING: usize = 1000;

/// An Event's type, the more urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Warning,
    Normal,
}

#[derive(Clone)]
pub struct Notice {
    pub severity: Severity,
    /// One word, such as `AllocationFailed`.
    pub reason: &'static str,
    pub message: String,
}

pub struct Recorder {
    client: Client,
    source: EventSource,
    waiting: Mutex<BTreeMap<(Severity, Name), Event>>,
    has_work: Notify,
}

impl Recorder {
    pub fn new(client: Client, component: &str, node: Option<&str>) -> Arc<Self> {
        Arc::new(Self {
            client,
            source: EventSource {
                component: Some(component.into()),
                host: node.map(Into::into),
            },
            waiting: Mutex::default(),
            has_work: Notify::new(),
        })
    }

    pub fn post(&self, name: &Name, service: &Service, notice: Notice) {
        let key = (notice.severity, name.clone());
        let mut waiting = lock(&self.waiting);
        waiting.insert(key, self.event(name, service, notice));
        if waiting.len() > MAX_WAITING {
            waiting.pop_last();
        }
        self.has_work.notify_one();
    }

    fn event(&self, name: &str, service: &Service, notice: Notice) -> Event {
        const MAX_BYTES: usize = 1024;
        let (namespace, name) = name.split_once('/').unwrap_or_default();
        let now = Timestamp::now();
        // Every node finds the same fault. Under one name, only the first of them posts it.
        let mut hasher = DefaultHasher::new();
        (&service.uid, &service.version, &notice.message).hash(&mut hasher);
        if notice.severity == Severity::Normal {
            now.hash(&mut hasher);
        }

        let mut message = notice.message;
        message.truncate(message.floor_char_boundary(MAX_BYTES));
        Event {
            metadata: ObjectMeta {
                name: Some(format!("{name}.{:016x}", hasher.finish())),
                namespace: Some(namespace.into()),
                ..ObjectMeta::default()
            },
            involved_object: ObjectReference {
                api_version: Some("v1".into()),
                kind: Some("Service".into()),
                namespace: Some(namespace.into()),
                name: Some(name.into()),
                uid: Some(service.uid.clone()),
                ..ObjectReference::default()
            },
            type_: Some(format!("{:?}", notice.severity)),
            reason: Some(notice.reason.into()),
            message: Some(message),
            source: Some(self.source.clone()),
            first_timestamp: Some(Time(now)),
            last_timestamp: Some(Time(now)),
            count: Some(1),
            ..Event::default()
        }
    }

    /// Posts the Events that wait, for ever.
    pub async fn run(self: Arc<Self>) {
        let mut paid_until = Instant::now();
        let mut was_refused = false;
        loop {
            let Some((key, event)) = self.take_oldest() else {
                self.has_work.notified().await;
                continue;
            };
            let namespace = event.metadata.namespace.as_deref().unwrap_or_default();
            let api = Api::<Event>::namespaced(self.client.clone(), namespace);
            match answer_to(api.create(&PostParams::default(), &event), REQUEST_TIMEOUT).await {
                Ok(_) => was_refused = false,
                Err(error) if error.status == RequestError::CONFLICT => {}
                Err(error) if error.is_final() => {
                    if !std::mem::replace(&mut was_refused, true) {
                        tracing::warn!("cannot post an Event: {error}");
                    }
                }
                Err(_) => {
                    lock(&self.waiting).entry(key).or_insert(event);
                    tokio::time::sleep(REQUEST_TIMEOUT).await;
                }
            }

            let now = Instant::now();
            paid_until = paid_until.max(now) + INTERVAL;
            tokio::time::sleep((paid_until - now).saturating_sub(BURST * INTERVAL)).await;
        }
    }

    fn take_oldest(&self) -> Option<((Severity, Name), Event)> {
        let mut waiting = lock(&self.waiting);
        let (key, _) = waiting
            .iter()
            .min_by_key(|((severity, _), event)| (*severity, &event.first_timestamp))?;
        let key = key.clone();
        waiting.remove_entry(&key)
    }
}
