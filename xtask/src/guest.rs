//! A machine in QEMU, with a shell on a serial port.

use std::{
    io::{BufRead, BufReader, Read, Write},
    os::unix::net::UnixStream,
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use felis_lab::{Host, Process, wait_for};

const SOCKET: &str = "/run/lab/shell";

pub struct Guest {
    shell: BufReader<UnixStream>,
    /// The command that shows felis's log there.
    show_log: &'static str,
    _qemu: Process,
}

impl Guest {
    /// Boots the guest. Its last serial port must lead to a shell that runs each line, and prints
    /// `@@` at its start and after each. It is always emulated: inside another virtual machine, KVM
    /// may be there and yet never run the guest.
    pub fn boot(host: &Host, mut qemu: Command, show_log: &'static str) -> Result<Self> {
        qemu.args([
            "-accel",
            "tcg",
            "-m",
            "1024",
            "-nodefaults",
            "-display",
            "none",
            "-serial",
        ])
        .arg(format!("unix:{SOCKET},server=on"));
        let qemu = Process::start(qemu, host.path("qemu.log"));
        let shell = wait_for("QEMU", || UnixStream::connect(SOCKET).ok());
        shell.set_read_timeout(Some(Duration::from_mins(10)))?;
        let mut guest = Self {
            shell: BufReader::new(shell),
            show_log,
            _qemu: qemu,
        };
        guest.answer().map(|_| guest)
    }

    /// What the shell prints up to its next mark.
    pub fn answer(&mut self) -> Result<String> {
        let mut output = String::new();
        for line in self.shell.by_ref().lines() {
            let line = line.with_context(|| format!("the guest does not answer:{output}"))?;
            if line.contains("@@") {
                return Ok(output);
            }
            output.extend([
                "\n",
                line.trim_end().rsplit('\r').next().unwrap_or_default(),
            ]);
        }
        bail!("the guest is gone:{output}")
    }

    /// Runs a command, and returns its output.
    pub fn read(&mut self, command: &str) -> Result<String> {
        writeln!(self.shell.get_mut(), "{command}")?;
        self.answer()
    }

    /// Like `read`, and shows both.
    pub fn run(&mut self, command: &str) -> Result<String> {
        print!("\nguest# {command}");
        self.read(command)
            .inspect(|output| println!("{}", output.trim_end()))
    }

    pub fn expect(&mut self, command: &str, words: &str) -> Result<()> {
        let is_there = self.run(command)?.contains(words);
        if !is_there {
            self.run(self.show_log)?;
        }
        ensure!(is_there, "expected `{}`", words.trim());
        Ok(())
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.run(self.show_log).ok();
        }
    }
}
