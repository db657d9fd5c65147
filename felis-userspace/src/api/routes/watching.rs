//! The routes that have the filter sample packets.

use std::{convert::Infallible, time::Duration};

use axum::{
    Json,
    extract::{Path, Query, State},
    response::{
        IntoResponse, Response,
        sse::{self, KeepAlive, Sse},
    },
};
use futures_util::{StreamExt, stream};
use http::StatusCode;
use tokio::{sync::mpsc, time::Instant};

use super::app::{ApiError, App, AppState};
use crate::{
    clock::Moment,
    dataplane::xdp::{ChosenVips, Purpose, SampledPacket, Subscription, TooManyWatchers},
    host::threads,
    status::{
        capture::{Event, Packet},
        remedy,
        sources::{SampleCounts, Sources},
    },
    text::one_line,
};

/// A query's pairs, as a list because `vip` may be repeated.
type Parameters = Vec<(String, String)>;

struct Request {
    subscription: Subscription,
    window: Duration,
}

impl Request {
    fn read(app: &App, purpose: Purpose, parameters: Parameters) -> Result<Self, ApiError> {
        let mut request = Self {
            subscription: Subscription {
                purpose,
                vips: None,
                only_dropped: false,
            },
            window: Duration::from_secs(1),
        };
        let mut vips = Vec::new();
        for (key, value) in parameters {
            match (&*key, value.parse::<bool>(), value.parse::<u64>()) {
                ("vip", ..) => vips.push(
                    app.store
                        .inputs
                        .vips
                        .get(&value)
                        .ok_or_else(|| ApiError::no_such_vip(&value))?,
                ),
                ("drained", Ok(true), _) => {
                    request.subscription.vips.get_or_insert_default();
                    vips.extend(
                        app.store
                            .inputs
                            .vips
                            .all()
                            .into_iter()
                            .filter(|vip| vip.drain.is_some()),
                    );
                }
                ("drained", Ok(false), _) => {}
                ("dropped", Ok(only_dropped), _) => {
                    request.subscription.only_dropped = only_dropped;
                }
                ("seconds", _, Ok(seconds @ 1..=5)) => {
                    request.window = Duration::from_secs(seconds);
                }
                _ => {
                    let error = format!(
                        "cannot use `{}`; expected vip=NAME, dropped=true, drained=true or \
                         seconds=1 to 5",
                        one_line(&format!("{key}={value}"))
                    );
                    return Err(ApiError::new(StatusCode::BAD_REQUEST, error));
                }
            }
        }
        for vip in vips {
            let chosen: &mut ChosenVips = request.subscription.vips.get_or_insert_default();
            chosen.names.insert(vip.name.clone());
            chosen.prefixes.extend(vip.latest().prefixes.iter());
        }
        Ok(request)
    }
}

async fn watch(
    app: &App,
    subscription: Subscription,
) -> Result<mpsc::Receiver<SampledPacket>, ApiError> {
    let filter = app.store.inputs.filter.clone().ok_or_else(|| {
        ApiError::new(
            StatusCode::CONFLICT,
            "felis runs without XDP, and sees no packets",
        )
    })?;
    let watching = threads::blocking(move || filter.tap.watch(subscription)).await;
    watching
        .map_err(|_| ApiError::stopping())?
        .map_err(|error| {
            let status = if error.is::<TooManyWatchers>() {
                StatusCode::TOO_MANY_REQUESTS
            } else {
                StatusCode::INTERNAL_SERVER_ERROR
            };
            ApiError::new(status, format!("cannot sample packets: {error:#}"))
        })
}

pub async fn capture(
    State(app): AppState,
    Query(parameters): Query<Parameters>,
) -> Result<Response, ApiError> {
    let request = Request::read(&app, Purpose::Capture, parameters)?;
    let mut samples = watch(&app, request.subscription).await?;
    let started = Event::Started {
        blind_spot: app.store.blind_spot(),
    };
    let packets = stream::poll_fn(move |context| samples.poll_recv(context))
        .map(move |sampled| Event::Packet(Packet::of(sampled, &app.store)));
    let frames = stream::iter([started]).chain(packets).map(|event| {
        let json = serde_json::to_string(&event).unwrap_or_default();
        Ok::<_, Infallible>(sse::Event::default().data(json))
    });
    Ok(Sse::new(frames)
        .keep_alive(KeepAlive::default())
        .into_response())
}

pub async fn sources(
    State(app): AppState,
    Query(parameters): Query<Parameters>,
) -> Result<Json<Sources>, ApiError> {
    /// How long to wait for the last samples of a window.
    const LAG: Duration = Duration::from_millis(50);

    let Request {
        subscription,
        window,
    } = Request::read(&app, Purpose::Sources, parameters)?;
    let mut samples = watch(&app, subscription).await?;
    let end = Instant::now() + window;
    let last = Moment::from(end.into_std()).nanoseconds();
    let mut counts = SampleCounts::default();
    while let Ok(Some(sampled)) = tokio::time::timeout_at(end + LAG, samples.recv()).await
        && sampled.at < last
    {
        counts.add(&sampled);
    }
    let remedy = |sender, vip: Option<&_>| remedy::against(sender, vip, &app.store);
    Ok(Json(counts.finish(window, app.store.blind_spot(), remedy)))
}

pub async fn sources_of_vip(
    app: AppState,
    Path(name): Path<String>,
    Query(mut parameters): Query<Parameters>,
) -> Result<Json<Sources>, ApiError> {
    parameters.push(("vip".into(), name));
    sources(app, Query(parameters)).await
}
