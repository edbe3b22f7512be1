//! `ringlane doctor`.

use std::fmt::Write;

use crate::doctor::{Diagnosis, Status, diagnose, shell_word};
use crate::output::{Output, count, printable};
use crate::{DataDirOptions, Outcome};

pub fn run(DataDirOptions { data_dir, json }: DataDirOptions) -> Outcome {
    let diagnosis = diagnose(&data_dir)?;
    Output { json }.show(&diagnosis, || to_text(&diagnosis, &shell_word(&data_dir)))?;
    match diagnosis
        .checks
        .iter()
        .filter(|it| it.status == Status::Fail)
        .count()
    {
        0 => Ok(()),
        failed => Err(format!(
            "{} failed, so a broker would not start here",
            count(failed, "check")
        )
        .into()),
    }
}

fn to_text(
    Diagnosis {
        checks,
        cpus,
        shards,
        memory,
    }: &Diagnosis,
    data_dir: &str,
) -> String {
    let mut text = String::new();
    let mut line = |status: &str, name: &str, rest: &str| {
        let _ = writeln!(text, "{status:<5}{name:<19}{}", printable(rest.as_bytes()));
    };
    for check in checks {
        let status = match check.status {
            Status::Ok => "ok",
            Status::Unknown => "?",
            Status::Warn => "WARN",
            Status::Fail => "FAIL",
        };
        line(status, check.name, &check.finding);
        check.advice.inspect(|advice| line("", "", advice));
        check
            .command
            .as_ref()
            .inspect(|command| line("", "", &format!("$ {command}")));
    }
    let placement = cpus.as_ref().map_or(format!("--shards {shards}"), |cpus| {
        format!("--cpus {cpus}")
    });
    let data_dir = printable(data_dir.as_bytes());
    text + &format!(
        "\nFor this host:\n  ringlane serve --data-dir {data_dir} {placement} --memory {memory}\n"
    )
}
