//! Lists one kind of object, and then watches it, for ever.

use std::{collections::BTreeMap, fmt::Debug, pin::pin, sync::Arc, time::Duration};

use futures_util::TryStreamExt;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ListParams, WatchEvent, WatchParams},
};
use serde::de::DeserializeOwned;
use tokio::{sync::mpsc, time::Instant};

use super::client::{REQUEST_TIMEOUT, RequestError, answer_to};
use crate::{backoff::Backoff, config::Name, source::WatchHealth};

/// How many objects to list at once. Each is many times the size of its summary.
const PAGE: u32 = 200;
const LIST_TIMEOUT: Duration = Duration::from_secs(30);
/// After how long the server ends a watch. A quiet one that it does not end has lost its
/// connection.
const WATCH_SECONDS: u32 = 30;
const FIRST_RETRY: Duration = Duration::from_millis(250);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);

/// What felis keeps of an object.
pub trait Summary: Sized + Send + 'static {
    type Object: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync;

    /// The API for these objects. `scope` is a namespace or, for what has none, a name or a label
    /// selector. `None` is everything.
    fn api(client: Client, scope: Option<&str>) -> Api<Self::Object>;

    fn labels(_scope: Option<&str>) -> Option<String> {
        None
    }

    fn fields(_scope: Option<&str>) -> Option<String> {
        None
    }

    /// An object's summary. `None` if it is of no interest.
    fn of(object: Self::Object) -> Option<Self>;
}

/// A change to the objects, which are known as `NAMESPACE/NAME`.
pub enum Change<T> {
    /// A full list of the objects in a namespace or, without one, of all.
    Listed {
        namespace: Option<String>,
        objects: Vec<(Name, T)>,
        is_first: bool,
    },
    Put(Name, T),
    Gone(Name),
}

impl<T> Change<T> {
    /// This change as edits to a map that has the `known` keys.
    pub fn into_edits<'a>(self, known: impl Iterator<Item = &'a Name>) -> Vec<(Name, Option<T>)> {
        match self {
            Self::Put(name, object) => vec![(name, Some(object))],
            Self::Gone(name) => vec![(name, None)],
            Self::Listed {
                namespace, objects, ..
            } => {
                let start = namespace.map(|name| name + "/").unwrap_or_default();
                let old = known.filter(|name| name.starts_with(&start));
                let new = objects
                    .into_iter()
                    .map(|(name, object)| (name, Some(object)));
                old.map(|name| (name.clone(), None)).chain(new).collect()
            }
        }
    }

    pub fn apply_to(self, objects: &mut BTreeMap<Name, T>) {
        for (name, object) in self.into_edits(objects.keys()) {
            match object {
                Some(object) => objects.insert(name, object),
                None => objects.remove(&name),
            };
        }
    }

    pub fn is_first_list(&self) -> bool {
        matches!(self, Self::Listed { is_first: true, .. })
    }
}

/// Lists and watches, until nobody receives the changes.
pub fn follow<T: Summary, Update: From<Change<T>> + Send>(
    client: &Client,
    scope: Option<&str>,
    watch_health: &Arc<WatchHealth>,
    updates: &mpsc::Sender<Update>,
) -> impl Future<Output = ()> + use<T, Update> {
    let kind = T::Object::plural(&());
    let what = match scope {
        Some(scope) => format!("{kind} ({scope})"),
        None => kind.into(),
    };
    watch_health.expect(&what);
    let mut watcher = Watcher::<T, Update> {
        api: T::api(client.clone(), scope),
        scope: scope.map(Into::into),
        what,
        watch_health: watch_health.clone(),
        updates: updates.clone(),
        has_listed: false,
        backoff: Backoff::new(FIRST_RETRY, MAX_RETRY_DELAY),
    };
    async move { watcher.run().await }
}

struct Watcher<T: Summary, Update> {
    api: Api<T::Object>,
    scope: Option<String>,
    what: String,
    watch_health: Arc<WatchHealth>,
    updates: mpsc::Sender<Update>,
    has_listed: bool,
    backoff: Backoff,
}

impl<T: Summary, Update: From<Change<T>> + Send> Watcher<T, Update> {
    async fn run(&mut self) {
        while !self.updates.is_closed() {
            let Err(error) = self.list_and_watch().await;
            // That only means that the server has forgotten how far we were.
            if error.status != RequestError::GONE
                && self.watch_health.note_error(&self.what, error.to_string())
            {
                tracing::warn!("cannot follow {}: {error}; felis keeps trying", self.what);
            }
            // Every node has lost the server at once, and they should not all come back at once.
            tokio::time::sleep(self.backoff.next_delay().mul_f32(0.5 + fastrand::f32())).await;
        }
    }

    async fn list_and_watch(&mut self) -> Result<std::convert::Infallible, RequestError> {
        let mut version = self.list().await?;
        loop {
            // The server may end each watch at once, as it does while it shuts down.
            let earliest = Instant::now() + FIRST_RETRY;
            self.watch(&mut version).await?;
            tokio::time::sleep_until(earliest).await;
        }
    }

    /// Lists the objects, and returns the version to watch from.
    async fn list(&mut self) -> Result<String, RequestError> {
        let mut parameters = ListParams {
            label_selector: T::labels(self.scope.as_deref()),
            field_selector: T::fields(self.scope.as_deref()),
            limit: Some(PAGE),
            ..ListParams::default()
        };
        let mut objects = Vec::new();
        let version = loop {
            let page = answer_to(self.api.list(&parameters), LIST_TIMEOUT).await?;
            for object in page.items {
                let name = name_of(&object);
                objects.extend(T::of(object).map(|summary| (name, summary)));
            }
            parameters.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if parameters.continue_token.is_none() {
                break page.metadata.resource_version.unwrap_or_default();
            }
        };

        let listed = Change::Listed {
            namespace: self.api.namespace().map(Into::into),
            objects,
            is_first: !std::mem::replace(&mut self.has_listed, true),
        };
        self.updates.send(listed.into()).await.ok();
        Ok(version)
    }

    async fn watch(&mut self, version: &mut String) -> Result<(), RequestError> {
        let parameters = WatchParams {
            label_selector: T::labels(self.scope.as_deref()),
            field_selector: T::fields(self.scope.as_deref()),
            timeout: Some(WATCH_SECONDS),
            ..WatchParams::default()
        };
        let timeout = Duration::from_secs(WATCH_SECONDS.into()) + REQUEST_TIMEOUT;
        let deadline = Instant::now() + timeout;
        let events = answer_to(self.api.watch(&parameters, version), REQUEST_TIMEOUT).await?;
        let mut events = pin!(events);

        // A refusal comes as the first event, so only a watch without one counts as an answer.
        let mut next = answer_to(events.try_next(), FIRST_RETRY).await;
        if next.as_ref().is_err_and(|error| error.is_timeout) {
            self.note_answer();
            next = answer_to(events.try_next(), timeout).await;
        }
        while let Some(event) = next? {
            self.pass_on(event, version).await?;
            self.note_answer();
            let left = deadline.saturating_duration_since(Instant::now());
            next = answer_to(events.try_next(), left.max(REQUEST_TIMEOUT)).await;
        }
        Ok(())
    }

    async fn pass_on(
        &mut self,
        event: WatchEvent<T::Object>,
        version: &mut String,
    ) -> Result<(), RequestError> {
        let (object, is_deleted) = match event {
            WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, false),
            WatchEvent::Deleted(object) => (object, true),
            WatchEvent::Bookmark(bookmark) => {
                *version = bookmark.metadata.resource_version;
                return Ok(());
            }
            WatchEvent::Error(status) => return Err(kube::Error::Api(status).into()),
        };
        *version = object.resource_version().unwrap_or_default();
        let name = name_of(&object);
        let change = match T::of(object) {
            Some(summary) if !is_deleted => Change::Put(name, summary),
            _ => Change::Gone(name),
        };
        self.updates.send(change.into()).await.ok();
        Ok(())
    }

    fn note_answer(&mut self) {
        self.backoff.reset();
        if self.watch_health.note_answer(&self.what) {
            tracing::info!("following {} again", self.what);
        }
    }
}

fn name_of(object: &impl Resource) -> Name {
    match object.namespace() {
        Some(namespace) => format!("{namespace}/{}", object.name_any()).into(),
        None => object.name_any().into(),
    }
}
