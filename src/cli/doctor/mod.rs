//! Checks a host, and says what to change. It changes nothing itself.

mod command;
mod cpus;
mod disk;
mod kernel;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

pub use command::run;
use ringlane_runtime::host;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// The host does not tell.
    Unknown,
    /// The broker runs, but could be faster or safer.
    Warn,
    /// The broker will not start.
    Fail,
}

#[derive(Debug, Serialize)]
struct Check {
    name: &'static str,
    status: Status,
    finding: String,
    advice: Option<&'static str>,
    command: Option<String>,
}

#[derive(Debug, Serialize)]
struct Diagnosis {
    checks: Vec<Check>,
    /// For `--cpus`. Absent under a CPU quota, where shards are better left unpinned.
    cpus: Option<String>,
    shards: usize,
    /// For `--memory`.
    memory: String,
}

impl Check {
    fn ok(name: &'static str, finding: impl ToString) -> Self {
        Self {
            name,
            status: Status::Ok,
            finding: finding.to_string(),
            advice: None,
            command: None,
        }
    }

    fn unknown(name: &'static str, finding: impl ToString) -> Self {
        Self {
            status: Status::Unknown,
            ..Self::ok(name, finding)
        }
    }

    fn warn_if(self, is_poor: bool, advice: &'static str, command: impl ToString) -> Self {
        match is_poor {
            true => Self {
                status: Status::Warn,
                advice: Some(advice),
                command: Some(command.to_string()),
                ..self
            },
            false => self,
        }
    }

    fn fail_if(self, is_fatal: bool, advice: &'static str, command: impl ToString) -> Self {
        match is_fatal {
            true => Self {
                status: Status::Fail,
                ..self.warn_if(true, advice, command)
            },
            false => self,
        }
    }
}

/// The kernel's files, under a root that tests replace.
struct System(PathBuf);

impl System {
    fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.0.join(path)
    }

    fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        Some(
            std::fs::read_to_string(self.path(path))
                .ok()?
                .trim()
                .to_owned(),
        )
    }
}

/// Quotes a path as one shell word.
fn shell_word(path: &Path) -> String {
    shell_words::quote(&path.to_string_lossy()).into_owned()
}

/// Half of what the host allows, which leaves the margin above `--memory` and room for sockets' buffers.
fn proposed_memory_mib(limit_bytes: u64, shards: usize) -> u64 {
    (limit_bytes >> 21).min(2048 * shards as u64) / 8 * 8
}

fn diagnose(data_dir: &Path) -> Result<Diagnosis, sysinfo::Error> {
    let (system, allowed, usable) = (
        System("/".into()),
        host::allowed_cpus(),
        host::usable_cpu_count(),
    );
    let chosen = cpus::choose(&system, &allowed);
    let (shards, memory_limit) = (chosen.len().min(usable), host::memory_limit()?);
    let mut checks = kernel::checks(&system);
    checks.extend(disk::checks(&system, data_dir));
    checks.extend(cpus::checks(&system, &allowed, &chosen));
    checks.push(kernel::cgroup(usable, allowed.len(), memory_limit));
    Ok(Diagnosis {
        checks,
        cpus: (usable >= allowed.len()).then(|| cpus::list(&chosen)),
        shards,
        memory: format!("{}MiB", proposed_memory_mib(memory_limit, shards)),
    })
}
