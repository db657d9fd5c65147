//! A file of any format as TOML, whatever its keys mean, and with its placeholders as they are.

use std::path::Path;

use toml_edit::{ArrayOfTables, Item, Table, Value, value};

use super::{
    declare::is_ignored,
    document::{Format, Kind, Node, Span},
    inputs::Inputs,
    load::finish,
    problem::InvalidConfig,
    reader::Reader,
};

pub fn transcribe(
    path: &Path,
    format: Option<Format>,
    inputs: &mut dyn Inputs,
) -> Result<Table, InvalidConfig> {
    let mut reader = Reader::new(inputs, path);
    let table = reader.parse_file(path, format, |document, reader| {
        let Item::Table(mut root) = item(&document.root) else {
            return reader.refuse(Span::default(), "the file holds no table of keys");
        };
        // Such keys only hold anchors, which have been applied.
        root.retain(|key, _| !is_ignored(key));
        Some(root)
    });
    let (table, _warnings) = finish(table, reader)?;
    Ok(table)
}

fn item(node: &Node) -> Item {
    match &node.kind {
        Kind::Null => Item::None,
        Kind::Text(text) => scalar(text),
        Kind::List(items) => list(items.iter().map(item).collect()),
        Kind::Table(entries) => {
            let pairs = entries
                .iter()
                .filter_map(|entry| Some((entry.key.raw()?, item(&entry.value))));
            let mut table: Table = pairs.filter(|(_, item)| !item.is_none()).collect();
            table.set_implicit(true);
            Item::Table(table)
        }
    }
}

fn list(items: Vec<Item>) -> Item {
    if !items.is_empty() && items.iter().all(Item::is_table) {
        let tables = items.into_iter().filter_map(|item| item.into_table().ok());
        return Item::ArrayOfTables(tables.collect::<ArrayOfTables>());
    }
    value(
        items
            .into_iter()
            .filter_map(|item| item.into_value().ok())
            .collect::<Value>(),
    )
}

/// Quotes make no difference to felis, so they are left off only where that keeps the very text.
fn scalar(text: &str) -> Item {
    match (text.parse::<i64>(), text.parse::<bool>()) {
        (Ok(number), _) if number.to_string() == text => value(number),
        (_, Ok(flag)) => value(flag),
        _ => value(text),
    }
}
