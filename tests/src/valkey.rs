//! A real Valkey on loopback. Redis stands in where Valkey is not installed.

use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use tempfile::TempDir;

use crate::{eventually, run, succeed};

const SLOTS: usize = 16_384;

/// Dropping it kills the server.
pub struct Valkey {
    pub port: u16,
    options: Vec<String>,
    server: Child,
    directory: TempDir,
}

fn program(suffix: &str) -> Command {
    let mut names = ["valkey", "redis"].into_iter().map(|family| format!("{family}-{suffix}"));
    let found = names.find(|name| Command::new(name).arg("--version").output().is_ok());
    Command::new(
        found.expect(
            "the tests of the shared cache need valkey-server or redis-server; run them with tests/run",
        ),
    )
}

pub fn free_port() -> u16 {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port()
}

fn spawn(port: u16, options: &[String], directory: &TempDir) -> Child {
    let mut command = program("server");
    command.args(["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()]);
    command.args(["--maxmemory", "1gb"]).args(options);
    command.current_dir(directory).stdout(Stdio::null());
    // SAFETY: the closure makes one system call. It ends the server even if the test process is killed.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    command.spawn().unwrap()
}

impl Valkey {
    /// `options` are `valkey-server`'s own. Unless they say otherwise, `maxmemory` is more than a test needs.
    pub fn start(options: &[&str]) -> Valkey {
        let (port, directory) = (free_port(), tempfile::tempdir().unwrap());
        let options: Vec<String> = options.iter().map(|&option| option.into()).collect();
        let valkey = Valkey { port, server: spawn(port, &options, &directory), options, directory };
        valkey.await_answer();
        valkey
    }

    /// Three primaries that share the slots evenly.
    pub fn cluster(options: &[&str]) -> [Valkey; 3] {
        let bus_ports = [(); 3].map(|()| free_port().to_string());
        let servers = bus_ports.each_ref().map(|bus| {
            Valkey::start(&[&["--cluster-enabled", "yes", "--cluster-port", bus], options].concat())
        });
        for (index, server) in servers.iter().enumerate() {
            let [first, last] = [index * SLOTS / 3, (index + 1) * SLOTS / 3 - 1].map(|slot| slot.to_string());
            server.ask(&["CLUSTER", "ADDSLOTSRANGE", &first, &last]);
            server.ask(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]);
        }
        for server in &servers[1..] {
            server.ask(&["CLUSTER", "MEET", "127.0.0.1", &servers[0].port.to_string(), &bus_ports[0]]);
        }
        let is_ready = |server: &Valkey| server.ask(&["CLUSTER", "INFO"]).contains("cluster_state:ok");
        eventually("the cluster has formed", || servers.iter().all(is_ready));
        servers
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    fn client(&self, command: &[&str]) -> Command {
        let mut client = program("cli");
        client.args(["-h", "127.0.0.1", "-p", &self.port.to_string(), "-e"]);
        if let Some(password) = self.options.iter().skip_while(|&option| option != "--requirepass").nth(1) {
            client.args(["--no-auth-warning", "-a", password]);
        }
        client.args(command);
        client
    }

    fn await_answer(&self) {
        eventually("Valkey answers", || run(&mut self.client(&["PING"])).status.success());
    }

    /// Runs a command, which must succeed, and returns its answer as text.
    #[track_caller]
    pub fn ask(&self, command: &[&str]) -> String {
        succeed(&mut self.client(command)).trim().into()
    }

    pub fn key_count(&self) -> usize {
        self.ask(&["DBSIZE"]).parse().unwrap()
    }

    #[track_caller]
    pub fn await_keys(&self, count: usize) {
        eventually("the offers have arrived", || self.key_count() == count);
    }

    /// A stopped server keeps its connections, and answers nothing.
    pub fn set_stopped(&self, is_stopped: bool) {
        kill_process(Pid::from_child(&self.server), if is_stopped { Signal::STOP } else { Signal::CONT })
            .unwrap();
    }

    pub fn kill(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }

    /// It comes back empty, on the same port.
    pub fn restart(&mut self) {
        self.kill();
        self.server = spawn(self.port, &self.options, &self.directory);
        self.await_answer();
    }
}

impl Drop for Valkey {
    fn drop(&mut self) {
        self.kill();
    }
}
