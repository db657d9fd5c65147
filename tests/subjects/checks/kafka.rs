//! `kafka`, against librdkafka's mock cluster, and against a scripted broker for what that lacks.

use felis_lab::{Process, wait_for};

use super::{certificates, expect, site};
use crate::assert_has;

#[test]
fn kafka_against_the_mock_cluster_of_librdkafka() {
    let site = site();
    let mut command = site.edge.line("kcat -C -b unused -t orders -X test.mock.num.brokers=3 -X allow.auto.create.topics=true -d mock");
    command.stdin(std::process::Stdio::piped());
    let cluster = Process::start(command, site.edge.path("kcat.log"));
    let port = wait_for("the cluster's address", || {
        let log = cluster.log();
        Some(
            log.split_once("replaced with 127.0.0.1:")?
                .1
                .split_once(',')?
                .0
                .to_owned(),
        )
    });
    site.edge
        .run(&format!("kcat -L -b 127.0.0.1:{port} -t orders"));

    let broker = format!("host = '127.0.0.1', port = {port}");
    expect(
        &site.edge,
        "10s",
        &[
            (
                "kafka",
                &format!("{broker}, min_brokers = 3"),
                "pass: 3 brokers",
            ),
            (
                "kafka",
                &format!("{broker}, min_brokers = 4"),
                "fail: 3 brokers, expected at least 4",
            ),
            (
                "kafka",
                &format!("{broker}, topic = 'orders'"),
                "pass: 3 brokers; topic orders has 4 partitions, each with a leader",
            ),
            (
                "kafka",
                &format!("{broker}, topic = 'refunds'"),
                "fail: topic refunds does not exist",
            ),
        ],
    );
    assert!(
        !site
            .edge
            .run(&format!("kcat -L -b 127.0.0.1:{port}"))
            .contains("refunds")
    );
}

#[test]
fn kafka_logs_in_as_librdkafka_does() {
    let site = site();
    certificates(&site.edge);
    site.edge.write("broker.py", include_str!("broker.py"));
    let broker = site.edge.start("broker", "/usr/bin/python3 broker.py");
    broker.wait_for_log("listening");

    let login = |mechanism, password| {
        format!("sasl = {{ mechanism = '{mechanism}', user = 'a,b=c', password = '{password}' }}")
    };
    let scram = format!("port = 9093, {}", login("scram-sha-256", "s3cret"));
    let tls = "port = 9094, tls = true, tls_ca_cert = 'ca.pem', tls_server_name = 'web.example'";
    let wrong = format!("port = 9093, {}", login("scram-sha-256", "hunter2"));
    let hint = "fail: timed out after 2s while logging in; the user or the password may be wrong";
    expect(&site.edge, "2s", &[("kafka", &wrong, hint)]);
    expect(
        &site.edge,
        "10s",
        &[
            ("kafka", &scram, "pass: 1 broker"),
            (
                "kafka",
                &format!("port = 9093, {}", login("SCRAM-SHA-512", "s3cret")),
                "pass",
            ),
            (
                "kafka",
                &format!("{tls}, {}, topic = 'orders'", login("plain", "s3cret")),
                "pass: 1 broker; topic orders has 3 partitions",
            ),
            (
                "kafka",
                &format!("{scram}, topic = 'stuck'"),
                "fail: topic stuck has 3 partitions, and no leader for 1, 2",
            ),
            (
                "kafka",
                &format!("{scram}, topic = 'refunds'"),
                "fail: topic refunds: UNKNOWN_TOPIC_OR_PARTITION",
            ),
            (
                "kafka",
                &format!("port = 9093, {}", login("scram-sha-512", "wrong")),
                "fail: the broker refused the login with SASL_AUTHENTICATION_FAILED: invalid credentials",
            ),
            (
                "kafka",
                &format!("port = 9093, {}", login("plain", "s3cret")),
                "fail: the broker refused PLAIN with UNSUPPORTED_SASL_MECHANISM, and offers [SCRAM-SHA-256, SCRAM-SHA-512]",
            ),
            (
                "kafka",
                "port = 9093",
                "fail: cannot finish asking for metadata: the server closed the connection; see whether this port needs `sasl`",
            ),
        ],
    );
    assert!(!broker.log().contains("asked to create"));

    // The script is only worth as much as another client's agreement with it.
    for mechanism in ["SCRAM-SHA-256", "SCRAM-SHA-512"] {
        let listing = site.edge.run(&format!(
            "kcat -L -m 20 -b 127.0.0.1:9093 -X security.protocol=sasl_plaintext -X sasl.mechanism={mechanism} \
             -X sasl.username=a,b=c -X sasl.password=s3cret"
        ));
        assert_has(&listing, "topic \"orders\" with 3 partitions");
        assert_has(&listing, "partition 2, leader -1");
    }
}
