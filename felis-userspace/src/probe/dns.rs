//! `dns`: every name gets the answer that is expected.

use std::sync::Arc;

use super::{
    cache::BuildCache,
    dialer::Dialer,
    dns_answer,
    dns_client::Question,
    error::{Detail, ProbeError, failed},
    prober::{Attempt, Built, Prober, Probing, Weight},
    resolve, tls,
};
use crate::{
    config::{self, DnsTransport},
    text::count,
};

struct Dns {
    spec: Arc<config::Dns>,
    tls: Option<tls::Client>,
}

pub(super) fn build(spec: Arc<config::Dns>, cache: &mut BuildCache) -> Built {
    // Servers disagree on the name for ALPN, and none insists on one.
    let tls = cache.tls.client(spec.tls.as_ref(), None)?;
    Ok(Box::new(Dns { spec, tls }))
}

impl Prober for Dns {
    fn probe<'a>(&'a mut self, attempt: &'a mut Attempt) -> Probing<'a> {
        Box::pin(self.ask_all(attempt))
    }

    fn weight(&self) -> Weight {
        Weight::with_tls(self.tls.is_some())
    }
}

impl Dns {
    async fn ask_all(&self, attempt: &mut Attempt) -> Result<Detail, ProbeError> {
        let spec = &*self.spec;
        let mut first_answer = None;
        for query in &spec.queries {
            let question = Question::new(query, spec.recursion_desired)?;
            let reply = if spec.transport == DnsTransport::Udp {
                let address = resolve::first(&spec.server.host, None, attempt).await?;
                question
                    .ask((address, spec.server.port).into(), attempt)
                    .await?
            } else {
                // A server need not take a second question on one connection.
                let dialer = Dialer {
                    server: &spec.server,
                    proxy_protocol: spec.proxy_protocol,
                    tls: self.tls.as_ref(),
                    is_http2: false,
                };
                let stream = dialer.open(attempt).await?;
                question.ask_over(stream, &spec.server, attempt).await?
            };

            let subject = format!("{} {}", query.name(), query.query_type());
            match dns_answer::judge(&reply, query, spec) {
                Ok(answer) => first_answer.get_or_insert_with(|| format!("{subject}: {answer}")),
                Err(problem) => return failed(format!("{subject}: {problem}")),
            };
        }

        let answer = first_answer.unwrap_or_default();
        Ok(match spec.queries.len() - 1 {
            0 => answer.into(),
            more => format!("{answer}; and {}", count(more, "more name")).into(),
        })
    }
}
