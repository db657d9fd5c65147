//! The file that an import gives, and ways to read and edit its tables.

use std::fmt;

use toml_edit::{DocumentMut, Item, Table, Value};

pub struct Draft {
    pub root: Table,
    /// What could not be carried over, or now differs. None has a value that may be a secret.
    pub notes: Vec<String>,
}

impl fmt::Display for Draft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let document = DocumentMut::from(self.root.clone()).to_string();
        f.write_str(document.trim_start())
    }
}

pub trait TableExt {
    /// A scalar's text. As in the file, an empty one is none.
    fn text(&self, key: &str) -> Option<String>;

    /// The table of this name, which is made if there is none. It is not shown while it is empty.
    fn child(&mut self, key: &str) -> &mut Table;

    /// Sets a key, with a comment that says why.
    fn spell_out(&mut self, key: &str, value: impl Into<Value>, why: &str);

    /// The one table of this name, or each of a list.
    fn tables_mut(&mut self, key: &str) -> Vec<&mut Table>;
}

impl TableExt for Table {
    fn text(&self, key: &str) -> Option<String> {
        let text = match self.get(key)?.as_value()? {
            Value::String(text) => text.value().clone(),
            Value::Integer(number) => number.value().to_string(),
            Value::Boolean(flag) => flag.value().to_string(),
            _ => return None,
        };
        Some(text).filter(|text| !text.is_empty())
    }

    fn child(&mut self, key: &str) -> &mut Table {
        if !self.contains_table(key) {
            let mut table = Self::new();
            table.set_implicit(true);
            self.insert(key, Item::Table(table));
        }
        self[key]
            .as_table_mut()
            .expect("it has just been made a table")
    }

    fn spell_out(&mut self, key: &str, value: impl Into<Value>, why: &str) {
        self.insert(
            key,
            Item::Value(value.into().decorated(" ", format!("  # {why}"))),
        );
    }

    fn tables_mut(&mut self, key: &str) -> Vec<&mut Table> {
        match self.get_mut(key) {
            Some(Item::Table(table)) => vec![table],
            Some(Item::ArrayOfTables(tables)) => tables.iter_mut().collect(),
            _ => Vec::new(),
        }
    }
}

/// Switches dropping off, since neither of the other programs has a filter.
pub fn keep_packets(policy: &mut Table) {
    if !policy.contains_key("drop_after") {
        policy.spell_out(
            "drop_after",
            "never",
            "remove this to drop a withdrawn VIP's packets",
        );
    }
}
