//! The real `dvtower`, with every address it knows pointing at an emulator on loopback.

use dataverse_emulator::{AppUser, Cost, Emulator, Profile, Server};
use std::{
    path::PathBuf,
    process::{ExitStatus, Stdio},
    time::Duration,
};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

pub(crate) const KEY: &str = "the-key";

pub(crate) struct Site {
    pub(crate) emulator: Emulator,
    pub(crate) server: Server,
    pub(crate) users: Vec<AppUser>,
    folder: TempDir,
}

pub(crate) struct Running {
    pub(crate) url: String,
    pub(crate) process: Child,
    pub(crate) output: Lines<BufReader<ChildStdout>>,
}

pub(crate) fn dvtower() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dvtower"));
    command.env_clear().kill_on_drop(true).stdin(Stdio::null());
    command
}

pub(crate) async fn signal(process: &Child, name: &str) {
    let command = format!("kill -{name} {}", process.id().unwrap());
    assert!(Command::new("sh").args(["-c", &command]).status().await.unwrap().success());
}

/// The most memory that a process has had so far, on Linux. `None` once it has ended.
pub(crate) fn peak_mib(process: &Child) -> Option<usize> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.id()?)).ok()?;
    let kib = status.split_once("VmHWM:")?.1.split_whitespace().next()?;
    Some(kib.parse::<usize>().ok()?.div_ceil(1024))
}

impl Site {
    /// It answers at once, and keeps no record of calls.
    pub(crate) async fn without_limits() -> Self {
        let unlimited = Profile {
            requests: usize::MAX,
            concurrent: usize::MAX,
            window: Duration::from_secs(1),
            ..Profile::sandbox()
        };
        let site = Self::start(unlimited, 2).await;
        site.emulator.keep_calls(0);
        site.emulator.set_cost(|_| Cost::millis(0));
        site
    }

    pub(crate) async fn start(profile: Profile, users: usize) -> Self {
        let emulator = Emulator::new(Profile { rtt: Duration::ZERO, ..profile });
        let users = ["a", "b"][..users].iter().map(|name| emulator.add_user(name)).collect();
        let server = emulator.serve_https().await.unwrap();
        let site = Self { emulator, server, users, folder: TempDir::new().unwrap() };
        site.write("emulator.pem", site.server.certificate_pem());
        site
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, text: &str) -> PathBuf {
        std::fs::write(self.path(name), text).unwrap();
        self.path(name)
    }

    /// It runs in the site's folder.
    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = dvtower();
        command
            .args(arguments.split_whitespace())
            .current_dir(&self.folder)
            .env("DVTOWER_KEY", KEY);
        command
            .env("AZURE_AUTHORITY_HOST", self.server.url())
            .env("SSL_CERT_FILE", self.path("emulator.pem"));
        for (name, user) in ["A", "B"].iter().zip(&self.users) {
            command.env(
                format!("DATAVERSE_CONNECTION_STRING_{name}"),
                user.connection_string(self.server.url()),
            );
        }
        command
    }

    pub(crate) async fn proxy(&self, options: &str) -> Running {
        Running::start(&mut self.command(&format!("proxy --listen 127.0.0.1:0 {options}"))).await
    }
}

impl Running {
    pub(crate) async fn start(command: &mut Command) -> Self {
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(process.stdout.take().unwrap()).lines();
        let first = output.next_line().await.unwrap().expect("a first line");
        Self { url: first.strip_prefix("listening on ").expect(&first).to_owned(), process, output }
    }

    pub(crate) async fn signal(&self, name: &str) {
        signal(&self.process, name).await;
    }

    pub(crate) async fn terminate(mut self) -> ExitStatus {
        self.signal("TERM").await;
        self.process.wait().await.unwrap()
    }
}
