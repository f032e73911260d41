//! A `redis-server` of our own, on a free loopback port.

use std::{
    net::{TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    time::Duration,
};
use tempfile::TempDir;

pub(crate) struct RedisServer {
    pub(crate) port: u16,
    arguments: Vec<String>,
    process: Child,
    folder: TempDir,
}

impl RedisServer {
    pub(crate) fn start() -> Self {
        Self::with(|port| format!("--port {port}"))
    }

    /// `arguments` must make it listen on the port.
    pub(crate) fn with(arguments: impl FnOnce(u16) -> String) -> Self {
        let (port, folder) = (free_port(), TempDir::new().unwrap());
        let arguments: Vec<_> = arguments(port).split(' ').map(str::to_owned).collect();
        Self { port, process: spawn(port, &arguments, &folder), arguments, folder }
    }

    pub(crate) fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Kills it, and starts it again with no data.
    pub(crate) fn restart(&mut self) {
        self.kill();
        self.process = spawn(self.port, &self.arguments, &self.folder);
    }

    fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

impl Drop for RedisServer {
    fn drop(&mut self) {
        self.kill();
    }
}

pub(crate) fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

fn spawn(port: u16, arguments: &[String], folder: &TempDir) -> Child {
    let mut command = Command::new("redis-server");
    command.args(["--bind", "127.0.0.1", "--save", ""]).args(arguments).current_dir(folder);
    let mut process = command.stdout(Stdio::null()).spawn().expect("redis-server on the PATH");
    while TcpStream::connect(("127.0.0.1", port)).is_err() {
        assert!(process.try_wait().unwrap().is_none(), "redis-server has exited");
        std::thread::sleep(Duration::from_millis(5));
    }
    process
}
