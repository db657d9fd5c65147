//! Who may do what, and clients that misbehave.

use std::{
    io::{Read, Write},
    net::TcpStream,
    os::unix::{fs::PermissionsExt, net::UnixStream},
};

use felis_lab::{Felis, Finished, Host, Site, TIMEOUT, http};

use crate::{HEAD, binary, cli, start};

fn config(api: &str) -> String {
    format!(
        "api.listen = ':59179'\n{api}\n{HEAD}{}",
        Site::constant_vip("web", "198.51.100.10")
    )
}

fn status(from: &Host, request: &str, headers: &[&str]) -> u16 {
    let server = if from.name == "edge" {
        "127.0.0.1:59179"
    } else {
        "192.0.2.2:59179"
    };
    http::request(from, server, request, headers, "")
        .unwrap()
        .status
}

#[test]
fn tcp_rights_without_token() {
    let site = Site::new();
    let _felis = start(&site, &config("api.allowed_hosts = ['Edge.example']"));
    let near = &site.edge;
    let far = &site.router;
    for (from, request, headers, expected) in [
        (near, "POST /api/v1/reload", &[][..], 200),
        (
            near,
            "POST /api/v1/vips/web/check",
            &["Origin: http://127.0.0.1:59179"],
            200,
        ),
        (
            near,
            "POST /api/v1/reload",
            &["Origin: https://other.example"],
            403,
        ),
        (near, "POST /api/v1/reload", &["Origin: null"], 403),
        (
            near,
            "POST /api/v1/reload",
            &["Sec-Fetch-Site: same-site"],
            403,
        ),
        (
            near,
            "POST /api/v1/reload",
            &[
                "Host: rebound.example:59179",
                "Origin: http://rebound.example:59179",
            ],
            403,
        ),
        (near, "GET /status", &["Host: rebound.example"], 403),
        (near, "GET /metrics", &["Host: rebound.example"], 403),
        (near, "GET /api/v1/reload", &[], 405),
        (near, "PUT /api/v1/drain", &[], 403),
        (
            near,
            "DELETE /api/v1/vips/web/drain",
            &["Authorization: Bearer "],
            403,
        ),
        (far, "POST /api/v1/reload", &[], 403),
        (far, "GET /status", &["Host: edge.example:59179"], 200),
        (far, "GET /metrics", &["Host: any.example"], 200),
    ] {
        assert_eq!(
            status(from, request, headers),
            expected,
            "{request} {headers:?} from {}",
            from.name
        );
    }

    assert_eq!(
        std::fs::metadata(site.edge.path("felis.sock"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o660
    );
}

#[test]
fn token_guards_every_change() {
    let site = Site::new();
    let felis = start(
        &site,
        &config("api.token = 'hunter2'\nlogging.level = 'debug'"),
    );
    for wrong in ["Bearer hunter", "Bearer hunter2h", "Basic hunter2", ""] {
        assert_eq!(
            status(
                &site.edge,
                "POST /api/v1/reload",
                &[&format!("Authorization: {wrong}")]
            ),
            401
        );
    }
    let put = |body: &str| {
        http::request(
            &site.router,
            "192.0.2.2:59179",
            "PUT /api/v1/vips/web/drain",
            &["Authorization: bearer hunter2"],
            body,
        )
    };
    assert_eq!(
        [
            r#"{"withdrew": true}"#,
            &" ".repeat(20_000),
            r#"{"withdraw": true}"#
        ]
        .map(|body| put(body).unwrap().status),
        [400, 413, 200]
    );
    assert_eq!(felis.vip("web")["state_name"], "withdrawn");

    cli(&site.router, "undrain web --addr 192.0.2.2:59179").expect(1, "set FELIS_TOKEN");
    Finished::of(
        site.router
            .command(binary())
            .args(["undrain", "web", "--addr", "192.0.2.2:59179"])
            .env("FELIS_TOKEN", "hunter2"),
    )
    .expect(0, "undrained");
    assert!(
        ![
            felis.process.log(),
            felis.http("GET /status").body,
            felis.http("GET /metrics").body
        ]
        .concat()
        .contains("hunter2")
    );
}

#[test]
fn slow_clients_starve_nobody() {
    let site = Site::new();
    let felis = start(&site, &config(""));
    let starts = [
        "",
        "GET /hea",
        "GET /api/v1/events HTTP/1.1\r\nAccept: text/event-stream\r\n\r\n",
    ];
    let _held: Vec<_> = starts
        .iter()
        .cycle()
        .take(600)
        .map(|start| {
            let mut tcp = site
                .edge
                .enter(|| TcpStream::connect("127.0.0.1:59179"))
                .unwrap();
            let mut unix = UnixStream::connect(site.edge.path("felis.sock")).unwrap();
            tcp.write_all(start.as_bytes())
                .and(unix.write_all(start.as_bytes()))
                .ok();
            (tcp, unix)
        })
        .collect();

    felis_lab::wait_until("an answer", || {
        http::request(&site.edge, "127.0.0.1:59179", "GET /healthz", &[], "").is_ok()
    });
    felis.cli("drain").expect(0, "drained");
    assert!(felis.process.usage().descriptors < 250);
}

#[test]
fn each_timeout_ends_its_own_phase() {
    let site = Site::new();
    let hang = felis_lab::listen(&site.edge, 81);
    let slow = "[[vips]]\nname = 'slow'\nprefix = '198.51.100.11'\n\
                check = \
                { type = 'http', interval = '2h', timeout = '1h', http.host = '::1', http.port = 81 }";
    for (key, request) in [
        ("read_header", "GET /healthz HTTP/1.1\r\n"),
        (
            "read",
            "PUT /api/v1/drain HTTP/1.1\r\nContent-Length: 9\r\n\r\n{",
        ),
        ("write", "POST /api/v1/vips/slow/check HTTP/1.1\r\n\r\n"),
        ("idle", "GET /healthz HTTP/1.1\r\n\r\n"),
    ] {
        let timeouts = ["read_header", "read", "write", "idle"].map(|name| {
            format!(
                "api.{name}_timeout = '{}'\n",
                if name == key { "1s" } else { "0" }
            )
        });
        let _felis = start(&site, &(config(&timeouts.concat()) + slow));
        let mut client = UnixStream::connect(site.edge.path("felis.sock")).unwrap();
        client
            .set_read_timeout(Some(TIMEOUT))
            .and(client.write_all(request.as_bytes()))
            .unwrap();
        let mut reply = String::new();
        client
            .read_to_string(&mut reply)
            .unwrap_or_else(|error| panic!("{key}: {error}"));
        assert_eq!(reply.contains("200 OK"), key == "idle");
    }
    drop(hang);
}

#[test]
fn extra_listeners_are_scoped() {
    let site = Site::new();
    Felis::configure(&site.edge, &config(""));
    let run = |metrics| {
        let mut command = Felis::run_command(&site.edge, binary());
        command.args([
            "--metrics-bind-address",
            metrics,
            "--health-probe-bind-address",
            "127.0.0.1:8081",
        ]);
        command
    };

    Finished::of(&mut run(":8081")).expect(
        1,
        "--health-probe-bind-address (127.0.0.1:8081) clashes with --metrics-bind-address",
    );
    let _felis = Felis::launch(&site.edge, binary(), run(":8080"));
    let serves = |server| {
        [
            "GET /metrics",
            "GET /healthz",
            "GET /status",
            "POST /api/v1/reload",
        ]
        .map(|r| {
            http::request(&site.edge, server, r, &[], "")
                .unwrap()
                .status
        })
    };
    assert_eq!(serves("127.0.0.1:8080"), [200, 404, 404, 404]);
    assert_eq!(serves("127.0.0.1:8081"), [404, 200, 404, 404]);
}

#[test]
fn stalled_readers_block_no_reader() {
    let site = Site::new();
    site.edge.sysctl("ipv4/tcp_rmem", "4096 4096 4096");
    site.edge.sysctl("ipv4/tcp_wmem", "4096 4096 4096");
    let vips = (0..2000).map(|number| {
        Site::constant_vip(&format!("v{number}"), &Site::address(number).to_string())
    });
    let config = format!(
        "api.write_timeout = 0\napi.listen = ':59179'\n{HEAD}{}",
        vips.collect::<String>()
    );
    let _felis = start(&site, &config);

    let mut stalled = Vec::new();
    for path in ["/status", "/metrics"] {
        for _ in 0..8 {
            let mut client = site
                .edge
                .enter(|| TcpStream::connect("127.0.0.1:59179"))
                .unwrap();
            client.set_read_timeout(Some(TIMEOUT)).unwrap();
            write!(client, "GET {path} HTTP/1.1\r\n\r\n").unwrap();
            client.read_exact(&mut [0; 12]).unwrap();
            stalled.push(client);
        }
        for request in ["GET /metrics", "GET /status?limit=1"] {
            assert_eq!(status(&site.router, request, &[]), 200);
        }
    }
}

#[test]
fn a_drain_does_not_queue_behind_stalled_readers() {
    let site = Site::new();
    let vip =
        |number| Site::constant_vip(&format!("v{number}"), &Site::address(number).to_string());
    let felis = start(
        &site,
        &format!("{HEAD}{}", (0..500).map(vip).collect::<String>()),
    );
    let readers: Vec<_> = (0..63)
        .map(|_| {
            let mut reader = UnixStream::connect(site.edge.path("felis.sock")).unwrap();
            reader
                .write_all(b"GET /status HTTP/1.1\r\nHost: felis\r\n\r\n")
                .unwrap();
            reader.set_nonblocking(true).unwrap();
            reader
        })
        .collect();

    felis.cli("drain").expect(0, "drained");
    let has_no_reply = |mut reader: &UnixStream| reader.read(&mut [0]).is_err();
    assert!(readers.iter().any(has_no_reply));
}
