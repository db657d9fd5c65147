//! The guest: Debian's kernel with its drivers, and an initramfs with felis and nginx.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use felis_lab::Host;

use crate::{
    architecture::Architecture,
    debian::Release,
    guest::Guest,
    shell::{Run, target},
};

const PROGRAMS: [&str; 5] = ["busybox", "ethtool", "iproute2", "kmod", "nginx"];
const MODULES: [&str; 7] = [
    "igb",
    "vmxnet3",
    "e1000e",
    "virtio_pci",
    "virtio_net",
    "bridge",
    "8021q",
];

/// Debian 12's QEMU has no igb.
const QEMU: Release = Release {
    suite: "trixie",
    architecture: Architecture::HOST,
};

const INIT: &str = r#"#!/bin/busybox sh
export PATH=/bin:/sbin:/applets NO_COLOR=1
busybox mkdir -p /applets /dev /proc /run /sys /tmp
/bin/busybox --install -s /applets
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t bpf bpf /sys/fs/bpf
dmesg -n 1
. /modules.sh
echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad
/bin/ip link set lo up
echo root:x:0:0::/:/bin/sh > /etc/passwd
echo root:x:0: > /etc/group
nginx -c /nginx.conf
alias ip=/bin/ip
stty raw -echo
echo @@
while read -r line; do eval "$line" < /dev/null 2>&1; echo; echo @@; done
"#;

pub struct Machine {
    architecture: Architecture,
    /// Has `vmlinuz` and `initramfs`.
    folder: PathBuf,
}

impl Machine {
    pub fn of(
        Release {
            suite,
            architecture,
        }: Release,
    ) -> Self {
        Self {
            architecture,
            folder: target().join(format!("cards/{suite}-{}", architecture.debian())),
        }
    }

    /// Returns the folder that QEMU is unpacked in.
    pub fn fetch_qemu() -> Result<PathBuf> {
        QEMU.cached(&["qemu-system-x86", "qemu-system-arm"])
    }

    /// Makes the machine of this release's kernel, with a felis and these files.
    pub fn build(release: Release, felis: &Path, files: &[(&str, String)]) -> Result<()> {
        let Self {
            architecture,
            folder,
        } = Self::of(release);
        let kernel = release.kernel(&format!("linux-image-{}", architecture.debian()))?;
        // felis is built for this release's C library.
        let programs = Release {
            suite: "bookworm",
            architecture,
        }
        .cached(&PROGRAMS)?;
        let tree = folder.join("tree");
        fs::remove_dir_all(&folder).ok();
        fs::create_dir_all(&folder)?;
        fs::copy(kernel.image(), folder.join("vmlinuz"))?;
        Command::new("cp")
            .arg("-a")
            .args([&programs, &tree])
            .run()?;
        fs::remove_dir_all(tree.join("usr/share"))?;
        Command::new(architecture.tool("strip"))
            .arg(felis)
            .arg("-o")
            .arg(tree.join("bin/felis"))
            .run()?;

        Command::new("/sbin/depmod")
            .arg("-b")
            .arg(&kernel.tree)
            .arg(&kernel.version)
            .run()?;
        let needed = Command::new("/sbin/modprobe")
            .args([
                "--show-depends",
                "--set-version",
                &kernel.version,
                "--dirname",
            ])
            .arg(&kernel.tree)
            .args(["--all", "bonding"])
            .args(MODULES)
            .read()?;
        let mut script = String::new();
        for module in needed
            .split_whitespace()
            .map(Path::new)
            .filter(|path| path.is_absolute())
        {
            let name = module.file_name().unwrap_or_default();
            if !tree.join(name).exists() {
                fs::copy(module, tree.join(name))?;
                script.extend(["/sbin/insmod /", &name.to_string_lossy(), "\n"]);
            }
        }

        for (name, text) in [("modules.sh", script), ("init", INIT.into())]
            .iter()
            .chain(files)
        {
            fs::write(tree.join(name), text)?;
        }
        fs::set_permissions(tree.join("init"), fs::Permissions::from_mode(0o755))?;
        Command::new("sh")
            .args([
                "-c",
                "find . | cpio --quiet -o -H newc -R 0:0 > ../initramfs",
            ])
            .current_dir(&tree)
            .run()
    }

    /// Boots it on `host`, with the QEMU that is unpacked in `qemu`, and these devices.
    pub fn boot(&self, host: &Host, qemu: &Path, devices: &str) -> Result<Guest> {
        let (machine, console) = match self.architecture {
            Architecture::Amd64 => ("q35", "ttyS0"),
            Architecture::Arm64 => ("virt -cpu neoverse-n1", "ttyAMA0"),
        };
        // It needs its own release's C library, and so is started by that library's loader.
        let libraries = qemu.join(Architecture::HOST.libraries());
        let mut command = host.command(qemu.join(Architecture::HOST.loader()));
        command
            .arg("--library-path")
            .arg(&libraries)
            .arg(qemu.join(format!("bin/qemu-system-{}", self.architecture.gnu())))
            .env("QEMU_MODULE_DIR", libraries.join("qemu"))
            .current_dir(&self.folder);
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            command.arg("-L").arg(qemu.join(firmware));
        }
        let words =
            format!("-machine {machine} -no-reboot -kernel vmlinuz -initrd initramfs {devices}");
        command
            .args(words.split_whitespace())
            .arg("-append")
            .arg(format!("console={console} quiet panic=-1"));
        Guest::boot(host, command, "tail -n 30 /felis.log")
    }
}
