//! The routes that send the daemon a command.

use std::{sync::Arc, time::Instant};

use axum::{
    Extension, Json,
    body::Bytes,
    extract::{Path, Query, State},
    response::{IntoResponse, Response},
};
use http::{HeaderMap, StatusCode, header};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::sync::oneshot;

use super::app::{ApiError, App, AppState};
use crate::{
    api::{
        access::Caller,
        command::{ApiCommand, ReloadMode},
    },
    clock,
    config::{Name, Percent},
    engine::{Drain, LastRoute, VipStatus},
    status::view::{self, ReloadOutcome},
    text::one_line,
};

const REASON_LIMIT: usize = 256;
const USER_LIMIT: usize = 64;

/// Sends a command, and returns where its reply will come.
pub async fn send_command<T>(
    app: &App,
    command: impl FnOnce(oneshot::Sender<T>) -> ApiCommand,
) -> Result<oneshot::Receiver<T>, ApiError> {
    let (reply, answer) = oneshot::channel();
    app.commands
        .send(command(reply))
        .await
        .map_err(|_| ApiError::stopping())?;
    Ok(answer)
}

pub async fn reload(
    State(app): AppState,
    Extension(caller): Extension<Caller>,
    Query(mode): Query<ReloadMode>,
) -> Result<Response, ApiError> {
    tracing::debug!(%caller, mode.dry_run, mode.safe, "asked to reload");
    let answer = send_command(&app, |reply| ApiCommand::Reload { mode, reply }).await?;
    let report = answer.await.map_err(|_| ApiError::stopping())?;
    let status = match report.outcome {
        ReloadOutcome::Applied | ReloadOutcome::Unchanged => StatusCode::OK,
        ReloadOutcome::Rejected => StatusCode::UNPROCESSABLE_ENTITY,
        ReloadOutcome::Failed => StatusCode::INTERNAL_SERVER_ERROR,
    };
    Ok((status, Json(report)).into_response())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CheckQuery {
    check: Option<String>,
}

/// Probes with one of a VIP's checks, or with all.
pub async fn check(
    State(app): AppState,
    Path(name): Path<String>,
    Query(query): Query<CheckQuery>,
) -> Result<Response, ApiError> {
    let vip = app
        .store
        .inputs
        .vips
        .get(&name)
        .ok_or_else(|| ApiError::no_such_vip(&name))?;
    let mut answers = Vec::new();
    for run in vip.all_runs() {
        if query
            .check
            .as_ref()
            .is_none_or(|wanted| **wanted == *run.check.name)
        {
            let answer = send_command(&app, |reply| ApiCommand::Probe {
                check: run.id,
                reply,
            })
            .await?;
            answers.push((run, answer));
        }
    }
    if let Some(unknown) = query.check
        && answers.is_empty()
    {
        let error = format!("VIP {name} has no check named `{}`", one_line(&unknown));
        return Err(ApiError::new(StatusCode::NOT_FOUND, error));
    }

    let mut checks = Vec::new();
    for (run, answer) in answers {
        // A `vips` check has no probe, and its last result is always up to date.
        let count = if run.check.counted_vips().is_empty() {
            None
        } else {
            run.last.clone()
        };
        if let Some(report) = answer.await.ok().or(count) {
            checks.push(view::CheckResult::new(run.check.name.clone(), &report));
        }
    }

    let after = app
        .store
        .inputs
        .vips
        .get(&name)
        .ok_or_else(|| ApiError::no_such_vip(&name))?;
    let reply = serde_json::json!({
        "vip": name,
        "checks": checks,
        "state_name": after.state,
        "health_name": after.health,
    });
    Ok(Json(reply).into_response())
}

/// A request's JSON body or, if it has none, its query.
fn json_or<T: DeserializeOwned>(query: T, body: &[u8], kind: &str) -> Result<T, ApiError> {
    if body.trim_ascii().is_empty() {
        return Ok(query);
    }
    serde_json::from_slice(body)
        .map_err(|error| ApiError::bad_request(&format!("not a {kind} request: {error}")))
}

/// Who sends a request: the user that its `From` header names, and the client's address.
pub fn requester(caller: Caller, headers: &HeaderMap) -> Option<String> {
    let user = headers.get(header::FROM).map(|value| {
        let text = String::from_utf8_lossy(value.as_bytes());
        one_line(&text.chars().take(USER_LIMIT).collect::<String>())
    });
    match (user, caller) {
        (user, Caller::Socket) => user,
        (Some(user), Caller::Tcp(address)) => Some(format!("{user} at {address}")),
        (None, Caller::Tcp(address)) => Some(address.to_string()),
    }
}

pub fn ensure_reason_fits(reason: Option<&str>) -> Result<(), ApiError> {
    if reason.is_some_and(|reason| reason.chars().count() > REASON_LIMIT) {
        return Err(ApiError::bad_request(&format!(
            "the reason is past the limit of {REASON_LIMIT} characters"
        )));
    }
    Ok(())
}

/// Sets a drain. The options come as JSON or, with no body, in the query.
pub async fn drain(
    State(app): AppState,
    Extension(caller): Extension<Caller>,
    name: Option<Path<String>>,
    Query(query): Query<view::DrainRequest>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response, ApiError> {
    let request = json_or(query, &body, "drain")?;
    let reason = request.reason.filter(|reason| !reason.is_empty());
    ensure_reason_fits(reason.as_deref())?;

    let vip = name.map(|Path(name)| Name::from(name));
    if let Some(name) = &vip
        && app.store.inputs.vips.get(name).is_none()
    {
        return Err(ApiError::no_such_vip(name));
    }
    let drain = Drain {
        withdraw: request.withdraw,
        reason,
        since: clock::wall(Instant::now()),
        by: requester(caller, &headers),
    };
    set_drain(&app, vip, Some(drain), request.force).await
}

/// Lifts a drain, even if its VIP has left the file.
pub async fn undrain(
    State(app): AppState,
    name: Option<Path<String>>,
) -> Result<Response, ApiError> {
    let vip = name.map(|Path(name)| Name::from(name));
    if let Some(name) = &vip
        && app.store.inputs.vips.get(name).is_none()
        && !app.store.inputs.drains.borrow().vips.contains_key(name)
    {
        return Err(ApiError::no_such_vip(name));
    }
    set_drain(&app, vip, None, false).await
}

/// Scales weights. 100% is taken even for a VIP that has lost its weight, or left the file.
pub async fn weight(
    State(app): AppState,
    name: Option<Path<String>>,
    Query(query): Query<view::WeightRequest>,
    body: Bytes,
) -> Result<Response, ApiError> {
    let percent = json_or(query, &body, "weight")?.percent;
    let percent = percent.ok_or_else(|| ApiError::bad_request("`percent` is required"))?;
    let vip = name.map(|Path(name)| Name::from(name));
    let inputs = &app.store.inputs;
    let has_weight = |vip: &Arc<VipStatus>| vip.latest().policy.routes.weight().is_some();
    let is_full = percent == Percent::FULL;
    let lack = match &vip {
        None if is_full || inputs.vips.read(|vips| vips.values().any(has_weight)) => None,
        None => Some("no VIP has a weight".into()),
        Some(name) if is_full && inputs.drains.borrow().weights.vips.contains_key(name) => None,
        Some(name) => {
            let vip = inputs
                .vips
                .get(name)
                .ok_or_else(|| ApiError::no_such_vip(name))?;
            (!is_full && !has_weight(&vip)).then(|| format!("VIP {name} has no weight"))
        }
    };
    if let Some(lack) = lack {
        let error = format!("{lack} to scale; set `policy.announce.weight` on every node");
        return Err(ApiError::new(StatusCode::CONFLICT, error));
    }
    change_drains(&app, |reply| ApiCommand::Weight {
        vip,
        percent,
        reply,
    })
    .await
}

async fn set_drain(
    app: &App,
    vip: Option<Name>,
    drain: Option<Drain>,
    force: bool,
) -> Result<Response, ApiError> {
    change_drains(app, |reply| ApiCommand::Drain {
        vip,
        drain,
        force,
        reply,
    })
    .await
}

/// Sends a command, and replies with the drains that it leaves.
async fn change_drains(
    app: &App,
    command: impl FnOnce(oneshot::Sender<anyhow::Result<()>>) -> ApiCommand,
) -> Result<Response, ApiError> {
    let answer = send_command(app, command).await?;
    let written = answer.await.map_err(|_| ApiError::stopping())?;
    written.map_err(|error| {
        let status = if error.is::<LastRoute>() {
            StatusCode::CONFLICT
        } else {
            StatusCode::INTERNAL_SERVER_ERROR
        };
        ApiError::new(status, format!("{error:#}"))
    })?;
    Ok(Json(app.store.inputs.drains.borrow().clone()).into_response())
}
