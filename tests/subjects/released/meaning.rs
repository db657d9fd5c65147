//! What the config files that users have written mean.

use std::{fmt::Debug, fs, path::Path};

use felis::config::{
    self, Check, CheckSpec, Config, Context, Family, GrpcCall, Headers, HttpVersion, InMemory,
    Pattern, Policy, Priority, ProxyProtocol, Route, Secret, Tls, Trust, Vip, Weight,
};

use super::{Facts, assert_still_true, releases_with};

#[test]
fn config_files_mean_the_same() {
    for release in releases_with("meaning.txt") {
        let files = fs::read_dir(&release)
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let is_config = |path: &Path| {
            path.extension()
                .is_some_and(|ending| ending == "toml" || ending == "yaml")
        };
        let mut facts = Facts::new();
        for file in files.filter(|path| is_config(path)) {
            let path = file.file_name().unwrap().display().to_string();
            Description {
                path,
                facts: &mut facts,
            }
            .config(&load(&file));
        }
        assert_still_true(&release, "meaning", || facts.clone());
    }
}

fn load(file: &Path) -> Config {
    let folder = file.parent().unwrap();
    let mut inputs = InMemory::default();
    for name in ["SECRET", "BGP_KEY", "RCON_PASSWORD"] {
        inputs
            .variables
            .insert(name.into(), format!("value-of-{name}"));
    }

    inputs.variables.insert("ASN".into(), "65001".into());
    inputs
        .variables
        .insert("FOLDER".into(), folder.display().to_string());
    let included = fs::read_dir(folder.join("conf.d")).into_iter().flatten();
    let included = included.map(|entry| entry.unwrap().path());
    for path in included.chain([file.into(), folder.join("ca.pem")]) {
        inputs.files.insert(path.clone(), fs::read(path).unwrap());
    }

    let context = Context {
        inputs: &mut inputs,
        format: None,
        running: None,
        verify: &mut |_| Ok(()),
    };
    config::load(file, context).unwrap().config
}

/// Spells out what a config means, in words that do not change when the types behind them do.
struct Description<'a> {
    path: String,
    facts: &'a mut Facts,
}

impl Description<'_> {
    fn within(&mut self, name: &str) -> Description<'_> {
        Description {
            path: format!("{} {name}", self.path),
            facts: self.facts,
        }
    }

    fn note(&mut self, name: &str, value: impl Debug) -> &mut Self {
        self.facts
            .insert(format!("{}: {name} = {value:?}", self.path));
        self
    }

    fn config(&mut self, config: &Config) {
        let Config {
            router,
            api,
            xdp,
            bgp,
            ..
        } = config;
        self.within("router")
            .note("asn", router.asn.0)
            .note("id", router.id)
            .note("addresses", (router.local_ipv4, router.local_ipv6));

        let timeouts = api.timeouts;
        self.within("api")
            .note("listen", api.listen)
            .note("socket", &api.socket)
            .note("token", api.token.as_ref().map(Secret::expose))
            .note("hosts", &api.allowed_hosts)
            .note(
                "timeouts",
                [
                    timeouts.read_header,
                    timeouts.read,
                    timeouts.write,
                    timeouts.idle,
                ],
            );

        self.note(
            "logging",
            [
                config.logging.level.as_str(),
                config.logging.format.as_str(),
            ],
        )
        .note("paths", [&config.paths.state_dir, &config.paths.procfs]);
        self.within("xdp")
            .note("enabled", xdp.enabled)
            .note("interfaces", xdp.interfaces.as_ref().map(words))
            .note("mode", xdp.mode.as_str())
            .note("pins", &xdp.pin_path)
            .note("exempt", &xdp.exempt)
            .note("most prefixes", xdp.max_prefixes);
        self.within("bgp")
            .note(
                "timers",
                (bgp.hold_seconds, bgp.keepalive, bgp.shutdown_wait),
            )
            .note("listen", bgp.listen)
            .note("graceful restart", bgp.graceful_restart)
            .note("default route's metric", bgp.install_metric);
        for neighbor in &bgp.neighbors {
            self.within(&format!("neighbor {}", neighbor.name))
                .note(
                    "remote",
                    (
                        neighbor.address.to_string(),
                        neighbor.port,
                        neighbor.asn.exactly().map_or(0, |asn| asn.0),
                    ),
                )
                .note("source", neighbor.source)
                .note("our ASN", neighbor.local_asn.0)
                .note("next hops", (neighbor.next_hop, neighbor.next_hop_ipv6))
                .note(
                    "families",
                    words(neighbor.families.selected().map(Family::name)),
                )
                .note("added communities", words(&neighbor.additions.communities))
                .note("added prepends", neighbor.additions.prepend)
                .note(
                    "bfd multihop, strict",
                    neighbor.bfd.map(|bfd| (bfd.multihop, bfd.strict)),
                )
                .note("passive", neighbor.passive)
                .note("required", neighbor.required)
                .note("key", neighbor.password.as_ref().map(Secret::expose))
                .note("hops", (neighbor.multihop, neighbor.ttl, neighbor.min_ttl))
                .note(
                    "bfd",
                    neighbor
                        .bfd
                        .map(|bfd| (bfd.port, bfd.transmit, bfd.receive, bfd.multiplier)),
                );
        }

        self.optional_sections(config);
        self.note("vips", words(config.vips.keys()));
        for vip in config.vips.values() {
            self.within(&format!("vip {}", vip.name)).vip(vip);
        }
    }

    fn optional_sections(&mut self, config: &Config) {
        if let Some(site) = &config.site {
            self.within("site")
                .note("nodes", (&site.nodes, site.port))
                .note("selector", words(&site.node_selector))
                .note("fewest serving", site.settings.min_serving)
                .note("keys", words(site.keys.iter().map(Secret::expose)));
        }
        if let Some(otel) = &config.otel {
            self.within("otel")
                .note("service", &otel.service_name)
                .note("level", config.logging.otel_level.as_str())
                .note(
                    "signals",
                    words(otel.collectors.keys().map(|signal| signal.as_str())),
                );
            for (signal, collector) in &otel.collectors {
                self.within(&format!("otel {}", signal.as_str()))
                    .note("server", (collector.server.to_string(), collector.is_grpc))
                    .note("path", words(&collector.path))
                    .headers(&collector.headers)
                    .tls(collector.tls.as_ref());
            }
        }
        if let Some(kubernetes) = &config.kubernetes {
            let access = &kubernetes.access;
            self.within("kubernetes")
                .note("namespaces", access.namespaces.to_string())
                .note("class", &access.load_balancer_class)
                .note("kubeconfig", &access.kubeconfig)
                .note("node", &kubernetes.node_name)
                .note(
                    "pools",
                    words(kubernetes.pools.iter().map(|pool| &pool.name)),
                )
                .note("waits for kube-proxy", kubernetes.wait_for_proxy)
                .note("ignores the label", kubernetes.ignores_exclude_label)
                .note("shares widely", kubernetes.shares_across_namespaces)
                .note("keeps connections", kubernetes.keeps_connections)
                .policy(&kubernetes.pools[0].policy);
            for pool in &kubernetes.pools {
                self.within(&format!("pool {}", pool.name))
                    .note("addresses", words(&pool.ranges))
                    .note("open to", (pool.auto_assign, pool.namespaces.to_string()))
                    .policy(&pool.policy);
            }
        }
    }

    fn vip(&mut self, vip: &Vip) {
        // Which of the first 16 combinations of passing checks make it healthy.
        let is_healthy = |passing: &usize| {
            vip.checks_policy
                .evaluate(&|at, _| Some(passing >> at & 1 == 1))
                == Some(true)
        };
        let quic_ports = vip.quic_ports.iter().filter(|port| **port != 0);
        self.note("prefixes", &*vip.prefixes)
            .note("checks", words(vip.checks.iter().map(|check| &check.name)))
            .note(
                "healthy when",
                (0..16).filter(is_healthy).collect::<Vec<_>>(),
            )
            .note("managed on", words(&vip.managed_on))
            .note("keeps connections", vip.keeps_connections)
            .note("QUIC ports", words(quic_ports))
            .policy(&vip.policy);
        if let Some(expression) = &vip.policy.withdraw_unless {
            let names: Vec<_> = vip.checks.iter().map(|check| &*check.name).collect();
            self.note("withdrawn unless", expression.spell(&names));
        }
        if let Some(filter) = &vip.filter {
            let rate = filter.limit.as_ref();
            self.note("allows", filter.allow.as_ref().map(words))
                .note("rate", rate.map(|rate| (rate.per_second, rate.burst)))
                .note("sources", Vec::from_iter(filter.sources.merged()))
                .note("denied source ports", words(&filter.deny_source_ports))
                .note("fragments", filter.fragments.as_str());
        }
        for check in &vip.checks {
            self.within(&format!("check {}", check.name)).check(check);
        }
    }

    fn policy(&mut self, policy: &Policy) {
        let hold_down = policy.hold_down.as_ref();
        self.note(
            "on failure",
            (policy.fail_action.as_str(), policy.drop_after.delay(false)),
        )
        .note("lower priority file", &policy.lower_priority_file)
        .note("follows the node's drain", policy.node_drain)
        .note("ramp", policy.ramp_up)
        .note("hold-down", hold_down.map(|rule| (rule.initial, rule.max)));
        if let Some(hook) = &policy.on_change {
            let arguments = words(hook.command.arguments.iter().map(Secret::expose));
            self.note(
                "on change",
                (&hook.command.program, arguments, hook.timeout),
            );
        }
        self.route("normal route", &policy.routes[Priority::Normal]);
        self.route("lower route", &policy.routes[Priority::Lower]);
        self.route("drained route", &policy.routes[Priority::Drained]);
        self.route("failed route", &policy.routes[Priority::Failed]);
    }

    fn route(&mut self, name: &str, route: &Route) {
        let attributes = &route.attributes;
        self.within(name)
            .note("neighbors", &route.neighbors)
            .note("communities", &attributes.communities)
            .note("weight", attributes.weight.map(Weight::number))
            .note(
                "prepend, MED, preference",
                (attributes.prepend, attributes.med, attributes.local_pref),
            );
        for (neighbor, added) in &route.by_neighbor {
            self.within(&format!("{name} to {neighbor}"))
                .note("adds", (words(&added.communities), added.prepend));
        }
    }

    fn check(&mut self, check: &Check) {
        self.note("type", check.spec.kind().as_str())
            .note(
                "timing",
                (check.interval, check.timeout, check.rise, check.fall),
            )
            .note("detailed", check.detailed_metrics)
            .note("shared", check.is_shared)
            .note(
                "each address",
                words(check.each_address.iter().map(|target| target.address)),
            )
            .note(
                "guard",
                check
                    .guard
                    .as_ref()
                    .map(|guard| (&*guard.prefixes, words(&guard.interface))),
            );

        self.spec(&check.spec);
    }

    #[allow(clippy::too_many_lines, reason = "one arm for each type")]
    fn spec(&mut self, spec: &CheckSpec) {
        let pattern =
            |pattern: &Option<Pattern>| pattern.as_ref().map(|pattern| pattern.as_str().to_owned());
        match spec {
            CheckSpec::Http(http) => {
                let proxy = http.proxy.as_ref();
                self.note("server", http.server.to_string())
                    .note("request", (&http.method, &http.target, http.keep_alive))
                    .note("proxy", words(proxy.map(|proxy| &proxy.server)))
                    .note(
                        "proxy login",
                        proxy.and_then(|proxy| proxy.authorization.as_ref()?.to_str().ok()),
                    )
                    .note(
                        "expects",
                        (&http.codes, &http.text, pattern(&http.regex), &http.jq),
                    )
                    .note("socket", &http.unix_socket)
                    .note(
                        "HTTP/2, body",
                        (http.version == HttpVersion::Http2, &*http.body),
                    )
                    .note("HTTP/3", http.version == HttpVersion::Http3)
                    .note("classes", &http.code_classes)
                    .proxy_protocol(http.proxy_protocol)
                    .headers(&http.headers)
                    .tls(http.tls.as_ref())
            }
            CheckSpec::Tcp(tcp) => self
                .note("server", tcp.server.to_string())
                .note("exchange", (&*tcp.send, pattern(&tcp.regex)))
                .proxy_protocol(tcp.proxy_protocol)
                .tls(tcp.tls.as_ref()),
            CheckSpec::Udp(udp) => self
                .note("server", udp.server.to_string())
                .note("payload", &udp.payload)
                .note("reply", (udp.require_reply, pattern(&udp.regex))),
            CheckSpec::Dns(dns) => {
                let questions = dns
                    .queries
                    .iter()
                    .map(|query| format!("{} {}", query.name(), query.query_type()));
                self.note("server", format_args!("{}", dns.server))
                    .note("questions", words(questions))
                    .note(
                        "classes",
                        words(
                            dns.queries
                                .iter()
                                .map(|query| query.query_class().to_string()),
                        ),
                    )
                    .note("transport", (dns.transport.as_str(), dns.recursion_desired))
                    .note(
                        "header",
                        (u16::from(dns.expected.code), dns.expected.is_authoritative),
                    )
                    .note("answer", (&dns.expected.data, pattern(&dns.expected.regex)))
                    .proxy_protocol(dns.proxy_protocol)
                    .tls(dns.tls.as_ref())
            }
            CheckSpec::Ping(ping) => self
                .note(
                    "path",
                    (ping.source, ping.destination.to_string(), ping.prefer_raw),
                )
                .note(
                    "requests",
                    (ping.count, ping.interval, ping.timeout, ping.max_loss_ratio),
                ),
            CheckSpec::Grpc(grpc) => {
                self.headers(&grpc.metadata);
                match &grpc.call {
                    GrpcCall::Health { service } => self.note("service", service),
                    GrpcCall::Method { path, ok_codes } => self.note("method", (path, ok_codes)),
                };
                self.note("server", grpc.server.to_string())
                    .proxy_protocol(grpc.proxy_protocol)
                    .tls(grpc.tls.as_ref())
            }
            CheckSpec::Listen(listen) => self.note(
                "socket",
                (listen.transport.as_str(), listen.address, listen.pid),
            ),
            CheckSpec::Exec(exec) => {
                for (name, value) in &exec.variables {
                    self.note(name, value.expose());
                }
                self.note("program", &exec.command.program).note(
                    "arguments",
                    words(exec.command.arguments.iter().map(Secret::expose)),
                )
            }
            CheckSpec::Rcon(rcon) => self
                .note("server", rcon.server.to_string())
                .note("password", rcon.password.expose())
                .note(
                    "command",
                    (
                        rcon.command.as_ref().map(Secret::expose),
                        pattern(&rcon.regex),
                    ),
                ),
            CheckSpec::Always(_) => self,
            CheckSpec::Sql(sql) => {
                for query in &sql.queries {
                    self.note(&query.name, (query.statement.expose(), &query.jq));
                }
                self.note("server", (sql.driver.as_str(), sql.server.to_string()))
                    .note("login", (&sql.user, sql.password.expose(), &sql.database))
                    .note("keep-alive, rows", (sql.keep_alive, sql.max_rows))
                    .tls(sql.tls.as_ref())
            }
            CheckSpec::Kafka(kafka) => {
                if let Some(sasl) = &kafka.sasl {
                    let login = (sasl.mechanism.as_str(), &sasl.user, sasl.password.expose());
                    self.note("login", login);
                }
                self.note("server", kafka.server.to_string())
                    .note(
                        "request",
                        (&kafka.client_id, &kafka.topic, kafka.min_brokers),
                    )
                    .tls(kafka.tls.as_ref())
            }
            CheckSpec::Quorum(quorum) => self.note("counts", (&quorum.names, quorum.at_least)),
        };
    }

    /// All but the user agent, which has the version in it.
    fn headers(&mut self, headers: &Headers) -> &mut Self {
        for (name, value) in headers.iter().filter(|(name, _)| name != "user-agent") {
            self.note(name.as_str(), value.to_str().unwrap());
        }
        self
    }

    fn proxy_protocol(&mut self, version: Option<ProxyProtocol>) -> &mut Self {
        let number = version.map(|version| match version {
            ProxyProtocol::V1 => 1,
            ProxyProtocol::V2 => 2,
        });
        self.note("PROXY protocol", number)
    }

    fn tls(&mut self, tls: Option<&Tls>) -> &mut Self {
        if let Some(identity) = tls.and_then(|tls| tls.identity.as_ref()) {
            self.note("client's files", (identity.chain.len(), identity.key.len()));
        }
        let trust = |tls: &Tls| match &tls.trust {
            Trust::System => "the system's roots".to_owned(),
            Trust::Pem(pem) => format!("a file of {} bytes", pem.len()),
            Trust::PemAndSystem(pem) => format!("those and a file of {} bytes", pem.len()),
            Trust::Anyone => "anyone".to_owned(),
        };
        self.note(
            "tls",
            tls.map(|tls| (tls.server_name.to_string(), trust(tls))),
        )
    }
}

fn words(items: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    items.into_iter().map(|item| item.to_string()).collect()
}
