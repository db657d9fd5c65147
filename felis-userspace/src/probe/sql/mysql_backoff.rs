//! Keeping a check's logins below MySQL's `max_connect_errors`.
//!
//! A login outlives a probe that times out, and the next probe waits for it. Some logins cannot be
//! taken to their end, as when TLS finds no common cipher. Each of those doubles the wait for the
//! next, with no upper limit, because the server's count never decays.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use tokio::{net::TcpStream, task::JoinSet};

use super::{
    mysql::Connection,
    mysql_login::{self, LoginError},
    wire::Error,
};
use crate::{
    config::Sql,
    engine::Measurements,
    probe::{
        error::{ProbeError, failed},
        prober::Attempt,
        tls,
    },
    text::age,
};

/// The least time that a login is given. It is the server's own default `connect_timeout`.
const MIN_LOGIN_TIMEOUT: Duration = Duration::from_secs(10);

type LoginFuture = BoxFuture<'static, (Result<Connection, LoginError>, Measurements)>;

#[derive(Default)]
pub struct LoginBackoff {
    /// How many the server may have counted since the last that succeeded.
    broken_off: u32,
    last_started: Option<Instant>,
    /// Why the last was broken off, if it was.
    last_error: Option<String>,
    /// The login of a probe that has timed out. It ends if this is dropped.
    unfinished: JoinSet<Result<(), LoginError>>,
}

impl LoginBackoff {
    pub fn has_unfinished(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// Fails unless another login may begin.
    pub async fn wait_for_turn(&mut self, attempt: &mut Attempt) -> Result<(), ProbeError> {
        attempt.doing = "waiting for the server to answer an earlier login";
        let timeout = self.time_left_of(self.backoff().max(MIN_LOGIN_TIMEOUT));
        match tokio::time::timeout(timeout, self.unfinished.join_next()).await {
            Ok(Some(Ok(result))) => self.note(result.as_ref().err()),
            Ok(_) => {}
            Err(_) => {
                self.unfinished = JoinSet::new();
                self.broken_off += 1;
                return Ok(());
            }
        }

        let wait = self.time_left_of(self.backoff());
        match &self.last_error {
            // The first may be no more than a restart of the server.
            Some(error) if self.broken_off > 1 && !wait.is_zero() => failed(format!(
                "next login in {}, or MySQL would block this host: {error}",
                age(wait + Duration::from_secs(1))
            )),
            _ => Ok(()),
        }
    }

    pub async fn open(
        &mut self,
        stream: TcpStream,
        spec: Arc<Sql>,
        tls: Option<tls::Client>,
        attempt: &mut Attempt,
    ) -> Result<Connection, Error> {
        self.last_started = Some(Instant::now());
        attempt.doing = "logging in";
        let mut own = attempt.clone();
        let login = Box::pin(async move {
            let result = mysql_login::open(stream, &spec, tls.as_ref(), &mut own).await;
            (result, own.measurements)
        });

        let result;
        (result, attempt.measurements) = FinishOnDrop {
            login: Some(login),
            tasks: &mut self.unfinished,
        }
        .run()
        .await;
        self.note(result.as_ref().err());
        result.map_err(|failure| failure.error)
    }

    fn backoff(&self) -> Duration {
        Duration::from_secs(2_u32.saturating_pow(self.broken_off).into())
    }

    /// What remains of a time that began with the last login.
    fn time_left_of(&self, time: Duration) -> Duration {
        self.last_started.map_or(Duration::ZERO, |started| {
            time.saturating_sub(started.elapsed())
        })
    }

    fn note(&mut self, failure: Option<&LoginError>) {
        self.last_error = None;
        match failure {
            None => self.broken_off = 0,
            Some(LoginError {
                is_broken_off: true,
                error: Error::Broken(ProbeError::Failed(detail)),
            }) => {
                self.broken_off += 1;
                self.last_error = Some(detail.clone());
            }
            Some(_) => {}
        }
    }
}

/// Runs a login as part of its probe, and as a task of its own if the probe is dropped.
struct FinishOnDrop<'a> {
    login: Option<LoginFuture>,
    tasks: &'a mut JoinSet<Result<(), LoginError>>,
}

impl FinishOnDrop<'_> {
    async fn run(mut self) -> (Result<Connection, LoginError>, Measurements) {
        let ended = self.login.as_mut().expect("only dropping takes it").await;
        self.login = None;
        ended
    }
}

impl Drop for FinishOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(login) = self.login.take() {
            self.tasks.spawn(async {
                login.await.0?.close().await;
                Ok(())
            });
        }
    }
}
