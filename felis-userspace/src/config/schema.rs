//! The JSON Schema of a file, gathered from the tables that read it.

use std::{collections::BTreeSet, sync::LazyLock};

use serde_json::{Map, Value as Json, json};

use super::{FileTable, reader::Value};

/// The schema of a whole file.
pub fn schema() -> Json {
    let mut schema = FileTable::schema();
    schema["$schema"] = json!("https://json-schema.org/draft/2020-12/schema");
    schema["title"] = json!("felis configuration");
    schema
}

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
        "patternProperties": { "^(x-|\\.)": true },
        "additionalProperties": false,
    })
}

/// The words themselves, for an editor to offer, or any spelling of them, or a placeholder.
pub(super) fn keywords(words: &[&str]) -> Json {
    let letter = |c: char| match c {
        '_' => "[-_]?".to_owned(),
        _ => format!("[{}{}]", c.to_ascii_lowercase(), c.to_ascii_uppercase()),
    };
    let spellings: Vec<String> = words
        .iter()
        .map(|word| word.chars().map(letter).collect())
        .collect();
    let pattern = format!("^({})?$|%\\{{", spellings.join("|"));
    json!({ "anyOf": [{ "enum": words }, { "type": "string", "pattern": pattern }] })
}

/// The keys under which nothing is secret.
pub(super) static HARMLESS_KEYS: LazyLock<BTreeSet<String>> = LazyLock::new(|| {
    fn collect(schema: &Json, keys: &mut BTreeSet<String>) {
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            if property["writeOnly"] != true && property["items"]["writeOnly"] != true {
                keys.insert(name.clone());
                collect(property, keys);
                collect(&property["items"], keys);
            }
        }
    }
    let mut keys = BTreeSet::new();
    collect(&FileTable::schema(), &mut keys);
    keys
});
