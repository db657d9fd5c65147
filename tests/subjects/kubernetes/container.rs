//! Runs the chart's pods as a kubelet would: each with its own processes and root, and with the
//! command, variables, volumes, user, capabilities and service account of its template.

use std::{fmt::Write, fs, path::PathBuf, process::Command};

use felis_lab::{ControlPlane, Finished, Host, Process, Signal};
use rustix::process::{Pid, kill_process};
use serde_json::Value;

use crate::binary;

/// `$@` is the command, and `./mounts` has a source and a target on each line.
const ENTER: &str = r#"
mount -t tmpfs root root
for folder in usr lib lib64 dev sys; do
    [ -e "/$folder" ] || continue
    mkdir "root/$folder"
    mount --rbind "/$folder" "root/$folder"
done
mkdir root/proc
mount -t proc proc root/proc
touch root/felis
mount --bind "$BINARY" root/felis
while read -r source target; do
    mkdir -p "root$target"
    mount --bind "$source" "root$target"
done < mounts
mount -o remount,ro,bind root
exec chroot root "$@"
"#;

pub struct Pod {
    host: Host,
    folder: PathBuf,
    container: Value,
    variables: Vec<(String, String)>,
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array()
        .into_iter()
        .flatten()
        .map(|item| item.as_str().unwrap())
}

impl Pod {
    /// `workload` is such as `daemonsets/felis-node`.
    pub fn new(
        plane: &ControlPlane,
        workload: &str,
        host: &Host,
        address: &str,
        name: &str,
    ) -> Self {
        let workload = plane.get(&format!("/apis/apps/v1/namespaces/felis/{workload}"));
        let spec = &workload["spec"]["template"]["spec"];
        let mut pod = Self {
            host: host.clone(),
            folder: host.path(name),
            container: spec["containers"][0].clone(),
            variables: vec![
                ("KUBERNETES_SERVICE_HOST".into(), plane.address.to_string()),
                (
                    "KUBERNETES_SERVICE_PORT".into(),
                    ControlPlane::PORT.to_string(),
                ),
            ],
        };
        fs::create_dir_all(pod.folder.join("root")).unwrap();

        for variable in pod.container["env"].as_array().into_iter().flatten() {
            let value = match variable["valueFrom"]["fieldRef"]["fieldPath"]
                .as_str()
                .unwrap()
            {
                "spec.nodeName" => &host.name,
                "status.hostIP" => address,
                other => panic!("the lab does not know {other}"),
            };
            pod.variables
                .push((variable["name"].as_str().unwrap().into(), value.into()));
        }

        let account = pod.account(plane, spec["serviceAccountName"].as_str().unwrap());
        let mut mounts = format!(
            "{} /var/run/secrets/kubernetes.io/serviceaccount\n",
            account.display()
        );
        for mount in pod.container["volumeMounts"].as_array().unwrap() {
            let mut volumes = spec["volumes"].as_array().unwrap().iter();
            let volume = volumes
                .find(|volume| volume["name"] == mount["name"])
                .unwrap();
            let source = pod.volume(plane, volume);
            writeln!(
                mounts,
                "{} {}",
                source.display(),
                mount["mountPath"].as_str().unwrap()
            )
            .unwrap();
        }
        fs::write(pod.folder.join("mounts"), mounts).unwrap();
        pod
    }

    fn account(&self, plane: &ControlPlane, name: &str) -> PathBuf {
        let request = format!("POST /api/v1/namespaces/felis/serviceaccounts/{name}/token");
        let token = plane.call(&request, &serde_json::json!({}));
        let folder = self.folder.join("account");
        fs::create_dir(&folder).unwrap();
        fs::write(
            folder.join("token"),
            token["status"]["token"].as_str().unwrap(),
        )
        .unwrap();
        fs::write(folder.join("ca.crt"), plane.certificate()).unwrap();
        fs::write(folder.join("namespace"), "felis").unwrap();
        folder
    }

    fn volume(&self, plane: &ControlPlane, volume: &Value) -> PathBuf {
        let folder = match volume["hostPath"]["path"].as_str() {
            Some(path) => self.host.path(&format!("host{path}")),
            None => self.folder.join(volume["name"].as_str().unwrap()),
        };
        let is_new = !folder.exists();
        fs::create_dir_all(&folder).unwrap();
        if is_new && folder.ends_with("sys/fs/bpf") {
            self.host
                .run(&format!("mount -t bpf bpf {}", folder.display()));
        }
        if let Some(name) = volume["configMap"]["name"].as_str() {
            let map = plane.get(&format!("/api/v1/namespaces/felis/configmaps/{name}"));
            for (file, text) in map["data"].as_object().unwrap() {
                fs::write(folder.join(file), text.as_str().unwrap()).unwrap();
            }
        }
        folder
    }

    /// `arguments` come after the binary.
    fn command<'a>(&self, arguments: impl Iterator<Item = &'a str>) -> Command {
        let security = &self.container["securityContext"];
        assert_eq!(security["capabilities"]["drop"][0], "ALL");
        let mut bounding = String::from("--bounding-set=-all");
        for name in strings(&security["capabilities"]["add"]) {
            bounding.extend([",+", &name.to_lowercase()]);
        }

        let mut command = self.host.command("unshare");
        command
            .args([
                "--mount",
                "--pid",
                "--fork",
                "--kill-child",
                "sh",
                "-ec",
                ENTER,
                "enter",
            ])
            .args(["setpriv", "--no-new-privs", "--inh-caps=-all", &bounding])
            .args([&format!("--reuid={}", security["runAsUser"]), "/felis"])
            .args(arguments)
            .env("BINARY", binary())
            .env_remove("KUBECONFIG")
            .envs(self.variables.clone())
            .current_dir(&self.folder);
        command
    }

    pub fn start(&self) -> Process {
        let command = self.command(strings(&self.container["command"]).skip(1));
        Process::start(command, self.folder.join("log"))
    }

    /// `kind` is `readinessProbe` or `livenessProbe`.
    pub fn passes(&self, kind: &str) -> bool {
        let words = strings(&self.container[kind]["exec"]["command"]).skip(1);
        Finished::of(&mut self.command(words)).code == 0
    }

    pub fn edit_config(&self, old: &str, new: &str) {
        let path = self.folder.join("config/felis.yaml");
        fs::write(&path, fs::read_to_string(&path).unwrap().replace(old, new)).unwrap();
    }

    /// Runs a command as `kubectl exec` would.
    pub fn cli(&self, words: &str) -> Finished {
        let config = ["--config", "/etc/felis/felis.yaml"];
        Finished::of(&mut self.command(words.split_whitespace().chain(config)))
    }
}

/// Sends SIGTERM to the container's first process, and returns its exit status.
pub fn terminate(container: &mut Process) -> Option<i32> {
    let first = Pid::from_raw(container.family()[1].cast_signed()).unwrap();
    kill_process(first, Signal::TERM).unwrap();
    container.wait().code()
}
