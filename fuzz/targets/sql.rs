//! What a database server sends, at a login and after a query.
#![no_main]

use std::{io::Cursor, time::Duration};

use felis::{
    config::{Endpoint, Host, Secret, Sql, SqlDriver},
    probe::{
        sql::{mysql, mysql_guard, postgres, rows::Rows},
        stopwatch::Stopwatch,
    },
};
use futures_util::FutureExt;
use tokio::io::{AsyncRead, AsyncWrite};

/// Sends these bytes, whatever it is asked.
fn server(bytes: &[u8]) -> Box<impl AsyncRead + AsyncWrite + use<>> {
    Box::new(tokio::io::join(
        Cursor::new(bytes.to_vec()),
        tokio::io::sink(),
    ))
}

fn spec() -> Sql {
    Sql {
        driver: SqlDriver::Mysql,
        server: Endpoint {
            host: Host::Address([192, 0, 2, 1].into()),
            port: 3306,
        },
        tls: None,
        user: "felis".into(),
        password: Secret::new("secret".into()),
        database: None,
        keep_alive: false,
        max_rows: 3,
        queries: Vec::new(),
    }
}

libfuzzer_sys::fuzz_target!(|parts: (&[u8], &[u8])| {
    let (greeting, rest) = parts;
    if let Some(greeting) = mysql_guard::greeting(greeting) {
        mysql::Connection::over(server(rest))
            .log_in(&greeting, greeting.capabilities(), &spec())
            .now_or_never();
    }

    let mut rows = Rows::new(3);
    mysql::Connection::over(server(rest))
        .query("SELECT 1", &mut rows)
        .now_or_never();
    rows.to_json();

    let stopwatch = Stopwatch::new(Duration::from_secs(1), None);
    postgres::Connection::over(server(rest))
        .log_in(&spec(), &mut postgres::credentials(&spec()), &stopwatch)
        .now_or_never();

    let mut rows = Rows::new(3);
    postgres::Connection::over(server(rest))
        .query("SELECT 1", &mut rows)
        .now_or_never();
    rows.to_json();
});
