//! The routes that only read the board.

use std::convert::Infallible;

use axum::{
    Json,
    body::Bytes,
    extract::{Query, State},
    response::{
        IntoResponse, Response,
        sse::{self, KeepAlive, Sse},
    },
};
use futures_util::{StreamExt, stream};
use http::{HeaderMap, StatusCode, header};
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedSemaphorePermit;

use super::{App, AppState, stopping};
use crate::status::{StatusStore, metrics, snapshot, view};

impl App {
    /// Makes a large reply on another thread, so that this one stays free for `/healthz`.
    async fn bulky(
        &self,
        kind: &'static str,
        make: impl FnOnce(&StatusStore) -> Vec<u8> + Send + 'static,
    ) -> Response {
        /// Holds its place until the client has taken the last byte.
        struct Held(
            Vec<u8>,
            #[allow(dead_code, reason = "it is only dropped")] Option<OwnedSemaphorePermit>,
        );
        impl AsRef<[u8]> for Held {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        let place = self.holders.clone().acquire_owned().await.ok();
        let _turn = self.makers.acquire().await;
        let store = self.store.clone();
        let make = move || {
            let body = make(&store);
            // Making a reply takes several times its size.
            if body.len() > 1 << 20 {
                crate::host::memory::release_unused();
            }
            Held(body, place)
        };
        match tokio::task::spawn_blocking(make).await {
            Ok(body) => ([(header::CONTENT_TYPE, kind)], Bytes::from_owner(body)).into_response(),
            Err(_) => stopping().into_response(),
        }
    }

    async fn bulky_json<T: Serialize>(
        &self,
        make: impl FnOnce(&StatusStore) -> T + Send + 'static,
    ) -> Response {
        self.bulky("application/json", move |store| {
            serde_json::to_vec(&make(store)).unwrap_or_default()
        })
        .await
    }
}

fn verdict(reasons: &[String]) -> (StatusCode, String) {
    if reasons.is_empty() {
        (StatusCode::OK, "ok\n".into())
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, reasons.join("\n") + "\n")
    }
}

pub async fn healthz(State(app): AppState) -> impl IntoResponse {
    verdict(&app.store.not_alive())
}

pub async fn readyz(State(app): AppState) -> impl IntoResponse {
    verdict(&app.store.not_ready())
}

pub async fn metrics(State(app): AppState) -> Response {
    app.bulky("text/plain; version=0.0.4; charset=utf-8", |store| {
        metrics::render(store).into_bytes()
    })
    .await
}

pub async fn status(
    State(app): AppState,
    Query(selection): Query<snapshot::Selection>,
) -> Response {
    app.bulky_json(move |store| snapshot::status(store, &selection))
        .await
}

pub async fn traffic(State(app): AppState) -> Response {
    app.bulky_json(snapshot::traffic).await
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
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let after = text("last-event-id")
        .and_then(|id| id.parse().ok())
        .or(query.after)
        .unwrap_or(0);
    let events = app.store.events.clone();
    if !text("accept").is_some_and(|accept| accept.contains("text/event-stream")) {
        return Json(view::EventList {
            events: events.after(after),
        })
        .into_response();
    }
    // An ID from the future is one from before a restart.
    let after = if events.after(after.saturating_sub(1)).is_empty() {
        0
    } else {
        after
    };
    let batches = stream::unfold(
        (events.changes(), events, after),
        |(mut changes, events, after)| async move {
            changes
                .wait_for(|history| history.back().is_some_and(|last| last.id > after))
                .await
                .ok()?;
            let batch = events.after(after);
            let last = batch.last()?.id;
            Some((stream::iter(batch), (changes, events, last)))
        },
    );
    let frames = batches.flatten().map(|event| {
        Ok::<_, Infallible>(
            sse::Event::default()
                .id(event.id.to_string())
                .data(serde_json::to_string(&event).unwrap_or_default()),
        )
    });
    Sse::new(frames)
        .keep_alive(KeepAlive::default())
        .into_response()
}
