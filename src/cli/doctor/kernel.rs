//! The kernel, and what it allows this process.

use bytesize::ByteSize;
use ringlane_runtime::host;
use rustix::process::{Resource, getrlimit};

use super::{Check, System};

/// The first kernel with every io_uring operation that the broker uses.
const OLDEST_KERNEL: (u32, u32) = (5, 15);
const ENOUGH_FILES: u64 = 65_536;
/// The kernel's own default since 5.16. Rings count against it for a user who is not root.
const ENOUGH_LOCKED_BYTES: u64 = 8 << 20;
/// The memory bound is promised from 64 MiB a shard, and the default takes half of the limit.
const ENOUGH_BYTES_PER_CPU: u64 = 128 << 20;
const SECCOMP_COMMAND: &str = "docker run --security-opt seccomp=tuning/seccomp.json ringlane";

pub(super) fn checks(system: &System) -> Vec<Check> {
    let release = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    let operations = host::missing_ring_operations();
    let is_refused = operations.is_err();
    let ring = match operations {
        Ok(missing) if missing.is_empty() => Check::ok("io_uring", "has every operation that is used"),
        Ok(missing) => Check::ok("io_uring", format!("lacks {}", missing.join(", "))).fail_if(true, "Install a newer kernel.", "uname -r"),
        Err(error) => Check::ok("io_uring", format!("is refused: {error}")).fail_if(
            true,
            "See the next two checks. If both pass, the kernel was built without it, or a sandbox hides it.",
            "grep CONFIG_IO_URING /boot/config-$(uname -r)",
        ),
    };
    vec![
        version(&release),
        ring,
        switch(system, is_refused),
        seccomp(system, is_refused),
        memlock(),
        open_files(),
    ]
}

pub(super) fn version(release: &str) -> Check {
    let mut numbers = release
        .split(|it: char| !it.is_ascii_digit())
        .map(|it| it.parse().unwrap_or(0));
    let version = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
    Check::ok("kernel", format!("Linux {release}")).warn_if(
        version < OLDEST_KERNEL,
        "Install Linux 5.15 or later, unless this one has had io_uring ported back to it.",
        "uname -r",
    )
}

pub(super) fn switch(system: &System, is_refused: bool) -> Check {
    let value = system.read("proc/sys/kernel/io_uring_disabled");
    let finding = match &value {
        Some(value) => format!("kernel.io_uring_disabled is {value}"),
        None => "this kernel has no such switch".to_owned(),
    };
    Check::ok("io_uring_disabled", finding).fail_if(
        is_refused && value.is_some_and(|it| it != "0"),
        "Allow io_uring, and keep the setting in /etc/sysctl.d.",
        "sudo sysctl kernel.io_uring_disabled=0",
    )
}

pub(super) fn seccomp(system: &System, is_refused: bool) -> Check {
    let status = system.read("proc/self/status").unwrap_or_default();
    match status
        .lines()
        .find_map(|line| line.strip_prefix("Seccomp:"))
        .map(str::trim)
    {
        None | Some("0") => Check::ok("seccomp", "no filter"),
        Some(_) if !is_refused => Check::ok("seccomp", "a filter, which allows io_uring"),
        Some(_) => Check::ok("seccomp", "a filter, which may be what refuses io_uring").fail_if(
            true,
            "Use a profile that allows io_uring_setup, io_uring_enter and io_uring_register.",
            SECCOMP_COMMAND,
        ),
    }
}

fn memlock() -> Check {
    const RAISE: &str = "sudo prlimit --pid $$ --memlock=67108864";
    let limit = getrlimit(Resource::Memlock).maximum;
    Check::ok("memlock", limit.map_or("unlimited".to_owned(), |it| ByteSize(it).to_string())).warn_if(
        limit.is_some_and(|it| it < ENOUGH_LOCKED_BYTES),
        "Rings may count as locked memory, so many shards can fail to start. In a unit, set LimitMEMLOCK=64M.",
        RAISE,
    )
    .fail_if(
        limit.is_some_and(|it| it < ringlane_runtime::host::LEAST_LOCKED_BYTES),
        "A broker needs 512 KiB to start. In a unit, set LimitMEMLOCK=64M.",
        RAISE,
    )
}

fn open_files() -> Check {
    let limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    Check::ok("open_files", format!("the hard limit is {limit}")).warn_if(
        limit < ENOUGH_FILES,
        "That bounds connections and open segments. In a unit, set LimitNOFILE=1048576.",
        "sudo prlimit --pid $$ --nofile=1048576",
    )
}

pub(super) fn cgroup(usable: usize, allowed: usize, memory_bytes: u64) -> Check {
    let finding = format!(
        "time for {usable} of {allowed} CPUs, and {} of memory",
        ByteSize(memory_bytes)
    );
    Check::ok("cgroup", finding)
        .warn_if(
            usable < allowed,
            "A CPU quota pauses every shard once it is used up. Give the broker whole CPUs instead.",
            format!("docker update --cpus 0 --cpuset-cpus 0-{} ringlane", usable - 1),
        )
        .warn_if(
            memory_bytes < ENOUGH_BYTES_PER_CPU * usable as u64,
            "That is little for a shard on each CPU. Allow more, or run fewer shards.",
            "ringlane serve --shards 1",
        )
}
