//! nginx, as a real server to check.

use crate::{Host, Process};

/// Starts one process with these directives in its `http` block, and waits until it listens at
/// `address`.
pub fn nginx(host: &Host, http: &str, address: &str) -> Process {
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|name| format!("{name}_temp_path {name};"));
    let main =
        "daemon off; master_process off; pid nginx.pid; events { worker_connections 16000; }";
    let path = host.write(
        "nginx.conf",
        format!(
            "{main} http {{ {} access_log off; {http} }}",
            temporary.concat()
        ),
    );
    let nginx = host.start(
        "nginx",
        &format!(
            "nginx -e stderr -p {} -c {}",
            host.path("").display(),
            path.display()
        ),
    );
    host.wait_for_port(address);
    nginx
}
