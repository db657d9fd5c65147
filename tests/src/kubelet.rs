//! A real kubelet and containerd, with mount, PID and cgroup namespaces of their own.

use std::{
    env, fs,
    net::IpAddr,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use crate::{ControlPlane, Host, Process, cgroup::Cgroups, wait_for, which};

pub struct Kubelet {
    pub host: Host,
    process: Process,
    /// They can be removed only after the process has gone.
    _cgroups: Cgroups,
}

impl Kubelet {
    /// A variable with the folder in which containerd, runc and the CNI plugins are unpacked.
    pub const RUNTIME: &str = "FELIS_LAB_RUNTIME";
    /// A variable with the OCI archives to import, each of which has a tag of its own.
    pub const IMAGES: &str = "FELIS_LAB_IMAGES";
    pub const REPOSITORY: &str = "registry.example.com/felis";
    /// An image that does nothing, and ignores SIGTERM.
    pub const SLEEP: &str = "registry.example.com/felis:sleep";
    pub const CLUSTER_DNS: &str = "10.96.0.10";

    /// Starts a node that has `addresses`, and gives its pods addresses from `pod_subnets`.
    pub fn start(
        host: &Host,
        plane: &ControlPlane,
        addresses: &[IpAddr],
        pod_subnets: &[String],
    ) -> Self {
        let runtime = env::var_os(Self::RUNTIME).expect("`cargo xtask kube` sets this");
        let runtime = PathBuf::from(runtime);
        plane.write_kubeconfig(host, "admin.conf");
        configure_containerd(host, &runtime, pod_subnets);
        configure_kubelet(host);
        host.write("node.sh", include_str!("kubelet.sh"));

        let cgroups = Cgroups::create(host);
        let mut command = host.line("bash node.sh");
        let kubelet = which("kubelet").expect("a kubelet");
        let folders = [runtime.join("usr/bin"), runtime.join("usr/sbin")];
        let usual = ["/usr/sbin", "/usr/bin", "/sbin", "/bin"].map(Path::new);
        let path = (folders.iter().map(PathBuf::as_path))
            .chain(kubelet.parent())
            .chain(usual);
        let addresses: Vec<_> = addresses.iter().map(IpAddr::to_string).collect();
        command
            .args(&cgroups.groups)
            .env("PATH", env::join_paths(path).expect("plain folders"))
            .env("REPOSITORY", Self::REPOSITORY)
            .env("NODE_NAME", &host.name)
            .env("NODE_IPS", addresses.join(","));
        Self {
            host: host.clone(),
            process: Process::start(command, host.path("kubelet.log")),
            _cgroups: cgroups,
        }
    }

    /// The node's processes whose command line has these words, parents first.
    pub fn processes(&self, words: &str) -> Vec<u32> {
        let mut family = self.process.family();
        family.retain(|id| {
            let line = fs::read_to_string(format!("/proc/{id}/cmdline"));
            line.is_ok_and(|line| line.replace('\0', " ").contains(words))
        });
        family
    }

    /// Runs a line among the node's own mounts.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        let kubelet = wait_for("the kubelet", || self.processes("kubelet --config").pop());
        self.host
            .run(&format!("nsenter --target {kubelet} --mount --pid {line}"))
    }
}

fn configure_containerd(host: &Host, runtime: &Path, pod_subnets: &[String]) {
    let range = |subnet: &String| json!([{ "subnet": subnet }]);
    let route =
        |subnet: &String| json!({ "dst": if subnet.contains(':') { "::/0" } else { "0.0.0.0/0" } });
    let ipam = json!({
        "type": "host-local",
        "ranges": pod_subnets.iter().map(range).collect::<Value>(),
        "routes": pod_subnets.iter().map(route).collect::<Value>(),
    });
    let network = json!({
        "cniVersion": "0.4.0",
        "name": "lab",
        "plugins": [{ "type": "ptp", "ipam": ipam }],
    });
    fs::create_dir_all(host.path("cni")).expect("a folder in the lab");
    host.write("cni/lab.conflist", network.to_string());

    // AppArmor's profiles, /opt and the other snapshotters' modules are the whole machine's.
    let config = format!(
        r#"
        version = 2
        disabled_plugins = [
            "io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs",
            "io.containerd.snapshotter.v1.btrfs", "io.containerd.snapshotter.v1.zfs",
        ]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{}"
        disable_apparmor = true
        restrict_oom_score_adj = true
        cni = {{ bin_dir = "{}", conf_dir = "{}" }}
        "#,
        Kubelet::SLEEP,
        runtime.join("usr/lib/cni").display(),
        host.path("cni").display(),
    );
    host.write("containerd.toml", config);
}

fn configure_kubelet(host: &Host) {
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "authentication": { "anonymous": { "enabled": true }, "webhook": { "enabled": false } },
        "authorization": { "mode": "AlwaysAllow" },
        "clusterDNS": [Kubelet::CLUSTER_DNS],
        "clusterDomain": "cluster.local",
        "resolvConf": host.write("resolv.conf", ""),
        "volumePluginDir": host.path("plugins"),
        "cgroupDriver": "cgroupfs",
        // It must not change the machine, or judge it.
        "protectKernelDefaults": true,
        "oomScoreAdj": 0,
        "makeIPTablesUtilChains": false,
        "failSwapOn": false,
        "localStorageCapacityIsolation": false,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": { "memory.available": "1Mi" },
        // A node is not Ready until its next report.
        "nodeStatusUpdateFrequency": "2s",
    });
    host.write("kubelet.json", config.to_string());
}
