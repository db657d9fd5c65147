//! The HTTP routes.

use std::{convert::Infallible, sync::Arc};

use axum::{
    Extension, Json, Router,
    body::Bytes,
    extract::{DefaultBodyLimit, Path, Query, Request, State},
    middleware::{self, Next},
    response::{
        IntoResponse, Response,
        sse::{self, KeepAlive, Sse},
    },
    routing::{get, post, put},
};
use futures_util::{StreamExt, stream};
use http::{HeaderMap, HeaderValue, StatusCode, header};
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::{
    Board, Order,
    access::{self, Caller},
    metrics, status, view,
};
use crate::{
    config::{Api, Name},
    engine::Drain,
    sync::lock,
    text::one_line,
};

const BODY_LIMIT: usize = 16 << 10;
const REASON_LIMIT: usize = 256;

/// Which routes a listener serves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Everything,
    Metrics,
    Health,
}

struct App {
    board: Arc<Board>,
    api: Api,
    orders: mpsc::Sender<Order>,
    /// The replies that grow with the number of VIPs: how many may be in the making, and how many in memory.
    makers: Semaphore,
    holders: Arc<Semaphore>,
}

type Shared = State<Arc<App>>;

struct Refusal(StatusCode, String);

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let challenge = (self.0 == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (self.0, challenge, Json(view::Error { error: self.1 })).into_response()
    }
}

pub fn router(scope: Scope, board: Arc<Board>, api: Api, orders: mpsc::Sender<Order>) -> Router {
    let app = Arc::new(App { board, api, orders, makers: Semaphore::new(1), holders: Semaphore::new(8).into() });
    let health = Router::new().route("/healthz", get(healthz)).route("/readyz", get(readyz));
    let metrics = Router::new().route("/metrics", get(metrics));
    let asset = |kind, content: &'static str| get(move || async move { ([(header::CONTENT_TYPE, kind)], content) });
    let routes = match scope {
        Scope::Health => health,
        Scope::Metrics => metrics,
        Scope::Everything => health
            .merge(metrics)
            .route("/", asset("text/html; charset=utf-8", PAGE))
            .route("/status", get(status))
            .route("/api/v1/traffic", get(traffic))
            .route("/api/v1/events", get(events))
            .route("/api/v1/reload", post(reload))
            .route("/api/v1/vips/{name}/check", post(check))
            .route("/api/v1/vips/{name}/drain", put(drain).delete(undrain))
            .route("/api/v1/drain", put(drain).delete(undrain)),
    };
    routes
        .fallback(|| async { Refusal(StatusCode::NOT_FOUND, "there is no such route here".into()) })
        .layer(DefaultBodyLimit::max(BODY_LIMIT))
        .layer(middleware::from_fn_with_state(app.clone(), guard))
        .with_state(app)
}

const PAGE: &str = concat!(
    include_str!("page/index.html"),
    "<style>\n",
    include_str!("page/style.css"),
    "</style>\n<script type=\"module\">\n",
    include_str!("page/script.js"),
    "</script>\n"
);

async fn guard(State(app): Shared, Extension(caller): Extension<Caller>, request: Request, next: Next) -> Response {
    const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; \
        connect-src 'self'; frame-ancestors 'none'; require-trusted-types-for 'script'";
    let (parts, body) = request.into_parts();
    let mut response = match access::authorize(&parts, caller, &app.api) {
        Ok(()) => next.run(Request::from_parts(parts, body)).await,
        Err((status, reason)) => Refusal(status, reason.into()).into_response(),
    };
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

impl App {
    /// Makes a large reply on another thread, so that this one stays free for `/healthz`.
    async fn bulky(&self, kind: &'static str, make: impl FnOnce(&Board) -> Vec<u8> + Send + 'static) -> Response {
        /// Holds its place until the client has taken the last byte.
        struct Held(Vec<u8>, #[allow(dead_code, reason = "it is only dropped")] Option<OwnedSemaphorePermit>);
        impl AsRef<[u8]> for Held {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        let place = self.holders.clone().acquire_owned().await.ok();
        let (_turn, board) = (self.makers.acquire().await, self.board.clone());
        let make = move || {
            let body = make(&board);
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

    async fn bulky_json<T: Serialize>(&self, make: impl FnOnce(&Board) -> T + Send + 'static) -> Response {
        self.bulky("application/json", move |board| serde_json::to_vec(&make(board)).unwrap_or_default()).await
    }

    async fn order<T>(&self, order: impl FnOnce(oneshot::Sender<T>) -> Order) -> Result<T, Refusal> {
        let (reply, answer) = oneshot::channel();
        self.orders.send(order(reply)).await.map_err(|_| stopping())?;
        answer.await.map_err(|_| stopping())
    }

    async fn set_drain(&self, vip: Option<Name>, drain: Option<Drain>) -> Result<Response, Refusal> {
        let written = self.order(|reply| Order::Drain { vip, drain, reply }).await?;
        written.map_err(|error| Refusal(StatusCode::INTERNAL_SERVER_ERROR, error))?;
        Ok(Json(lock(&self.board.drains).clone()).into_response())
    }
}

fn stopping() -> Refusal {
    Refusal(StatusCode::SERVICE_UNAVAILABLE, "felis is stopping".into())
}

fn no_such_vip(name: &str) -> Refusal {
    Refusal(StatusCode::NOT_FOUND, format!("there is no VIP named `{}`", one_line(name)))
}

fn verdict(reasons: &[String]) -> (StatusCode, String) {
    if reasons.is_empty() {
        (StatusCode::OK, "ok\n".into())
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, reasons.join("\n") + "\n")
    }
}

async fn healthz(State(app): Shared) -> impl IntoResponse {
    verdict(&app.board.not_alive())
}

async fn readyz(State(app): Shared) -> impl IntoResponse {
    verdict(&app.board.not_ready())
}

async fn metrics(State(app): Shared) -> Response {
    app.bulky("text/plain; version=0.0.4; charset=utf-8", |board| metrics::render(board).into_bytes()).await
}

async fn status(State(app): Shared, Query(selection): Query<status::Selection>) -> Response {
    app.bulky_json(move |board| status::status(board, &selection)).await
}

async fn traffic(State(app): Shared) -> Response {
    app.bulky_json(status::traffic).await
}

#[derive(Deserialize)]
struct EventsQuery {
    after: Option<u64>,
}

async fn events(State(app): Shared, Query(query): Query<EventsQuery>, headers: HeaderMap) -> Response {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let after = text("last-event-id").and_then(|id| id.parse().ok()).or(query.after).unwrap_or(0);
    let events = app.board.events.clone();
    if !text("accept").is_some_and(|accept| accept.contains("text/event-stream")) {
        return Json(view::EventList { events: events.after(after) }).into_response();
    }
    // An ID from the future is one from before a restart.
    let after = if events.after(after.saturating_sub(1)).is_empty() { 0 } else { after };
    let batches = stream::unfold((events.changes(), events, after), |(mut changes, events, after)| async move {
        changes.wait_for(|history| history.back().is_some_and(|last| last.id > after)).await.ok()?;
        let batch = events.after(after);
        let last = batch.last()?.id;
        Some((stream::iter(batch), (changes, events, last)))
    });
    let frames = batches.flatten().map(|event| {
        Ok::<_, Infallible>(
            sse::Event::default().id(event.id.to_string()).data(serde_json::to_string(&event).unwrap_or_default()),
        )
    });
    Sse::new(frames).keep_alive(KeepAlive::default()).into_response()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ReloadQuery {
    #[serde(default)]
    dry_run: bool,
}

async fn reload(
    State(app): Shared,
    Extension(caller): Extension<Caller>,
    Query(ReloadQuery { dry_run }): Query<ReloadQuery>,
) -> Result<Response, Refusal> {
    tracing::debug!(%caller, dry_run, "asked to reload");
    let report = app.order(|reply| Order::Reload { dry_run, reply }).await?;
    let status = match report.outcome {
        view::Outcome::Applied | view::Outcome::Unchanged => StatusCode::OK,
        view::Outcome::Rejected => StatusCode::UNPROCESSABLE_ENTITY,
        view::Outcome::Failed => StatusCode::INTERNAL_SERVER_ERROR,
    };
    Ok((status, Json(report)).into_response())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CheckQuery {
    check: Option<String>,
}

async fn check(
    State(app): Shared,
    Path(name): Path<String>,
    Query(query): Query<CheckQuery>,
) -> Result<Response, Refusal> {
    let vip = app.board.vip(&name).ok_or_else(|| no_such_vip(&name))?;
    let has = |wanted: &&String| vip.runs.iter().chain(vip.shadow_runs()).any(|run| *run.check.name == ***wanted);
    if let Some(unknown) = query.check.as_ref().filter(|wanted| !has(wanted)) {
        return Err(Refusal(StatusCode::NOT_FOUND, format!("VIP {name} has no check named `{}`", one_line(unknown))));
    }
    let checks =
        app.order(|reply| Order::Check { vip: vip.definition.name.clone(), check: query.check, reply }).await?;
    let now = app.board.vip(&name).ok_or_else(|| no_such_vip(&name))?;
    let reply =
        serde_json::json!({ "vip": name, "checks": checks, "state_name": now.state, "health_name": now.health });
    Ok(Json(reply).into_response())
}

/// The options come as JSON or, with no body, in the query.
async fn drain(
    State(app): Shared,
    name: Option<Path<String>>,
    Query(query): Query<view::DrainRequest>,
    body: Bytes,
) -> Result<Response, Refusal> {
    let bad = |reason| Refusal(StatusCode::BAD_REQUEST, reason);
    let request = if body.trim_ascii().is_empty() { Ok(query) } else { serde_json::from_slice(&body) };
    let view::DrainRequest { withdraw, reason } =
        request.map_err(|error| bad(one_line(&format!("not a drain request: {error}"))))?;
    if reason.as_ref().is_some_and(|reason| reason.chars().count() > REASON_LIMIT) {
        return Err(bad(format!("the reason is past the limit of {REASON_LIMIT} characters")));
    }
    if let Some(name) = name.as_ref().filter(|name| app.board.vip(name).is_none()) {
        return Err(no_such_vip(name));
    }
    let drain = Drain {
        withdraw,
        reason: reason.filter(|text| !text.is_empty()),
        since: crate::clock::wall(std::time::Instant::now()),
    };
    app.set_drain(name.map(|name| name.0.into()), Some(drain)).await
}

/// A lock can be lifted even if its VIP has left the file.
async fn undrain(State(app): Shared, name: Option<Path<String>>) -> Result<Response, Refusal> {
    let is_known = |name: &str| app.board.vip(name).is_some() || lock(&app.board.drains).vips.contains_key(name);
    if let Some(name) = name.as_ref().filter(|name| !is_known(name)) {
        return Err(no_such_vip(name));
    }
    app.set_drain(name.map(|name| name.0.into()), None).await
}
