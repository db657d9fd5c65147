//! The routes that send the daemon a command.

use std::time::Instant;

use axum::{
    Extension, Json,
    body::Bytes,
    extract::{Path, Query, State},
    response::{IntoResponse, Response},
};
use http::StatusCode;
use serde::Deserialize;
use tokio::sync::oneshot;

use super::app::{ApiError, App, AppState};
use crate::{
    api::{
        access::Caller,
        command::{ApiCommand, ReloadMode},
    },
    clock,
    config::Name,
    engine::{Drain, LastRoute},
    status::view::{self, ReloadOutcome},
    text::one_line,
};

const REASON_LIMIT: usize = 256;

/// Sends a command, and returns where its reply will come.
async fn send_command<T>(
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
        .feeds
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
        .feeds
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

/// Sets a drain. The options come as JSON or, with no body, in the query.
pub async fn drain(
    State(app): AppState,
    name: Option<Path<String>>,
    Query(query): Query<view::DrainRequest>,
    body: Bytes,
) -> Result<Response, ApiError> {
    let bad_request = |error: String| ApiError::new(StatusCode::BAD_REQUEST, one_line(&error));
    let request = if body.trim_ascii().is_empty() {
        query
    } else {
        serde_json::from_slice(&body)
            .map_err(|error| bad_request(format!("not a drain request: {error}")))?
    };
    let reason = request.reason.filter(|reason| !reason.is_empty());
    if reason
        .as_ref()
        .is_some_and(|reason| reason.chars().count() > REASON_LIMIT)
    {
        return Err(bad_request(format!(
            "the reason is past the limit of {REASON_LIMIT} characters"
        )));
    }

    let vip = name.map(|Path(name)| Name::from(name));
    if let Some(name) = &vip
        && app.store.feeds.vips.get(name).is_none()
    {
        return Err(ApiError::no_such_vip(name));
    }
    let drain = Drain {
        withdraw: request.withdraw,
        reason,
        since: clock::wall(Instant::now()),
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
        && app.store.feeds.vips.get(name).is_none()
        && !app.store.feeds.drains.borrow().vips.contains_key(name)
    {
        return Err(ApiError::no_such_vip(name));
    }
    set_drain(&app, vip, None, false).await
}

async fn set_drain(
    app: &App,
    vip: Option<Name>,
    drain: Option<Drain>,
    force: bool,
) -> Result<Response, ApiError> {
    let answer = send_command(app, |reply| ApiCommand::Drain {
        vip,
        drain,
        force,
        reply,
    })
    .await?;
    let written = answer.await.map_err(|_| ApiError::stopping())?;
    written.map_err(|error| {
        let status = if error.is::<LastRoute>() {
            StatusCode::CONFLICT
        } else {
            StatusCode::INTERNAL_SERVER_ERROR
        };
        ApiError::new(status, format!("{error:#}"))
    })?;
    Ok(Json(app.store.feeds.drains.borrow().clone()).into_response())
}
