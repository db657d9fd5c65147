//! Reads the keys of Secrets that Services name. It needs only `get`, so it asks again now and then
//! in place of watching.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};
use tokio::{
    sync::{mpsc, watch},
    time::Instant,
};

use super::client::{REQUEST_TIMEOUT, answer_to};
use crate::config::{SecretKey, limits};

const REFRESH: Duration = Duration::from_mins(1);
const RETRY: Duration = Duration::from_secs(5);
const AT_ONCE: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WantedSecret {
    pub namespace: String,
    pub key: SecretKey,
}

pub struct SecretUpdate {
    pub secret: WantedSecret,
    pub value: Result<String, String>,
}

pub async fn read_all<Update: From<SecretUpdate>>(
    client: Client,
    mut wanted: watch::Receiver<BTreeSet<WantedSecret>>,
    updates: mpsc::Sender<Update>,
) {
    let mut due_at = BTreeMap::<WantedSecret, Instant>::new();
    while !updates.is_closed() {
        let mut due = wanted.borrow_and_update().clone();
        due_at.retain(|secret, _| due.contains(secret));
        due.retain(|secret| due_at.get(secret).is_none_or(|at| *at <= Instant::now()));

        let readings = stream::iter(due).map(|secret| read(client.clone(), secret));
        let mut readings = readings.buffer_unordered(AT_ONCE);
        while let Some((secret, value)) = readings.next().await {
            let wait = if matches!(value, Some(Ok(_))) {
                REFRESH
            } else {
                RETRY
            };
            due_at.insert(secret.clone(), Instant::now() + wait);
            if let Some(value) = value {
                updates
                    .send(SecretUpdate { secret, value }.into())
                    .await
                    .ok();
            }
        }

        let next = due_at.values().min().copied();
        let next = next.unwrap_or(Instant::now() + REFRESH);
        tokio::time::timeout_at(next, wanted.changed()).await.ok();
    }
}

/// Reads one key. `None` if the API server cannot say just now.
async fn read(
    client: Client,
    secret: WantedSecret,
) -> (WantedSecret, Option<Result<String, String>>) {
    let (name, key) = secret.key.name_and_key();
    let api = Api::<Secret>::namespaced(client, &secret.namespace);
    let value = match answer_to(api.get(name), REQUEST_TIMEOUT).await {
        Ok(found) => Some(value_of(found, key)),
        Err(error) => error.is_final().then(|| Err(error.to_string())),
    };
    (secret, value)
}

fn value_of(secret: Secret, key: &str) -> Result<String, String> {
    let bytes = secret.data.and_then(|mut data| data.remove(key));
    let bytes = bytes.ok_or("it has no such key")?.0;
    if bytes.len() > limits::SECRET_BYTES {
        return Err("past the limit of 4,096 bytes".into());
    }
    let text = String::from_utf8(bytes).map_err(|_| "it is not text")?;
    // As for `%{file:PATH}`: many a Secret is made from a file, or with echo.
    let line = text.strip_suffix("\r\n").or(text.strip_suffix('\n'));
    Ok(line.unwrap_or(&text).to_owned())
}
