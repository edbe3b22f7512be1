//! Divides the host's processors, memory and descriptors among the shards.

use bytesize::ByteSize;
use ringlane_common::config::Startup;
use ringlane_runtime::host;
use ringlane_storage::Limits;

use super::Failure;
use crate::peer::{LinkLimits, carrier_threads};
use crate::shard::{MIN_SHARD_BYTES, MemoryPlan};
use crate::{admin, registry};

const DEFAULT_SHARD_BYTES: u64 = 512 << 20;
/// With less memory for each CPU, the default is fewer shards.
const LEAST_DEFAULT_SHARD_BYTES: u64 = 32 << 20;
/// With less memory for each shard, huge pages would take the process too far above `--memory`.
const HUGE_PAGES_FROM: u64 = 256 << 20;
/// A thread's rings, timers and wake-ups, and its journal and checkpoint files.
const DESCRIPTORS_PER_THREAD: usize = 24;
/// A connection between nodes has one descriptor for its thread, and one through which any thread can end it.
const DESCRIPTORS_PER_PEER_CONNECTION: usize = 2;
/// Uploads, and the downloads that fill its cache. Each has a socket or a file.
const STORE_REQUESTS_PER_SHARD: usize = 96;
const MIN_CONNECTIONS: usize = 16;

#[derive(Clone)]
pub struct Resources {
    /// For each shard, the CPU that it is pinned to.
    pub cpus: Vec<Option<usize>>,
    pub memory: MemoryPlan,
    /// False in a simulation, whose nodes share a process.
    pub watches_resident_memory: bool,
    pub store: Limits,
    pub connections: usize,
}

impl Resources {
    pub fn plan(startup: &Startup) -> Result<Self, Failure> {
        let most_memory = match startup.memory {
            Some(total) => total,
            None => host::memory_limit()? / 2,
        };
        let cpus = choose_cpus(startup, most_memory)?;
        let shards = cpus.len();
        let total =
            (startup.memory).unwrap_or(most_memory.min(DEFAULT_SHARD_BYTES * shards as u64));
        if total < (MIN_SHARD_BYTES * shards) as u64 {
            let (total, least) = (ByteSize(total), ByteSize(MIN_SHARD_BYTES as u64));
            return Err(format!("{total} is too little for {shards} shard(s), which need {least} each: raise --memory or lower --shards").into());
        }
        host::set_huge_pages(total >= HUGE_PAGES_FROM * shards as u64);
        let memory = MemoryPlan {
            total: total as usize,
            shards,
        };

        let descriptors = host::raise_descriptor_limit();
        let open_files = (descriptors / 4 / shards).clamp(8, 4096);
        // The listener's and the admin port's threads open no data files, and together need less than one share.
        let has_store = startup.object_store.is_some() || startup.restore.is_some();
        let for_store = usize::from(has_store)
            * (2 * DESCRIPTORS_PER_THREAD + STORE_REQUESTS_PER_SHARD * shards);
        let taken = DESCRIPTORS_PER_THREAD * (shards + 2)
            + admin::MAX_CONNECTIONS
            + startup
                .registry_listen
                .as_ref()
                .map_or(0, |_| registry::MAX_CONNECTIONS)
            + open_files * shards
            + for_store;
        if descriptors < taken + MIN_CONNECTIONS {
            return Err(format!("the limit of {descriptors} open files is too low for {shards} shard(s): raise it, or lower --shards").into());
        }
        let for_peers = descriptors_for_peers(startup, shards, descriptors, descriptors - taken);
        Ok(Self {
            cpus,
            memory,
            watches_resident_memory: true,
            store: Limits::new(memory.usual_cache(), open_files),
            connections: memory.connections().min(descriptors - taken - for_peers),
        })
    }
}

/// What clients may not take of the `left` descriptors: a quarter of the limit, so that nodes can join
/// later, or more if the listed voters would need it.
fn descriptors_for_peers(startup: &Startup, shards: usize, limit: usize, left: usize) -> usize {
    if startup.cluster_listen.is_none() {
        return 0;
    }
    let others = (startup.voters.keys()).filter(|&&node| Some(node) != startup.node_id);
    let others = others.count();
    let connections = others * LinkLimits::DEFAULT.connections_with_one(others);
    let carriers = carrier_threads(shards).min(connections);
    let needed = DESCRIPTORS_PER_PEER_CONNECTION * connections + DESCRIPTORS_PER_THREAD * carriers;
    let reserved = needed
        .max(limit / 4)
        .min(left - MIN_CONNECTIONS.max(left / 4));
    if reserved < needed {
        tracing::warn!(
            limit,
            reserved,
            needed,
            "the limit on open files leaves less for connections to other nodes than they may need: raise it"
        );
    }
    reserved
}

fn choose_cpus(startup: &Startup, memory: u64) -> Result<Vec<Option<usize>>, Failure> {
    let (allowed, usable) = (host::allowed_cpus(), host::usable_cpu_count());
    if let Some(cpu) = startup
        .cpus
        .iter()
        .flatten()
        .find(|cpu| !allowed.contains(cpu))
    {
        return Err(
            format!("--cpus names CPU {cpu}, but this process may use only {allowed:?}").into(),
        );
    }
    let available = startup.cpus.as_ref().map_or(usable, Vec::len);
    let affordable = (memory / LEAST_DEFAULT_SHARD_BYTES).max(1) as usize;
    let shards = startup.shards.unwrap_or(match startup.cpus {
        Some(_) => available,
        None => available.min(affordable),
    });
    if shards > available {
        tracing::warn!(
            shards,
            cpus = available,
            "there are more shards than CPUs, so they share them"
        );
    }
    let pinned: &[usize] = match &startup.cpus {
        Some(chosen) => chosen,
        // Under a cgroup's quota, other containers would pick the same first CPUs.
        None if shards > usable || usable < allowed.len() => &[],
        None => &allowed,
    };
    Ok((0..shards)
        .map(|shard| pinned.get(shard % pinned.len().max(1)).copied())
        .collect())
}
