//! What every route has at hand, and how it says no.

use std::{net::IpAddr, sync::Arc};

use axum::{
    Json,
    extract::State,
    response::{IntoResponse, Response},
};
use http::{StatusCode, header};
use tokio::sync::{Semaphore, mpsc};

use crate::{
    api::{command::ApiCommand, large_replies::LargeReplies},
    config::Api,
    dataplane::site::RpcClient,
    status::{StatusStore, view},
    text::one_line,
};

pub struct App {
    pub store: Arc<StatusStore>,
    pub api: Api,
    pub commands: mpsc::Sender<ApiCommand>,
    /// A queue for each kind of reply, so that readers of one never hold up another.
    pub metrics_replies: LargeReplies,
    pub json_replies: LargeReplies,
    pub urgent_replies: LargeReplies,
    pub site_views: Arc<Semaphore>,
}

impl App {
    /// The site, this node's address in it, and the way to ask the others. It fails unless this node
    /// takes part.
    pub fn site(&self) -> Result<(view::Site, IpAddr, &RpcClient), ApiError> {
        let Some((site, feed)) = self.store.site().zip(self.store.inputs.site.as_ref()) else {
            let error = "this node has no `site` in its file";
            return Err(ApiError::new(StatusCode::NOT_FOUND, error));
        };
        let Some(own) = site.address else {
            let problem = site.problem.unwrap_or("felis is starting".into());
            return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, problem));
        };
        Ok((site, own, &feed.rpc))
    }
}

pub type AppState = State<Arc<App>>;

pub struct ApiError {
    status: StatusCode,
    error: String,
}

impl ApiError {
    pub fn new(status: StatusCode, error: impl Into<String>) -> Self {
        Self {
            status,
            error: error.into(),
        }
    }

    pub fn bad_request(error: &str) -> Self {
        Self::new(StatusCode::BAD_REQUEST, one_line(error))
    }

    pub fn no_such_vip(name: &str) -> Self {
        let error = format!("there is no VIP named `{}`", one_line(name));
        Self::new(StatusCode::NOT_FOUND, error)
    }

    pub fn stopping() -> Self {
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "felis is stopping, or has just been replaced",
        )
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let Self { status, error } = self;
        let challenge =
            (status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (status, challenge, Json(view::Error { error })).into_response()
    }
}
