//! Whether the quorum and a partition would survive one more failure.

/// Fails if the `voters` that remain, of which `running` run, would lose their majority with one more.
pub fn check_voters_left(voters: usize, running: usize) -> Result<(), String> {
    match 2 * running.saturating_sub(1) > voters {
        true => Ok(()),
        false => Err(format!(
            "{running} of {voters} voter(s) would be running, so one more failure would stop the cluster"
        )),
    }
}

/// Fails if a partition that is left with `running` replicas would refuse writes with one fewer.
pub fn check_replicas_left(
    partition: impl std::fmt::Display,
    running: usize,
    min_isr: usize,
) -> Result<(), String> {
    match running > min_isr {
        true => Ok(()),
        false => Err(format!(
            "{partition} would have {running} running replica(s) and needs {min_isr} in sync, so one more failure would stop it"
        )),
    }
}

/// The `min.insync.replicas` in force, for a topic that has `given` it or not. As in Kafka, a minimum
/// above the number of replicas means all of them.
pub fn effective_min_isr(given: Option<usize>, replicas: usize) -> usize {
    let default = if replicas >= 3 { 2 } else { 1 };
    given.unwrap_or(default).min(replicas)
}
