//! The routes that only read the status store.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Extension, Json,
    extract::{Path, Query, State},
    response::{
        IntoResponse, Response,
        sse::{self, KeepAlive, Sse},
    },
};
use futures_util::{Stream, StreamExt, stream};
use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};

use super::app::{ApiError, App, AppState};
use crate::{
    api::access::Urgency,
    clock,
    config::{Name, limits},
    status::{
        Events, StatusStore, metrics,
        node_request::NodeRequest,
        routes::{self, Advertised},
        selection::Selection,
        site_view, snapshot, traffic, view, vip_details,
    },
    text::one_line,
};

fn verdict(reasons: &[String]) -> (StatusCode, String) {
    if reasons.is_empty() {
        (StatusCode::OK, "ok\n".into())
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, reasons.join("\n") + "\n")
    }
}

/// Liveness. No service or neighbor bears on it.
pub async fn healthz(State(app): AppState) -> impl IntoResponse {
    verdict(&app.store.inputs.lifecycle.heartbeats.stuck_loops())
}

pub async fn readyz(State(app): AppState) -> impl IntoResponse {
    verdict(&app.store.not_ready())
}

pub async fn metrics(State(app): AppState) -> Result<Response, ApiError> {
    let store = app.store.clone();
    let reply = app
        .metrics_replies
        .reply(move || metrics::render(&store).into_bytes());
    reply.await.ok_or_else(ApiError::stopping)
}

pub async fn status(
    State(app): AppState,
    Extension(urgency): Extension<Urgency>,
    Query(selection): Query<Selection>,
) -> Result<Response, ApiError> {
    large_json(&app, urgency, move |store| {
        snapshot::status(store, &selection)
    })
    .await
}

pub async fn traffic(
    State(app): AppState,
    Extension(urgency): Extension<Urgency>,
    Query(options): Query<traffic::Options>,
) -> Result<Response, ApiError> {
    large_json(&app, urgency, move |store| traffic::sample(store, &options)).await
}

/// The query is a list of pairs because `vip` may be repeated.
pub async fn site(
    State(app): AppState,
    Query(pairs): Query<Vec<(String, String)>>,
) -> Result<Response, ApiError> {
    let mut query = site_view::Query::default();
    for (key, value) in pairs {
        match (&*key, value.parse()) {
            ("vip", _) => query.vips.push(value),
            ("q", _) => query.q = value,
            ("after", _) => query.after = value,
            ("limit", Ok(limit @ 1..=site_view::Query::MAX_VIPS)) => query.limit = Some(limit),
            _ => {
                let error = format!(
                    "cannot use `{key}={value}`; expected vip=NAME, q=TEXT, after=NAME, or a limit from 1 to 1000"
                );
                return Err(ApiError::bad_request(&error));
            }
        }
    }
    let request = NodeRequest::Report(query.clone()).encode();
    let request = request.map_err(|error| ApiError::bad_request(&error.to_string()))?;
    app.site()?;

    // The other nodes work on even if the client goes away, so it must not give up its place.
    let place = app.site_views.clone().acquire_owned().await;
    let store = app.store.clone();
    let gathering =
        tokio::spawn(async move { (site_view::gather(&store, query, request).await, place) });
    let Ok((Some(gathered), _place)) = gathering.await else {
        return Err(ApiError::stopping());
    };
    large_json(&app, Urgency::Normal, move |store| {
        gathered.into_view(store)
    })
    .await
}

#[derive(Deserialize)]
pub struct RoutesQuery {
    neighbor: Option<String>,
}

pub async fn routes(
    State(app): AppState,
    Query(query): Query<RoutesQuery>,
) -> Result<Response, ApiError> {
    const MAX_ROUTES: usize = 4 * limits::PREFIXES;
    let all = neighbor_names(&app);
    let names: Vec<_> = all
        .filter(|name| {
            query
                .neighbor
                .as_ref()
                .is_none_or(|wanted| **wanted == ***name)
        })
        .collect();
    if let Some(unknown) = &query.neighbor
        && names.is_empty()
    {
        let error = format!("there is no neighbor named `{}`", one_line(unknown));
        return Err(ApiError::new(StatusCode::NOT_FOUND, error));
    }
    let prefixes: usize = app
        .store
        .inputs
        .vips
        .read(|vips| vips.values().map(|vip| vip.latest().prefixes.len()).sum());
    if names.len() * prefixes > MAX_ROUTES {
        let error = "past the limit of 262,144 routes in a reply; ask for one neighbor";
        return Err(ApiError::new(StatusCode::BAD_REQUEST, error));
    }

    let neighbors = ask_sessions(&app, names).await?;
    large_json(&app, Urgency::Normal, move |store| {
        routes::list(store, neighbors)
    })
    .await
}

pub async fn vip(State(app): AppState, Path(name): Path<String>) -> Result<Response, ApiError> {
    let neighbors = ask_sessions(&app, neighbor_names(&app).collect()).await?;
    let status = app
        .store
        .inputs
        .vips
        .get(&name)
        .ok_or_else(|| ApiError::no_such_vip(&name))?;
    large_json(&app, Urgency::Normal, move |store| {
        vip_details::of_vip(store, &status, &neighbors)
    })
    .await
}

fn neighbor_names(app: &App) -> impl Iterator<Item = &Name> {
    app.store.neighbors().map(|feed| &feed.neighbor.name)
}

async fn ask_sessions(app: &App, names: Vec<&Name>) -> Result<Vec<Advertised>, ApiError> {
    let mut neighbors = Vec::new();
    for name in names {
        let sent = tokio::time::timeout(
            Duration::from_secs(5),
            app.store.inputs.routes.sent_to(name.clone()),
        )
        .await;
        let routes = sent.map_err(|_| {
            ApiError::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the BGP thread does not answer",
            )
        })?;
        neighbors.push(Advertised {
            neighbor: name.clone(),
            routes,
        });
    }
    Ok(neighbors)
}

pub async fn large_json<T: Serialize>(
    app: &App,
    urgency: Urgency,
    make: impl FnOnce(&StatusStore) -> T + Send + 'static,
) -> Result<Response, ApiError> {
    let store = app.store.clone();
    let replies = match urgency {
        Urgency::Normal => &app.json_replies,
        Urgency::Urgent => &app.urgent_replies,
    };
    let reply = replies.reply(move || serde_json::to_vec(&make(&store)).unwrap_or_default());
    reply.await.ok_or_else(ApiError::stopping)
}

#[derive(Deserialize)]
pub struct EventsQuery {
    after: Option<u64>,
}

pub async fn events(
    State(app): AppState,
    Query(query): Query<EventsQuery>,
    headers: HeaderMap,
) -> Response {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let last_seen = header("last-event-id").and_then(|id| id.parse().ok());
    let after = last_seen.or(query.after).unwrap_or(0);
    let events = app.store.events.clone();

    let wants_stream = header("accept").is_some_and(|accept| accept.contains("text/event-stream"));
    if !wants_stream {
        let events = events.after(after);
        return Json(view::EventList {
            events,
            now: Some(clock::wall(Instant::now())),
        })
        .into_response();
    }

    let frames = follow(events, after).map(|event| {
        let json = serde_json::to_string(&event).unwrap_or_default();
        Ok::<_, Infallible>(sse::Event::default().id(event.id.to_string()).data(json))
    });
    Sse::new(frames)
        .keep_alive(KeepAlive::default())
        .into_response()
}

fn follow(events: Arc<Events>, after: u64) -> impl Stream<Item = view::Event> {
    // An ID that has not been given out yet is one from before a restart.
    let is_from_the_future = events.after(after.saturating_sub(1)).is_empty();
    let after = if is_from_the_future { 0 } else { after };

    let batches = stream::unfold(after, move |after| {
        let events = events.clone();
        async move {
            let batch = events.wait_for_some_after(after).await;
            let last = batch.last()?.id;
            Some((stream::iter(batch), last))
        }
    });
    batches.flatten()
}
