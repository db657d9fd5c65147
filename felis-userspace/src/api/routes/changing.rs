//! The routes that give the daemon an order.

use axum::{
    Extension, Json,
    body::Bytes,
    extract::{Path, Query, State},
    response::{IntoResponse, Response},
};
use http::StatusCode;
use serde::Deserialize;
use tokio::sync::oneshot;

use super::{ApiError, App, AppState, stopping};
use crate::{
    api::{Order, access::Caller},
    config::Name,
    engine::Drain,
    status::view,
    sync::lock,
    text::one_line,
};

const REASON_LIMIT: usize = 256;

impl App {
    async fn order<T>(
        &self,
        order: impl FnOnce(oneshot::Sender<T>) -> Order,
    ) -> Result<T, ApiError> {
        let (reply, answer) = oneshot::channel();
        self.orders
            .send(order(reply))
            .await
            .map_err(|_| stopping())?;
        answer.await.map_err(|_| stopping())
    }

    async fn set_drain(
        &self,
        vip: Option<Name>,
        drain: Option<Drain>,
    ) -> Result<Response, ApiError> {
        let written = self
            .order(|reply| Order::Drain { vip, drain, reply })
            .await?;
        written.map_err(|error| ApiError(StatusCode::INTERNAL_SERVER_ERROR, error))?;
        Ok(Json(lock(&self.store.drains).clone()).into_response())
    }
}

fn no_such_vip(name: &str) -> ApiError {
    ApiError(
        StatusCode::NOT_FOUND,
        format!("there is no VIP named `{}`", one_line(name)),
    )
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReloadQuery {
    #[serde(default)]
    dry_run: bool,
}

pub async fn reload(
    State(app): AppState,
    Extension(caller): Extension<Caller>,
    Query(ReloadQuery { dry_run }): Query<ReloadQuery>,
) -> Result<Response, ApiError> {
    tracing::debug!(%caller, dry_run, "asked to reload");
    let report = app.order(|reply| Order::Reload { dry_run, reply }).await?;
    let status = match report.outcome {
        view::ReloadOutcome::Applied | view::ReloadOutcome::Unchanged => StatusCode::OK,
        view::ReloadOutcome::Rejected => StatusCode::UNPROCESSABLE_ENTITY,
        view::ReloadOutcome::Failed => StatusCode::INTERNAL_SERVER_ERROR,
    };
    Ok((status, Json(report)).into_response())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CheckQuery {
    check: Option<String>,
}

pub async fn check(
    State(app): AppState,
    Path(name): Path<String>,
    Query(query): Query<CheckQuery>,
) -> Result<Response, ApiError> {
    let vip = app.store.vip(&name).ok_or_else(|| no_such_vip(&name))?;
    let has = |wanted: &&String| {
        vip.runs
            .iter()
            .chain(vip.shadow_runs())
            .any(|run| *run.check.name == ***wanted)
    };
    if let Some(unknown) = query.check.as_ref().filter(|wanted| !has(wanted)) {
        return Err(ApiError(
            StatusCode::NOT_FOUND,
            format!("VIP {name} has no check named `{}`", one_line(unknown)),
        ));
    }
    let checks = app
        .order(|reply| Order::Check {
            vip: vip.definition.name.clone(),
            check: query.check,
            reply,
        })
        .await?;
    let now = app.store.vip(&name).ok_or_else(|| no_such_vip(&name))?;
    let reply = serde_json::json!({ "vip": name, "checks": checks, "state_name": now.state, "health_name": now.health });
    Ok(Json(reply).into_response())
}

/// The options come as JSON or, with no body, in the query.
pub async fn drain(
    State(app): AppState,
    name: Option<Path<String>>,
    Query(query): Query<view::DrainRequest>,
    body: Bytes,
) -> Result<Response, ApiError> {
    let bad = |reason| ApiError(StatusCode::BAD_REQUEST, reason);
    let request = if body.trim_ascii().is_empty() {
        Ok(query)
    } else {
        serde_json::from_slice(&body)
    };
    let view::DrainRequest { withdraw, reason } =
        request.map_err(|error| bad(one_line(&format!("not a drain request: {error}"))))?;
    if reason
        .as_ref()
        .is_some_and(|reason| reason.chars().count() > REASON_LIMIT)
    {
        return Err(bad(format!(
            "the reason is past the limit of {REASON_LIMIT} characters"
        )));
    }
    if let Some(name) = name.as_ref().filter(|name| app.store.vip(name).is_none()) {
        return Err(no_such_vip(name));
    }
    let drain = Drain {
        withdraw,
        reason: reason.filter(|text| !text.is_empty()),
        since: crate::clock::wall(std::time::Instant::now()),
    };
    app.set_drain(name.map(|name| name.0.into()), Some(drain))
        .await
}

/// A lock can be lifted even if its VIP has left the file.
pub async fn undrain(
    State(app): AppState,
    name: Option<Path<String>>,
) -> Result<Response, ApiError> {
    let is_known = |name: &str| {
        app.store.vip(name).is_some() || lock(&app.store.drains).vips.contains_key(name)
    };
    if let Some(name) = name.as_ref().filter(|name| !is_known(name)) {
        return Err(no_such_vip(name));
    }
    app.set_drain(name.map(|name| name.0.into()), None).await
}
