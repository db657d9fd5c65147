//! The `sql` table.

use super::{
    scope::Scope,
    tls::{Tls, table_with_tls},
};
use crate::config::{
    Endpoint, Host, Name, Secret,
    declare::{keywords, table},
    limits,
    reader::{Key, Reader},
    value::{Port, Positive},
};

keywords!(SqlDriver {
    Mysql = "mysql",
    Postgres = "postgres",
});

table_with_tls!(SqlTable {
    /// mysql, which is for MariaDB too, or postgres.
    driver: SqlDriver = required,
    /// Where to connect. Default: the VIP.
    host: Host,
    /// Default 3306 for mysql, and 5432 for postgres.
    port: Port,
    /// Whom to log in as.
    user: String = required,
    /// Default: none.
    password: Secret,
    /// Default: none for mysql, and the user's name for postgres.
    database: String,
    /// Keep the connection from one probe to the next.
    keep_alive: bool,
    /// How many of a query's rows `result_jq` gets. Default 100.
    max_rows: Positive<usize, 10_000>,
    /// What to run, in order. Default: `SELECT 1`.
    queries: Vec<QueryTable>,
    /// Whether to use TLS.
    tls: bool,
});

table!(
    #[derive(Clone)]
    QueryTable {
        /// What a detail calls it. Default: q1, q2 and so on.
        name: Name,
        /// The statement. Default `SELECT 1`.
        sql: Secret,
        /// A jq filter over the rows, an array of `{column: value}`, that must give true.
        result_jq: String,
    }
);

#[derive(Clone, Debug, PartialEq)]
pub struct Sql {
    pub driver: SqlDriver,
    pub server: Endpoint,
    pub tls: Option<Tls>,
    pub user: String,
    /// The password, empty if there is none.
    pub password: Secret,
    pub database: Option<String>,
    pub keep_alive: bool,
    pub max_rows: usize,
    pub queries: Vec<SqlQuery>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SqlQuery {
    pub name: Name,
    pub statement: Secret,
    pub jq: Option<String>,
}

impl SqlQuery {
    fn numbered(number: usize) -> Self {
        Self {
            name: format!("q{number}").into(),
            statement: Secret::new("SELECT 1".into()),
            jq: None,
        }
    }
}

impl SqlTable {
    pub fn resolve(mut self, scope: &mut Scope, reader: &mut Reader) -> Option<Sql> {
        let tls_keys = self.take_tls_keys();
        scope.note_key("result_jq", self.queries.span);
        scope.redact(&self.password);
        let texts = [
            (self.user.span, self.user.value.as_deref()),
            (
                self.password.span,
                self.password.value.as_ref().map(Secret::expose),
            ),
            (self.database.span, self.database.value.as_deref()),
        ];
        for (span, text) in texts {
            if text.is_some_and(|text| text.len() > 4096 || text.contains('\0')) {
                reader.error(span, "this holds at most 4,096 bytes, and no NUL");
            }
        }
        let queries = queries(self.queries, reader);

        let driver = self.driver.value?;
        let default_port = match driver {
            SqlDriver::Mysql => 3306,
            SqlDriver::Postgres => 5432,
        };
        let server = scope.endpoint(
            self.host,
            Some(self.port.or(Positive(default_port))),
            reader,
        )?;
        Some(Sql {
            driver,
            tls: tls_keys.resolve(self.tls.is_on().then(|| server.host.clone()), scope, reader),
            server,
            user: self.user.value?,
            password: self.password.or(Secret::new(String::new())),
            database: self.database.value,
            keep_alive: self.keep_alive.is_on(),
            max_rows: self.max_rows.or(Positive(100)).0,
            queries,
        })
    }
}

fn queries(key: Key<Vec<QueryTable>>, reader: &mut Reader) -> Vec<SqlQuery> {
    let mut queries = Vec::new();
    for (number, table) in (1..).zip(key.or(Vec::new())) {
        let default = SqlQuery::numbered(number);
        let span = table.sql.span;
        let statement = table.sql.or(default.statement);
        if statement.expose().len() > limits::REPLY_BYTES || statement.expose().contains('\0') {
            reader.error(span, "a statement holds at most 1 MiB, and no NUL");
        }
        queries.push(SqlQuery {
            name: table.name.or(default.name),
            statement,
            jq: table.result_jq.value,
        });
    }
    if queries.is_empty() {
        queries.push(SqlQuery::numbered(1));
    }
    queries
}
