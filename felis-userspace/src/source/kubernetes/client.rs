//! Reaching the API server.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};

use crate::host::tls_error::root_cause;
use crate::text::one_line;

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// Makes a client. This only reads files, and so succeeds while the server is down.
pub async fn connect(kubeconfig: Option<&Path>) -> Result<Client> {
    let file = match kubeconfig {
        Some(path) => Some(Kubeconfig::read_from(path).context("kubernetes.kubeconfig")?),
        None => Kubeconfig::from_env().context("KUBECONFIG")?,
    };
    let mut config = match file {
        Some(file) => Config::from_custom_kubeconfig(file, &KubeConfigOptions::default())
            .await
            .context("cannot use the kubeconfig")?,
        None => Config::incluster().context(
            "this is no pod with a service account; set `kubernetes.kubeconfig` or KUBECONFIG",
        )?,
    };
    config.connect_timeout = Some(REQUEST_TIMEOUT);
    // Each caller knows best whether to try again, and when.
    config.default_retry = false;
    Client::try_from(config).context("cannot use the cluster's credentials")
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct RequestError {
    /// The HTTP status. `None` without an answer, when a write may yet have been made.
    pub status: Option<u16>,
    pub is_timeout: bool,
    message: String,
}

impl RequestError {
    pub const NOT_FOUND: Option<u16> = Some(404);
    pub const CONFLICT: Option<u16> = Some(409);
    pub const GONE: Option<u16> = Some(410);

    /// Whether the same request would get the same answer.
    pub fn is_final(&self) -> bool {
        matches!(self.status, Some(400 | 403..=422))
    }
}

impl From<kube::Error> for RequestError {
    fn from(error: kube::Error) -> Self {
        if let kube::Error::Api(status) = error {
            return Self {
                status: Some(status.code),
                is_timeout: false,
                message: one_line(&status.message),
            };
        }
        Self {
            status: None,
            is_timeout: false,
            message: one_line(&root_cause(&error)),
        }
    }
}

pub async fn answer_to<T>(
    request: impl Future<Output = kube::Result<T>>,
    timeout: Duration,
) -> Result<T, RequestError> {
    match tokio::time::timeout(timeout, request).await {
        Ok(answer) => Ok(answer?),
        Err(_) => Err(RequestError {
            status: None,
            is_timeout: true,
            message: "the API server does not answer".into(),
        }),
    }
}
