//! Files from many hands: includes, secrets in files, other formats, and the unit's environment.

use std::fs;

use felis_lab::{Felis, Finished, Host, Lab, Site, wait_eq, wait_until};

use crate::{HEAD, assert_has, binary, cli, start};

const INCLUDE: &str = "include = ['conf.d/*', 'conf.d/web.toml', '*.toml', 'conf.d/*/*.none']\n";

fn validate(host: &Host) -> Finished {
    // From another folder, since globs start from the main file's.
    Finished::of(
        host.command(binary())
            .current_dir("/")
            .args(["validate", "-c"])
            .arg(host.path("felis.toml")),
    )
}

#[test]
fn one_reload_covers_every_included_file_or_none() {
    let site = Site::new();
    let bird = site.bird();
    site.edge.run("mkdir -p conf.d/old");
    site.edge
        .write("conf.d/web.toml", Site::constant_vip("web", "198.51.100.1"));
    site.edge.write(
        "conf.d/idle.yaml",
        "# This role has nothing to announce here.\n",
    );
    site.edge.write("conf.d/.web.toml.swp", "an editor's");
    let felis = start(&site, &format!("{INCLUDE}{HEAD}"));
    wait_eq(|| bird.prefixes("edge"), ["198.51.100.1/32"]);
    let wait_for_notice = |changed: bool| {
        wait_eq(
            || felis.metric("felis_config_file_changed"),
            Some(f64::from(changed)),
        );
    };

    let dns =
        r#"{"vips": [{"name": "dns", "prefix": "198.51.100.2", "check": {"type": "always"}}]}"#;
    site.edge.write("conf.d/dns.json", dns);
    wait_for_notice(true);
    site.edge.write(
        "conf.d/ntp.yaml",
        "vips:\n  - name: ntp\n    prefx: 198.51.100.3\n",
    );
    felis
        .cli("reload")
        .expect(1, "conf.d/ntp.yaml:3:5: unknown key `prefx`");
    assert!(felis.vip("dns").is_null());

    fs::remove_file(site.edge.path("conf.d/ntp.yaml")).unwrap();
    felis.cli("reload").expect(0, "added   dns");
    wait_for_notice(false);
    wait_eq(|| bird.count("edge"), 2);

    // Moving a VIP to another file changes nothing.
    site.edge.run("mv conf.d/web.toml conf.d/shop.toml");
    felis.cli("reload").expect(0, "unchanged");
    site.edge.write(
        "conf.d/shop.toml",
        Site::constant_vip("web", "198.51.100.4"),
    );
    wait_for_notice(true);
    site.edge.write(
        "conf.d/shop.toml",
        Site::constant_vip("web", "198.51.100.1"),
    );
    wait_for_notice(false);

    site.edge.run("mv conf.d gone");
    wait_for_notice(true);
    felis
        .cli("reload")
        .expect(1, "conf.d: No such file or directory");
    assert_eq!(bird.changes("edge"), (2, 0));
}

#[test]
fn errors_name_their_file() {
    let host = Lab::new().host("odd [name]");
    host.run("mkdir conf.d");
    Felis::configure(
        &host,
        &format!(
            "{INCLUDE}{HEAD}{}",
            Site::constant_vip("web", "198.51.100.1")
        ),
    );
    host.write(
        "conf.d/a.toml",
        format!("# A role\n{}", Site::constant_vip("web", "198.51.100.2")),
    );
    host.write(
        "conf.d/b.yaml",
        "vips:\n  - { name: b, prefix: 198.51.100.2, check: { type: always } }",
    );
    host.write(
        "conf.d/c.toml",
        "api.token = 'hunter2'\ninclude = ['more/*']",
    );
    host.write("conf.d/d.toml", "vips = [");
    host.write("conf.d/e.toml", "");
    host.write("conf.d/f.toml~", "vips = []");

    let refused = validate(&host);
    let folder = host.path("").display().to_string();
    for error in [
        format!("conf.d/a.toml:3:8: another VIP has this name, at {folder}felis.toml:12"),
        format!("conf.d/b.yaml:2:24: VIP web already has this prefix, at {folder}conf.d/a.toml:4"),
        "conf.d/c.toml:1:1: this belongs in the main file".into(),
        "conf.d/c.toml:2:1: this belongs in the main file".into(),
        "conf.d/d.toml:1:9: ".into(),
        "conf.d/e.toml: the file is empty".into(),
        "conf.d/f.toml~: the name must end in .toml, .yaml, .yml or .json".into(),
    ] {
        refused.expect(2, &error);
    }
    assert_eq!(refused.text.matches("error: ").count(), 7);
    assert!(!refused.text.contains("hunter2"));

    Felis::configure(&host, &format!("include = 'conf.d'\n{HEAD}"));
    validate(&host).expect(2, "it is a folder; add a glob");
}

#[test]
fn secret_file_is_reread() {
    let site = Site::new();
    site.edge.write("word", "hunter2\n");
    let check = "{ type = 'exec', timeout = '900ms', exec.command = ['test', '%{file:word}', '=', \
                 'hunter3'] }";
    let felis = start(
        &site,
        &format!("{HEAD}[[vips]]\nname = 'web'\nprefix = '198.51.100.1'\ncheck = {check}"),
    );
    felis.wait_for_probes("web", 1);
    assert_eq!(felis.vip("web")["state_name"], "withdrawn");

    site.edge.write("word", "hunter3\n");
    wait_eq(|| felis.metric("felis_config_file_changed"), Some(1.0));
    felis.cli("reload --wait").expect(0, "changed web");
    felis.wait_for_state("web", "announced");
    assert!(!(felis.process.log() + &felis.http("GET /status").body).contains("hunter"));
}

#[test]
fn config_format_flag() {
    let site = Site::new();
    Felis::configure(
        &site.edge,
        &format!("{HEAD}{}", Site::constant_vip("web", "198.51.100.1")),
    );
    site.edge.run("mv felis.toml source");
    cli(&site.edge, "validate -c source").expect(2, "unless --config-format is given");
    cli(&site.edge, "validate -c source --config-format json").expect(2, "source:1:1: ");
    cli(&site.edge, "check -c source --config-format TOML").expect(0, "healthy");

    let mut command = site.edge.command(binary());
    command.args(["run", "-c", "source", "--config-format", "toml"]);
    let _felis = Felis::launch(&site.edge, binary(), command);
    cli(&site.edge, "reload -c source --config-format toml").expect(0, "unchanged");
    cli(&site.edge, "reload -c source --socket felis.sock").expect(2, "cannot be used with");
}

#[test]
fn unit_environment_is_read() {
    let host = Lab::new().host("host");
    let check = "{ type = 'exec', timeout = '900ms', \
                 exec.command = ['test', '%{WORDS}', '=', 'a $b #c'] }";
    let config = format!(
        "schema = 'v1'\n{HEAD}[[vips]]\nname = 'web'\nprefix = '198.51.100.1'\ncheck = {check}"
    );
    // The lab's mounts are its own, so this is not the machine's /etc.
    host.run("mkdir upper work");
    host.run("mount -t overlay -o lowerdir=/etc,upperdir=upper,workdir=work lab /etc");
    host.run("mkdir -p /etc/felis");
    fs::write("/etc/felis/felis.toml", &config).unwrap();
    fs::write("/etc/felis/felis.env", "").unwrap();
    cli(&host, "validate").expect(2, "the environment variable WORDS is not set");

    fs::write("/etc/felis/felis.env", "# For felis\nWORDS=a $b #c\n").unwrap();
    cli(&host, "validate").expect(0, "is valid");
    let checked = Finished::of(
        host.command(binary())
            .arg("check")
            .env("WORDS", "the shell's"),
    );
    checked.expect(0, "pass");

    host.write("other.toml", config);
    cli(&host, "validate -c other.toml").expect(2, "WORDS is not set");
}

#[test]
fn all_patterns_together_are_bounded() {
    let host = Lab::new().host("host");
    let validate = |count: u32, pattern: &str| {
        let vips = (0..count).map(|number| {
            let vip = Site::vip(&format!("v{number}"), &Site::address(number).to_string());
            vip.replace(
                "url =",
                &format!("response_regex = '{pattern}-{number}', url ="),
            )
        });
        Felis::configure(&host, &format!("{HEAD}{}", vips.collect::<String>()));
        Finished::of(host.line("prlimit --data=128000000").arg(binary()).args([
            "validate",
            "-c",
            "felis.toml",
        ]))
    };

    validate(40, r"\w{128}").expect(
        2,
        "past the limit of 64 MiB for all regular expressions together",
    );
    validate(40, r"(?-u)\w{128}").expect(0, "is valid");
    validate(2000, r"^status: (ok|up) \d+").expect(0, "is valid");
}

#[test]
fn messages_name_a_remedy() {
    let site = Site::new();
    let config = format!("vips = []\n{HEAD}");
    let felis = start(&site, &config);
    site.edge.run("cp felis.toml candidate.toml");
    let dry_run = cli(&site.edge, "reload --dry-run --config candidate.toml");
    dry_run.expect(0, "what already runs (/run/lab/edge/felis.toml)");
    assert_has(dry_run.text, "candidate.toml only says where the socket is");

    for (edit, remedy) in [
        ("logging.level = 'warn'", "apply it with `felis reload`"),
        (
            "bgp.hold_time = '9s'",
            "restart required: bgp changed, so apply it with `felis restart`",
        ),
        ("imports = 1", "`felis validate` says why"),
    ] {
        Felis::configure(&site.edge, &format!("{edit}\n{config}"));
        wait_until(remedy, || felis.cli("status").text.contains(remedy));
    }
    felis
        .cli("validate")
        .expect(2, "unknown key `imports`; this table takes schema,");
}
