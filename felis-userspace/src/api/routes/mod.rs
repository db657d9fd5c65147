//! The HTTP routes, and what every request passes through.
//!
//! [`router`] puts together those of a [`Scope`]. Their handlers are in `reading`, `watching`,
//! `changing` and `blocking`, and share an `App`.

mod app;
mod blocking;
mod changing;
mod reading;
mod watching;

use std::sync::Arc;

use axum::{
    Extension, Router,
    extract::{DefaultBodyLimit, Request, State},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post, put},
};
use http::{HeaderValue, StatusCode, header};
use tokio::sync::{Semaphore, mpsc};

use self::{
    app::{ApiError, App, AppState},
    changing::{check, drain, reload, undrain},
    reading::{events, healthz, metrics, readyz, status, traffic},
};
use super::{
    access::{self, Caller},
    command::ApiCommand,
    large_replies::LargeReplies,
};
use crate::{config::Api, lifecycle::Phase, status::StatusStore};

const BODY_LIMIT: usize = 16 << 10;
const MAX_SITE_VIEWS: usize = 4;

/// Which routes a listener serves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Everything,
    Metrics,
    Health,
}

pub fn router(
    scope: Scope,
    store: Arc<StatusStore>,
    api: Api,
    commands: mpsc::Sender<ApiCommand>,
) -> Router {
    let app = Arc::new(App {
        store,
        api,
        commands,
        metrics_replies: LargeReplies::new("text/plain; version=0.0.4; charset=utf-8"),
        json_replies: LargeReplies::new("application/json"),
        urgent_replies: LargeReplies::new("application/json"),
        site_views: Arc::new(Semaphore::new(MAX_SITE_VIEWS)),
    });
    let health = Router::new()
        .route("/healthz", get(healthz))
        .route("/readyz", get(readyz));
    let metrics = Router::new().route("/metrics", get(metrics));
    let asset = |kind, content: &'static str| {
        get(move || async move { ([(header::CONTENT_TYPE, kind)], content) })
    };
    let mut scripts = Router::new();
    for (path, script) in SCRIPTS {
        scripts = scripts.route(path, asset("text/javascript; charset=utf-8", script));
    }
    let blocks = get(blocking::list)
        .put(blocking::change)
        .delete(blocking::change)
        .layer(DefaultBodyLimit::max(blocking::BODY_LIMIT));
    let routes = match scope {
        Scope::Health => health,
        Scope::Metrics => metrics,
        Scope::Everything => health
            .merge(metrics)
            .route("/", asset("text/html; charset=utf-8", PAGE))
            .merge(scripts)
            .route("/status", get(status))
            .route("/api/v1/site", get(reading::site))
            .route("/api/v1/traffic", get(traffic))
            .route("/api/v1/routes", get(reading::routes))
            .route("/api/v1/events", get(events))
            .route(access::CAPTURE, get(watching::capture))
            .route("/api/v1/sources", get(watching::sources))
            .route("/api/v1/vips/{name}", get(reading::vip))
            .route("/api/v1/vips/{name}/sources", get(watching::sources_of_vip))
            .route("/api/v1/reload", post(reload))
            .route("/api/v1/vips/{name}/check", post(check))
            .route("/api/v1/vips/{name}/drain", put(drain).delete(undrain))
            .route("/api/v1/drain", put(drain).delete(undrain))
            .route("/api/v1/blocks", blocks)
            .route("/api/v1/vips/{name}/weight", put(changing::weight))
            .route("/api/v1/weight", put(changing::weight)),
    };

    routes
        .fallback(|| async { ApiError::new(StatusCode::NOT_FOUND, "there is no such route here") })
        .layer(DefaultBodyLimit::max(BODY_LIMIT))
        .layer(middleware::from_fn_with_state(app.clone(), guard))
        .with_state(app)
}

const PAGE: &str = concat!(
    include_str!("../page/index.html"),
    "<style>\n",
    include_str!("../page/style.css"),
    "</style>\n<script type=\"module\" src=\"page/main.js\"></script>\n"
);

const SCRIPTS: [(&str, &str); 8] = [
    ("/page/common.js", include_str!("../page/common.js")),
    ("/page/graphs.js", include_str!("../page/graphs.js")),
    ("/page/main.js", include_str!("../page/main.js")),
    ("/page/node.js", include_str!("../page/node.js")),
    ("/page/site.js", include_str!("../page/site.js")),
    ("/page/sources.js", include_str!("../page/sources.js")),
    ("/page/details.js", include_str!("../page/details.js")),
    ("/page/vips.js", include_str!("../page/vips.js")),
];

async fn guard(
    State(app): AppState,
    Extension(caller): Extension<Caller>,
    request: Request,
    next: Next,
) -> Response {
    const POLICY: &str = "default-src 'none'; script-src 'self'; \
                          style-src 'unsafe-inline'; img-src data:; connect-src 'self'; \
                          frame-ancestors 'none'; require-trusted-types-for 'script'";
    let (mut parts, body) = request.into_parts();
    let urgency = access::urgency(&parts, caller, &app.api);
    parts.extensions.insert(urgency);
    let mut response = match access::authorize(&parts, caller, &app.api) {
        Ok(()) => next.run(Request::from_parts(parts, body)).await,
        Err((status, reason)) => ApiError::new(status, reason).into_response(),
    };
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    if matches!(
        app.store.inputs.lifecycle.phase(),
        Phase::HandingOver | Phase::Replaced
    ) {
        // The next request may be for a successor.
        response
            .headers_mut()
            .insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
