//! Whether a DNS reply is what a check expects.

use std::net::IpAddr;

use hickory_proto::{
    op::{Message, Query, ResponseCode},
    rr::{RData, Record, RecordType},
};

use crate::{config::Dns, text::some_of};

/// Says what the reply holds or, with that, what is wrong with it.
pub fn judge(reply: &Message, query: &Query, spec: &Dns) -> Result<String, String> {
    let expected = &spec.expected;
    let code = reply.metadata.response_code;
    if code != expected.code {
        return Err(format!(
            "{}, expected {}",
            code_name(code),
            code_name(expected.code)
        ));
    }
    let seen = if reply.answers.is_empty() {
        code_name(code)
    } else {
        some_of(reply.answers.iter().map(|record| describe(record, query)))
    };

    if code == ResponseCode::NoError && reply.answers.is_empty() {
        return Err("NOERROR with no answer".into());
    }
    if code == ResponseCode::NoError && !is_whole(reply, query, spec) {
        return Err(format!(
            "{seen}, which leads to no {} record",
            query.query_type()
        ));
    }
    if expected.is_authoritative && !reply.metadata.authoritative {
        return Err(format!("{seen}, expected an authoritative answer"));
    }

    let mut all = reply.answers.iter().map(|record| &record.data);
    let is_missing = |wanted: &&String| !all.clone().any(|data| is_same(data, wanted));
    if let Some(missing) = expected.data.iter().find(is_missing) {
        return Err(format!("{seen}, expected {missing}"));
    }
    if let Some(regex) = &expected.regex
        && !all.any(|data| regex.is_match(data.to_string().as_bytes()))
    {
        return Err(format!(
            "{seen}, expected a match of \"{}\"",
            regex.as_str()
        ));
    }
    Ok(seen)
}

fn code_name(code: ResponseCode) -> String {
    format!("{code:?}").to_uppercase()
}

fn describe(record: &Record, query: &Query) -> String {
    if record.record_type() == query.query_type() {
        record.data.to_string()
    } else {
        format!("{} {}", record.record_type(), record.data)
    }
}

/// Whether the answer has what was asked for. A server that does not recurse has also done its
/// part with a CNAME that leaves its zones, and then sends no SOA (RFC 2308, section 2.2).
fn is_whole(reply: &Message, query: &Query, spec: &Dns) -> bool {
    let has = |records: &[Record], kind| records.iter().any(|record| record.record_type() == kind);
    let has_recursed = spec.recursion_desired && reply.metadata.recursion_available;
    query.query_type() == RecordType::ANY
        || has(&reply.answers, query.query_type())
        || !has_recursed
            && has(&reply.answers, RecordType::CNAME)
            && !has(&reply.authorities, RecordType::SOA)
}

/// Whether a record's data is `wanted`. That is as `dig +short` prints it, where quotes, final dots
/// and the case of names may differ.
fn is_same(data: &RData, wanted: &str) -> bool {
    fn words(text: &str) -> impl Iterator<Item = String> {
        let words = text.split_whitespace();
        words.map(|word| {
            word.trim_matches('"')
                .trim_end_matches('.')
                .to_ascii_lowercase()
        })
    }

    if let Some(address) = data.ip_addr() {
        return wanted.trim().parse::<IpAddr>() == Ok(address);
    }
    let text = data.to_string();
    if data.record_type() != RecordType::TXT {
        return words(&text).eq(words(wanted));
    }
    let unquoted = wanted
        .strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'));
    text == wanted || unquoted.is_some_and(|strings| text == strings.replace("\" \"", ""))
}
