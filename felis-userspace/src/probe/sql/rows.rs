//! A query's result, as the JSON that `result_jq` gets.

use serde_json::{Map, Value};

use crate::config::limits;

pub struct Column {
    pub name: String,
    pub kind: Kind,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Number,
    Boolean,
    Text,
}

/// The first rows of a query's last result. The rest are only counted.
pub struct Rows {
    most: usize,
    columns: Vec<Column>,
    count: usize,
    /// The objects so far, with commas between them.
    json: String,
}

impl Rows {
    pub fn new(most: usize) -> Self {
        Self {
            most,
            columns: Vec::new(),
            count: 0,
            json: String::new(),
        }
    }

    /// Starts a result.
    pub fn set_columns(&mut self, columns: Vec<Column>) {
        *self = Self {
            columns,
            ..Self::new(self.most)
        };
    }

    /// Adds a row. Each value is text, or `None` for NULL.
    pub fn push(&mut self, values: &[Option<&[u8]>]) {
        self.count += 1;
        if self.count > self.most || self.json.len() > limits::REPLY_BYTES {
            return;
        }
        let fields = self.columns.iter().zip(values).map(|(column, value)| {
            (
                column.name.clone(),
                value.map_or(Value::Null, |text| column.kind.read(text)),
            )
        });
        if self.count > 1 {
            self.json.push(',');
        }
        self.json += &Value::Object(fields.collect::<Map<_, _>>()).to_string();
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// The rows as a JSON array. `None` past the limit for a reply.
    pub fn to_json(&self) -> Option<String> {
        (self.json.len() <= limits::REPLY_BYTES).then(|| format!("[{}]", self.json))
    }
}

impl Kind {
    fn read(self, bytes: &[u8]) -> Value {
        let text = String::from_utf8_lossy(bytes);
        let number = match self {
            Self::Boolean => return (text == "t").into(),
            Self::Text => None,
            // Not JSON's own syntax, which has no zeros in front.
            Self::Number => (text
                .parse::<i128>()
                .ok()
                .and_then(serde_json::Number::from_i128))
            .or_else(|| serde_json::Number::from_f64(text.parse().ok()?)),
        };
        number.map_or_else(|| text.into(), Value::Number)
    }
}
