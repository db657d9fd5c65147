//! The parts of the JSON Schema, which the tables put together.

use std::collections::BTreeSet;

use serde_json::{Map, Value as Json, json};

pub(super) struct Property {
    pub name: &'static str,
    pub description: &'static str,
    pub required: bool,
    pub schema: fn() -> Json,
}

pub(super) fn table(keys: &[Property]) -> Json {
    let describe = |key: &Property| {
        let mut schema = (key.schema)();
        schema["description"] = json!(key.description.trim());
        (key.name.to_owned(), schema)
    };
    json!({
        "type": ["object", "null"],
        "properties": keys.iter().map(describe).collect::<Map<_, _>>(),
        "required": keys.iter().filter(|key| key.required).map(|key| key.name).collect::<Vec<_>>(),
        "patternProperties": { r"^(x-|\.|\$schema$)": true },
        "additionalProperties": false,
    })
}

/// The words themselves, for an editor to offer, or any spelling of them, or a placeholder.
pub(super) fn keywords(words: &[&str]) -> Json {
    let letter = |c: char| match c {
        '_' | '-' => "[-_]?".to_owned(),
        _ => format!("[{}{}]", c.to_ascii_lowercase(), c.to_ascii_uppercase()),
    };
    let spellings: Vec<String> = words
        .iter()
        .map(|word| word.chars().map(letter).collect())
        .collect();
    let pattern = format!("^({})?$|%\\{{", spellings.join("|"));
    json!({ "anyOf": [{ "enum": words }, { "type": "string", "pattern": pattern }] })
}

/// The keys, at any depth, under which nothing is secret in any table.
pub(super) fn harmless_keys(schema: &Json) -> BTreeSet<String> {
    let all = keys_with_secrecy(schema);
    let is_secret = |name: &str| all.contains(&(name, true));
    all.iter()
        .filter(|(name, _)| !is_secret(name))
        .map(|(name, _)| (*name).into())
        .collect()
}

fn keys_with_secrecy(schema: &Json) -> BTreeSet<(&str, bool)> {
    let mut keys = BTreeSet::new();
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        let is_secret = property["writeOnly"] == true || property["items"]["writeOnly"] == true;
        keys.insert((name.as_str(), is_secret));
        keys.extend(keys_with_secrecy(property));
        keys.extend(keys_with_secrecy(&property["items"]));
    }
    keys
}
