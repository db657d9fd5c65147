//! `/api/v1/blocks`.

use axum::{
    Extension, Json,
    body::Bytes,
    extract::{Query, State, rejection::BytesRejection},
    response::{IntoResponse, Response},
};
use http::{HeaderMap, Method, StatusCode};
use serde::Deserialize;

use super::{
    app::{ApiError, App, AppState},
    changing::{ensure_reason_fits, requester, send_command},
    reading::large_json,
};
use crate::{
    api::{
        access::{Caller, Urgency},
        command::ApiCommand,
    },
    host::threads,
    status::{
        blocks::{
            self, BlockChange, BlockOutcome, BlockRefusal, NodeOutcome, NodeReply, SiteOutcome,
        },
        node_request::{self, NodeRequest},
    },
};

/// Room for the most prefixes, all of them long.
pub const BODY_LIMIT: usize = 8 << 20;
const MAX_PREFIXES_FOR_SITE: usize = 1000;

#[derive(Deserialize)]
pub struct ListQuery {
    limit: Option<usize>,
}

pub async fn list(
    State(app): AppState,
    Query(query): Query<ListQuery>,
) -> Result<Response, ApiError> {
    large_json(&app, Urgency::Normal, move |store| {
        blocks::list(store, query.limit)
    })
    .await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ChangeQuery {
    #[serde(default)]
    site: bool,
}

/// Blocks for `PUT`, and unblocks for `DELETE`.
pub async fn change(
    State(app): AppState,
    Extension(caller): Extension<Caller>,
    Query(query): Query<ChangeQuery>,
    method: Method,
    headers: HeaderMap,
    body: Result<Bytes, BytesRejection>,
) -> Result<Response, ApiError> {
    let body = body.map_err(|error| ApiError::new(error.status(), error.body_text()))?;
    let change = threads::blocking(move || parse(&method, &body)).await;
    let change = change.map_err(|_| ApiError::stopping())??;
    let by = requester(caller, &headers);
    if query.site {
        return Ok(Json(change_site(&app, change, by).await?).into_response());
    }
    let outcome = change_here(&app, change, by).await?.map_err(|error| {
        let status = match error.downcast_ref() {
            Some(BlockRefusal::NoSuchVip(_)) => StatusCode::NOT_FOUND,
            Some(_) => StatusCode::CONFLICT,
            None => StatusCode::INTERNAL_SERVER_ERROR,
        };
        ApiError::new(status, format!("{error:#}"))
    })?;
    Ok(Json(outcome).into_response())
}

/// Reads a change, and refuses what every node would.
fn parse(method: &Method, body: &[u8]) -> Result<BlockChange, ApiError> {
    let change = if method == Method::PUT {
        serde_json::from_slice(body).map(BlockChange::Block)
    } else {
        serde_json::from_slice(body).map(BlockChange::Unblock)
    };
    let change =
        change.map_err(|error| ApiError::bad_request(&format!("not a block request: {error}")))?;
    if change.prefixes().is_empty() {
        return Err(ApiError::bad_request("there is no prefix"));
    }
    if let BlockChange::Block(request) = &change {
        ensure_reason_fits(request.reason.as_deref())?;
        if let Some(prefix) = request.too_wide() {
            let error =
                format!("{prefix} holds a large part of the Internet; use --force if you mean it");
            return Err(ApiError::new(StatusCode::CONFLICT, error));
        }
    }
    Ok(change)
}

async fn change_here(
    app: &App,
    change: BlockChange,
    by: Option<String>,
) -> Result<anyhow::Result<BlockOutcome>, ApiError> {
    let answer = send_command(app, |reply| ApiCommand::Blocks { change, by, reply }).await?;
    answer.await.map_err(|_| ApiError::stopping())
}

async fn change_site(
    app: &App,
    change: BlockChange,
    by: Option<String>,
) -> Result<SiteOutcome, ApiError> {
    if change.prefixes().len() > MAX_PREFIXES_FOR_SITE {
        return Err(ApiError::bad_request(
            "past the limit of 1,000 prefixes at a time for a site",
        ));
    }
    let (site, own, rpc) = app.site()?;
    let request = NodeRequest::Blocks {
        change: change.clone(),
        by: Some(match &by {
            Some(by) => format!("{by} on {own}"),
            None => own.to_string(),
        }),
    };
    let request = request
        .encode()
        .map_err(|error| ApiError::bad_request(&error.to_string()))?;
    let (here, replies) = tokio::join!(change_here(app, change, by), rpc.call(request));
    let (here, replies) = (here?, replies.ok_or_else(ApiError::stopping)?);

    let others = node_request::decode_replies(site.nodes, replies).into_iter();
    let mut nodes: Vec<_> = others
        .map(|(address, reply)| {
            (
                address,
                reply.unwrap_or_else(|why| NodeReply::unknown(why.to_string())),
            )
        })
        .chain([(own, NodeReply::of(here))])
        .map(|(address, reply)| NodeOutcome { address, reply })
        .collect();
    nodes.sort_by_key(|node| node.address);
    Ok(SiteOutcome { nodes })
}
