//! The processors: which of them shards should have, and what else runs there.

use std::collections::{BTreeMap, BTreeSet};

use super::{Check, System};

/// With more cores than this, the first is left to interrupts and the broker's other threads.
const FEW_CORES: usize = 3;
/// An interrupt that has fired less than this since boot disturbs nobody.
const BUSY_INTERRUPTS: u64 = 100_000;

fn parse_list(text: &str) -> Vec<usize> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    text.split(',').filter_map(range).flatten().collect()
}

/// Formats ascending CPU numbers as `--cpus` and the kernel write them, such as `2-5,8`.
pub(super) fn list(cpus: &[usize]) -> String {
    let run = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    cpus.chunk_by(|one, next| one + 1 == *next)
        .map(run)
        .collect::<Vec<_>>()
        .join(",")
}

fn of_cpu(system: &System, cpu: usize, file: &str) -> Option<String> {
    system.read(format!("sys/devices/system/cpu/cpu{cpu}/{file}"))
}

/// The allowed CPUs of each NUMA node that has any.
fn by_node(system: &System, allowed: &[usize]) -> BTreeMap<usize, Vec<usize>> {
    let nodes = parse_list(
        &system
            .read("sys/devices/system/node/online")
            .unwrap_or_default(),
    );
    let cpus_of = |node| {
        let mut cpus =
            parse_list(&system.read(format!("sys/devices/system/node/node{node}/cpulist"))?);
        cpus.retain(|cpu| allowed.contains(cpu));
        (!cpus.is_empty()).then_some((node, cpus))
    };
    nodes.into_iter().filter_map(cpus_of).collect()
}

fn one_per_core(system: &System, cpus: &[usize]) -> Vec<usize> {
    let mut cores = BTreeSet::new();
    let is_first = |cpu: &usize| {
        of_cpu(system, *cpu, "topology/thread_siblings_list").is_none_or(|core| cores.insert(core))
    };
    cpus.iter().copied().filter(is_first).collect()
}

/// One thread of each core of the largest NUMA node.
pub(super) fn choose(system: &System, allowed: &[usize]) -> Vec<usize> {
    let largest = by_node(system, allowed)
        .into_values()
        .rev()
        .max_by_key(Vec::len);
    let mut cores = one_per_core(system, largest.as_deref().unwrap_or(allowed));
    cores.split_off(usize::from(cores.len() > FEW_CORES))
}

pub(super) fn checks(system: &System, allowed: &[usize], chosen: &[usize]) -> [Check; 4] {
    let (cores, nodes) = (
        one_per_core(system, allowed).len(),
        by_node(system, allowed).len().max(1),
    );
    let serve = format!("ringlane serve --cpus {}", list(chosen));
    [
        governor(system, chosen),
        Check::ok("smt", format!("{} allowed CPUs are on {cores} cores", allowed.len())).warn_if(
            cores < allowed.len(),
            "By default each gets a shard, and two on one core slow each other. Use one thread of each core.",
            &serve,
        ),
        Check::ok("numa", format!("the allowed CPUs are on {nodes} node(s)")).warn_if(
            nodes > 1,
            "Shards pass buffers to each other. Keep them on one node, if its cores are enough.",
            &serve,
        ),
        interrupts(system, allowed, chosen),
    ]
}

fn governor(system: &System, chosen: &[usize]) -> Check {
    let governors = chosen
        .iter()
        .filter_map(|&cpu| of_cpu(system, cpu, "cpufreq/scaling_governor"));
    let governors = Vec::from_iter(governors.collect::<BTreeSet<_>>());
    match governors.is_empty() {
        true => Check::unknown(
            "governor",
            "the kernel does not set the CPUs' frequency, as in most virtual machines",
        ),
        false => Check::ok("governor", governors.join(", ")).warn_if(
            governors != ["performance"],
            "A core that has slowed down answers the next request late.",
            format!(
                "sudo cpupower --cpu {} frequency-set --governor performance",
                list(chosen)
            ),
        ),
    }
}

/// Looks for busy interrupts on the shards' CPUs. Disk interrupts are left out: the kernel places them, and a
/// completion belongs on the core that waits for it.
fn interrupts(system: &System, allowed: &[usize], chosen: &[usize]) -> Check {
    let Some(table) = system.read("proc/interrupts").filter(|it| !it.is_empty()) else {
        return Check::unknown("irq", "/proc/interrupts cannot be read");
    };
    let on_shard = |line: &str| {
        let (number, rest) = line.trim().split_once(':')?;
        let fired: u64 = rest
            .split_whitespace()
            .map_while(|it| it.parse::<u64>().ok())
            .sum();
        let cpus = parse_list(&system.read(format!("proc/irq/{number}/effective_affinity_list"))?);
        let is_disk = rest.contains("nvme") || rest.contains("-req.");
        (fired >= BUSY_INTERRUPTS && !is_disk && cpus.iter().any(|cpu| chosen.contains(cpu)))
            .then(|| number.to_owned())
    };
    let busy: Vec<_> = table.lines().filter_map(on_shard).collect();
    let spare: Vec<_> = allowed
        .iter()
        .copied()
        .filter(|cpu| !chosen.contains(cpu))
        .collect();
    let finding = match (busy.is_empty(), spare.is_empty()) {
        (true, _) => "no busy interrupt lands on the shards' CPUs".to_owned(),
        (false, true) => format!(
            "IRQ {} on the shards' CPUs, and no other CPU is free",
            busy.join(", ")
        ),
        (false, false) => format!("IRQ {} on the shards' CPUs", busy.join(", ")),
    };
    Check::ok("irq", finding).warn_if(
        !busy.is_empty() && !spare.is_empty(),
        "Move them to the other CPUs, and keep irqbalance from moving them back.",
        format!(
            "for irq in {}; do echo {} | sudo tee /proc/irq/$irq/smp_affinity_list; done",
            busy.join(" "),
            list(&spare)
        ),
    )
}
