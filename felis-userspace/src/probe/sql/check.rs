//! Running a check's queries, on a connection that is new or kept.

use std::sync::Arc;

use super::{mysql, mysql_backoff::LoginBackoff, postgres, rows::Rows, wire::Error};
use crate::{
    config::{self, SqlDriver, SqlQuery},
    probe::{
        cache::BuildCache,
        error::{Detail, ProbeError},
        keep_alive::KeepAliveExpiry,
        prober::{Attempt, Built, Prober, Probing, Weight},
        resolve,
        scram::Credentials,
        tls,
    },
    text::{count, some_of},
};

struct Sql {
    spec: Arc<config::Sql>,
    tls: Option<tls::Client>,
    scram: Credentials,
    mysql_backoff: LoginBackoff,
    kept: Option<(Connection, KeepAliveExpiry)>,
}

enum Connection {
    Mysql(mysql::Connection),
    Postgres(postgres::Connection),
}

pub(in crate::probe) fn build(spec: Arc<config::Sql>, cache: &mut BuildCache) -> Built {
    for filter in spec.queries.iter().filter_map(|query| query.jq.as_ref()) {
        cache.jq.verify("result_jq", filter)?;
    }
    Ok(Box::new(Sql {
        tls: cache.tls.client(spec.tls.as_ref(), None)?,
        scram: postgres::credentials(&spec),
        spec,
        mysql_backoff: LoginBackoff::default(),
        kept: None,
    }))
}

impl Prober for Sql {
    fn probe<'a>(&'a mut self, attempt: &'a mut Attempt) -> Probing<'a> {
        Box::pin(self.run(attempt))
    }

    fn holds_connection(&self) -> bool {
        self.kept.is_some() || self.mysql_backoff.has_unfinished()
    }

    fn weight(&self) -> Weight {
        if self.spec.queries.iter().any(|query| query.jq.is_some()) {
            Weight::Helper
        } else {
            Weight::Handshake
        }
    }
}

/// The query that has failed, and how.
struct FailedQuery {
    position: usize,
    fault: Error,
}

impl Sql {
    async fn run(&mut self, attempt: &mut Attempt) -> Result<Detail, ProbeError> {
        let mut result = None;
        match self.kept.take() {
            Some((connection, expiry)) if expiry.has_run_out() => connection.close().await,
            Some((connection, expiry)) => {
                expiry.remind(attempt);
                result = Some(self.query_all(connection, expiry, attempt).await);
            }
            None => {}
        }

        let result = match result {
            // The server may have closed a kept connection while it was idle, which is no failure.
            None
            | Some(Err(FailedQuery {
                position: 0,
                fault: Error::Broken(ProbeError::Failed(_)),
            })) => {
                let connection = self.connect(attempt).await?;
                self.query_all(connection, KeepAliveExpiry::new(attempt), attempt)
                    .await
            }
            Some(result) => result,
        };
        result.map_err(|FailedQuery { position, fault }| {
            fault.during(&format!("query {}", self.spec.queries[position].name))
        })
    }

    async fn connect(&mut self, attempt: &mut Attempt) -> Result<Connection, ProbeError> {
        attempt.so_far = None;
        self.mysql_backoff.wait_for_turn(attempt).await?;
        let stream = resolve::connect(&self.spec.server, attempt).await?;
        stream.set_nodelay(true).ok();
        attempt.doing = "waiting for the server's first words";
        let tls = self.tls.as_ref();
        let opened = match self.spec.driver {
            SqlDriver::Mysql => self
                .mysql_backoff
                .open(stream, self.spec.clone(), tls.cloned(), attempt)
                .await
                .map(Connection::Mysql),
            SqlDriver::Postgres => {
                postgres::Connection::open(stream, &self.spec, tls, &mut self.scram, attempt)
                    .await
                    .map(Connection::Postgres)
            }
        };
        opened.map_err(|fault| fault.during("cannot log in"))
    }

    async fn query_all(
        &mut self,
        mut connection: Connection,
        expiry: KeepAliveExpiry,
        attempt: &mut Attempt,
    ) -> Result<Detail, FailedQuery> {
        let mut counts = Vec::new();
        for (position, query) in self.spec.queries.iter().enumerate() {
            match connection.query(query, self.spec.max_rows, attempt).await {
                Ok(rows) => counts.push(format!("{} gave {}", query.name, count(rows, "row"))),
                Err(fault) => {
                    // The connection may be left in a transaction that has failed.
                    connection.close().await;
                    return Err(FailedQuery { position, fault });
                }
            }
        }

        if self.spec.keep_alive {
            self.kept = Some((connection, expiry));
        } else {
            connection.close().await;
        }
        Ok(some_of(counts).into())
    }
}

impl Connection {
    /// Runs one query, and returns the number of rows.
    async fn query(
        &mut self,
        query: &SqlQuery,
        max_rows: usize,
        attempt: &mut Attempt,
    ) -> Result<usize, Error> {
        attempt.doing = "waiting for a query's result";
        attempt.so_far = Some(format!("that is query {}", query.name));
        let mut rows = Rows::new(if query.jq.is_some() { max_rows } else { 0 });
        let statement = query.statement.expose();
        match self {
            Self::Mysql(connection) => connection.query(statement, &mut rows).await?,
            Self::Postgres(connection) => connection.query(statement, &mut rows).await?,
        }

        if let Some(filter) = &query.jq {
            attempt.doing = "running `result_jq`";
            let too_large =
                || Error::Refused("the rows are past the limit of 1 MiB; lower `max_rows`".into());
            let json = rows.to_json().ok_or_else(too_large)?;
            let jq = &attempt.environment.jq;
            let verdict = jq
                .evaluate("result_jq", filter, json.as_bytes(), &attempt.stopwatch)
                .await;
            verdict.map_err(|error| match error {
                ProbeError::Failed(detail) => Error::Refused(format!(
                    "{detail}; the rows are {}",
                    attempt.quote(json.as_bytes())
                )),
                other => Error::Broken(other),
            })?;
        }
        Ok(rows.count())
    }

    async fn close(self) {
        match self {
            Self::Mysql(connection) => connection.close().await,
            Self::Postgres(connection) => connection.close().await,
        }
    }
}
