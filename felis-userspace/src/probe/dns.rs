//! `dns`: every name gets NOERROR and an answer.

use std::sync::Arc;

use hickory_proto::op::ResponseCode;

use super::{
    cache::BuildCache,
    dns_client,
    error::failed,
    prober::{Attempt, Built, Prober, Probing},
};
use crate::config::Dns;

pub(super) fn build(spec: Arc<Dns>, _: &mut BuildCache) -> Built {
    Ok(Box::new(spec))
}

impl Prober for Arc<Dns> {
    fn probe<'a>(&'a mut self, attempt: &'a mut Attempt) -> Probing<'a> {
        Box::pin(async {
            for query in &self.queries {
                let reply = dns_client::exchange(self.server, query, attempt).await?;
                let problem = match reply.metadata.response_code {
                    ResponseCode::NoError if !reply.answers.is_empty() => continue,
                    ResponseCode::NoError => "NOERROR with no answer".into(),
                    code => format!("{code:?}").to_uppercase(),
                };
                return failed(format!(
                    "{} {}: {problem}",
                    query.name(),
                    query.query_type()
                ));
            }
            Ok("answered".into())
        })
    }
}
