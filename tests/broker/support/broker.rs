//! One `ringlane serve` process, which keeps its directory and ports from one start to the next.

use std::fs::{self, File};
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::http::{self, Metrics, Page};
use super::{BINARY, Client, Port, clean_command, eventually, wait_until};

/// Dropping it kills the process, and prints the end of its log if the test is failing.
pub struct Broker {
    /// Follow `--data-dir`, `--listen` and `--admin-listen`. These four fields apply at the next start.
    pub flags: Vec<String>,
    pub variables: Vec<(String, String)>,
    /// A command that becomes the broker, whose command line it is given.
    pub wrapper: Vec<String>,
    pub data_dir: PathBuf,
    pub port: Port,
    pub admin_port: Port,
    process: Option<Child>,
    /// The working directory, which holds the log too.
    pub home: TempDir,
}

impl Broker {
    /// Not yet started.
    pub fn new(flags: &[&str]) -> Self {
        let home = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        Self {
            flags: flags.iter().map(|&flag| flag.into()).collect(),
            variables: Vec::new(),
            wrapper: Vec::new(),
            data_dir: home.path().join("data"),
            port: Port::reserve(),
            admin_port: Port::reserve(),
            process: None,
            home,
        }
    }

    #[track_caller]
    pub fn started(flags: &[&str]) -> Self {
        let mut broker = Self::new(flags);
        broker.start();
        broker
    }

    /// Gives a flag a new value, or adds it.
    pub fn set_flag(&mut self, flag: &str, value: impl ToString) {
        match self.flags.iter().position(|given| given == flag) {
            Some(place) => self.flags[place + 1] = value.to_string(),
            None => self.flags.extend([flag.into(), value.to_string()]),
        }
    }

    /// Starts the process, and does not wait for it.
    pub fn spawn(&mut self) {
        let mut flags = vec![
            format!("--data-dir={}", self.data_dir.display()),
            format!("--listen={}", self.port),
            format!("--admin-listen={}", self.admin_port),
        ];
        flags.extend(self.flags.clone());
        self.spawn_with_only(&flags);
    }

    /// For tests that give the directory and the ports in another way.
    pub fn spawn_with_only(&mut self, flags: &[String]) {
        assert!(self.process.is_none(), "the broker is running already");
        let mut words = self.wrapper.iter().map(String::as_str).chain([BINARY]);
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.log_path());
        let process = clean_command(words.next().unwrap())
            .args(words)
            .arg("serve")
            .args(flags)
            .envs(self.variables.clone())
            .current_dir(self.home.path())
            .stdin(Stdio::null())
            .stderr(log.unwrap())
            .spawn();
        self.process = Some(process.unwrap());
    }

    #[track_caller]
    pub fn start(&mut self) {
        self.spawn();
        self.wait_ready();
    }

    #[track_caller]
    pub fn wait_ready(&mut self) {
        wait_until("/ready", || {
            assert_eq!(self.exit_status(), None, "the broker ended");
            self.is_ready()
        });
    }

    pub fn is_ready(&self) -> bool {
        self.get("/ready").is_ok_and(|page| page.status == 200)
    }

    /// `None` while it runs.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        let process = self.process.as_mut().expect("the broker was started");
        process.try_wait().unwrap()
    }

    #[track_caller]
    pub fn wait_exit(&mut self) -> ExitStatus {
        let status = eventually("the broker to end", || self.exit_status());
        self.process = None;
        status
    }

    /// kill -9. It fails if the broker had ended by itself.
    #[track_caller]
    pub fn kill(&mut self) {
        assert_eq!(self.exit_status(), None, "the broker had ended");
        self.signal(Signal::KILL);
        self.wait_exit();
    }

    /// SIGTERM, which must end it with status 0.
    #[track_caller]
    pub fn stop(&mut self) {
        assert_eq!(self.exit_status(), None, "the broker had ended");
        self.signal(Signal::TERM);
        assert_eq!(self.wait_exit().code(), Some(0));
    }

    #[track_caller]
    pub fn kill_and_start(&mut self) {
        self.kill();
        self.start();
    }

    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        wait_until("the broker to freeze", || {
            self.status("State").starts_with('T')
        });
    }

    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid() as i32).unwrap(), signal).unwrap();
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("the broker was started").id()
    }

    /// The most that this start has had resident. Unoptimised code alone takes more than twice the
    /// margin of the smallest `--memory`, so the program counts for no more than a release build's.
    pub fn peak_rss_bytes(&self) -> u64 {
        let bytes = |field| {
            self.status(field)
                .trim_end_matches(" kB")
                .parse::<u64>()
                .unwrap()
                << 10
        };
        let unoptimised =
            bytes("RssFile").saturating_sub(ringlane_runtime::host::RELEASE_PROGRAM_BYTES as u64);
        bytes("VmHWM") - unoptimised
    }

    fn status(&self, field: &str) -> String {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let mut lines = status.lines();
        let value = lines.find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.expect("the broker runs").trim().into()
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address
    }

    #[track_caller]
    pub fn client(&self) -> Client {
        Client::connect(self.address()).unwrap()
    }

    pub fn get(&self, path: &str) -> io::Result<Page> {
        self.http(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes())
    }

    pub fn http(&self, request: &[u8]) -> io::Result<Page> {
        http::exchange(self.admin_port.address, request)
    }

    #[track_caller]
    pub fn metrics(&self) -> Metrics {
        let page = self.get("/metrics").unwrap();
        assert_eq!(page.status, 200);
        Metrics::parse(&page.body)
    }

    /// Of every start so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into()
    }

    fn log_path(&self) -> PathBuf {
        self.home.path().join("log")
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            let _ = process.kill();
            let _ = process.wait();
        }
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let end = lines[lines.len().saturating_sub(40)..].join("\n");
            eprintln!("--- the broker on {} logged:\n{end}", self.port);
        }
    }
}
