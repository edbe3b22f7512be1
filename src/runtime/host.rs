//! What the host allows this process: processors, memory and descriptors.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// glommio refuses to start under a lower limit on locked memory, even as root.
pub const LEAST_LOCKED_BYTES: u64 = 512 << 10;

/// The CPUs in this process's affinity mask.
pub fn allowed_cpus() -> Vec<usize> {
    core_affinity::get_core_ids()
        .unwrap_or_default()
        .into_iter()
        .map(|core| core.id)
        .collect()
}

/// How many CPUs can be kept busy, given the affinity mask and any cgroup quota.
pub fn usable_cpu_count() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The host's memory, or the cgroup's limit if that is lower.
pub fn memory_limit() -> Result<u64, sysinfo::Error> {
    let mut system = sysinfo::System::new()?;
    system.refresh_memory();
    let own = sysinfo::Pid::from_u32(std::process::id());
    system.refresh_processes(sysinfo::ProcessesToUpdate::Some(&[own]), false);
    let cgroup = system
        .process(own)
        .and_then(sysinfo::Process::cgroup_limits);
    Ok(cgroup
        .map_or(u64::MAX, |limits| limits.total_memory)
        .min(system.total_memory()))
}

/// Raises the soft limit on descriptors to the hard one, and returns the limit now in force.
pub fn raise_descriptor_limit() -> usize {
    raise_limit(Resource::Nofile)
}

pub(super) fn raise_limit(resource: Resource) -> usize {
    let Rlimit { maximum, .. } = getrlimit(resource);
    let _ = setrlimit(
        resource,
        Rlimit {
            current: maximum,
            maximum,
        },
    );
    getrlimit(resource)
        .current
        .map_or(usize::MAX, |limit| limit as usize)
}

pub fn name() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}

/// Each huge page that the allocator touches is resident whole, which costs about 15 MiB a shard.
pub fn set_huge_pages(are_allowed: bool) {
    let is_disabled = usize::from(!are_allowed);
    // SAFETY: this option takes only numbers. A failure leaves things as they were.
    unsafe {
        libc::prctl(
            libc::PR_SET_THP_DISABLE,
            is_disabled,
            0usize,
            0usize,
            0usize,
        )
    };
}

/// An unoptimised program counts for no more than this, so that it behaves under a small `--memory` as a release does.
pub const RELEASE_PROGRAM_BYTES: usize = 26 << 20;

/// This process's resident memory, or zero without `/proc`.
pub fn resident_bytes() -> usize {
    let fields = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    let bytes = |place| {
        fields
            .split(' ')
            .nth(place)
            .and_then(|it| it.parse().ok())
            .unwrap_or(0)
            * rustix::param::page_size()
    };
    let (all, of_files) = (bytes(1), bytes(2));
    all - if cfg!(debug_assertions) {
        of_files.saturating_sub(RELEASE_PROGRAM_BYTES)
    } else {
        0
    }
}

/// The io_uring operations that the broker uses and this kernel lacks. It fails if io_uring is refused.
pub fn missing_ring_operations() -> std::io::Result<Vec<&'static str>> {
    macro_rules! named {
        ($($name:ident),*) => { [$((stringify!($name), io_uring::opcode::$name::CODE)),*] };
    }
    let mut probe = io_uring::Probe::new();
    io_uring::IoUring::new(2)?
        .submitter()
        .register_probe(&mut probe)?;
    let used = named!(
        Read,
        Writev,
        Fsync,
        Fallocate,
        OpenAt,
        MkDirAt,
        RenameAt,
        UnlinkAt,
        PollAdd,
        SendMsg,
        Timeout,
        AsyncCancel
    );
    Ok(used
        .into_iter()
        .filter(|(_, code)| !probe.is_supported(*code))
        .map(|(name, _)| name)
        .collect())
}
