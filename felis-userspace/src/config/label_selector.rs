//! A Kubernetes label selector.

use std::{collections::BTreeMap, fmt, sync::LazyLock};

use regex_automata::meta::Regex;

use super::{
    document::{Kind, Node},
    reader::{Reader, Value},
    value::At,
};

/// A selector as `kubectl --selector` takes it. A file may also give a table of labels.
#[derive(Clone, Debug, PartialEq)]
pub struct LabelSelector(String);

/// Only the API server applies a selector, but a mistake should show before it is rolled out.
static SYNTAX: LazyLock<Regex> = LazyLock::new(|| {
    let word = "[A-Za-z0-9](?:[-A-Za-z0-9_.]*[A-Za-z0-9])?";
    let (key, value) = (format!("(?:{word}/)?{word}"), format!(" *(?:{word})? *"));
    let test = format!(r" *(?:==?|!=){value}| +(?:in|notin) *\({value}(?:,{value})*\)");
    let requirement = format!(" *(?:! *{key}|{key}(?:{test})?) *");
    Regex::new(&format!("^{requirement}(?:,{requirement})*$")).expect("it is well formed")
});

impl Value for LabelSelector {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let text = if matches!(node.kind, Kind::Table(_)) {
            let labels = BTreeMap::<String, At<String>>::read(node, reader)?.into_iter();
            let labels = labels.map(|(key, value)| format!("{key}={}", value.value));
            labels.collect::<Vec<_>>().join(",")
        } else {
            reader.text(node)?.trim().to_owned()
        };
        if !SYNTAX.is_match(&text) {
            let message = "expected a label selector, such as `kubernetes.io/os=linux` or \
                           `zone in (a, b), !spare`";
            return reader.refuse(node.span, message);
        }
        Some(Self(text))
    }

    fn schema() -> serde_json::Value {
        serde_json::json!({ "type": ["string", "object"] })
    }
}

impl fmt::Display for LabelSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
