//! The filesystem and the device under the data directory.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use ringlane_runtime::{AlignedBuf, BLOCK};
use rustix::fs::{AtFlags, StatxFlags, major, minor};

use super::{Check, System, shell_word};

const BLOCKS: usize = 200;
const MEASURE_FOR: Duration = Duration::from_secs(2);
/// Network disks take about this long, and NVMe a tenth of it.
const SLOW_FLUSH: Duration = Duration::from_millis(2);
const ENOUGH_FREE_BYTES: u64 = 1 << 30;
const MOVE: &str = "ringlane serve --data-dir DIRECTORY_ON_XFS_OR_EXT4";

pub(super) fn checks(system: &System, data_dir: &Path) -> Vec<Check> {
    let absolute = std::path::absolute(data_dir).unwrap_or_else(|_| data_dir.into());
    // The directory may be yet to be made.
    let existing = absolute
        .ancestors()
        .find(|it| it.exists())
        .unwrap_or(Path::new("/"));
    let mut checks = vec![filesystem(existing)];
    // A file without a name leaves nothing behind, however this ends.
    let flags = libc::O_TMPFILE | libc::O_DIRECT | libc::O_DSYNC;
    match File::options()
        .write(true)
        .custom_flags(flags)
        .open(existing)
    {
        Ok(file) => checks.extend([
            Check::ok("o_direct", "supported"),
            alignment(&file),
            flush_latency(&file),
        ]),
        Err(error) => checks.push(unusable(&absolute, &error)),
    }
    let number = existing.metadata().map_or(0, |it| it.dev());
    checks.extend(device(
        system,
        &format!("{}:{}", major(number), minor(number)),
    ));
    checks
}

fn unusable(directory: &Path, error: &io::Error) -> Check {
    let finding = format!("cannot be tried in {}: {error}", directory.display());
    let owner = directory.metadata().map_or(0, |it| it.uid());
    match error.kind() {
        io::ErrorKind::Unsupported => Check::unknown("o_direct", finding),
        io::ErrorKind::InvalidInput => Check::ok("o_direct", "not supported").fail_if(
            true,
            "Use a filesystem with direct I/O.",
            MOVE,
        ),
        io::ErrorKind::PermissionDenied
            if ![0, rustix::process::geteuid().as_raw()].contains(&owner) =>
        {
            Check::unknown(
                "o_direct",
                format!(
                    "{finding}. Run this as its owner: sudo -u '#{}' ringlane doctor --data-dir {}",
                    owner,
                    shell_word(directory)
                ),
            )
        }
        _ => Check::ok("o_direct", finding).fail_if(
            true,
            "Give the broker's user a directory that it can write to.",
            format!("sudo install -d -o \"$USER\" {}", shell_word(directory)),
        ),
    }
}

fn filesystem(directory: &Path) -> Check {
    let Ok(found) = rustix::fs::statfs(directory) else {
        return Check::unknown("filesystem", "cannot be examined");
    };
    let (kind, is_usual) = match found.f_type {
        libc::EXT4_SUPER_MAGIC => ("ext4", true),
        libc::XFS_SUPER_MAGIC => ("XFS", true),
        libc::TMPFS_MAGIC => ("tmpfs, which is lost with the power", false),
        libc::OVERLAYFS_SUPER_MAGIC => ("overlayfs, which is lost with its container", false),
        _ => ("neither ext4 nor XFS", false),
    };
    let free = found.f_bavail * found.f_bsize as u64;
    Check::ok(
        "filesystem",
        format!("{kind}, with {} free", ByteSize(free)),
    )
    .warn_if(
        !is_usual,
        "Keep the data on XFS or ext4, on a local disk.",
        MOVE,
    )
    .warn_if(
        free < ENOUGH_FREE_BYTES,
        "Free some space.",
        format!("df -h {}", shell_word(directory)),
    )
}

fn alignment(file: &File) -> Check {
    match rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN) {
        Ok(found) if found.stx_dio_offset_align > 0 => {
            let needed = found.stx_dio_offset_align.max(found.stx_dio_mem_align) as usize;
            Check::ok(
                "alignment",
                format!("direct I/O needs {needed} bytes, and gets {BLOCK}"),
            )
            .fail_if(
                needed > BLOCK,
                "Use a device with sectors of at most 4 KiB.",
                "lsblk --output NAME,LOG-SEC",
            )
        }
        _ => Check::unknown("alignment", "the kernel does not tell"),
    }
}

/// Overwrites single blocks, as the journal does.
fn flush_latency(file: &File) -> Check {
    let measure = || -> io::Result<Vec<Duration>> {
        let zeros = AlignedBuf::padded(&vec![0; BLOCKS * BLOCK]);
        file.write_all_at(&zeros, 0)?;
        let (began, mut times) = (Instant::now(), Vec::new());
        while times.len() < BLOCKS && began.elapsed() < MEASURE_FOR {
            let started = Instant::now();
            file.write_all_at(&zeros[..BLOCK], (times.len() * BLOCK) as u64)?;
            times.push(started.elapsed());
        }
        times.sort();
        Ok(times)
    };
    match measure() {
        Ok(times) => {
            let (median, slowest) = (times[times.len() / 2], times[times.len() - 1]);
            let (us, most_us, count) = (median.as_micros(), slowest.as_micros(), times.len());
            Check::ok("flush_latency", format!("median {us} µs, slowest {most_us} µs, of {count} flushed 4 KiB writes")).warn_if(
                median > SLOW_FLUSH,
                "Every acknowledgement waits for a flush. A local drive with power-loss protection is quickest.",
                "ringlane bench --rate 1000",
            )
        }
        Err(error) => Check::ok("flush_latency", format!("a write failed: {error}")).fail_if(
            true,
            "Look at the kernel's log.",
            "sudo dmesg",
        ),
    }
}

pub(super) fn device(system: &System, number: &str) -> [Check; 2] {
    // A partition has no queue of its own.
    let node = system
        .path("sys/dev/block")
        .join(number)
        .canonicalize()
        .unwrap_or_default();
    let disk = node
        .ancestors()
        .take(2)
        .find(|it| it.join("queue/scheduler").exists());
    let Some((disk, name)) = disk.and_then(|it| Some((it, it.file_name()?.to_string_lossy())))
    else {
        return ["scheduler", "write_cache"]
            .map(|name| Check::unknown(name, "the directory is on no single block device"));
    };
    let setting = |file: &str| {
        system
            .read(disk.join("queue").join(file))
            .unwrap_or_default()
    };
    let listed = setting("scheduler");
    let scheduler = listed.split(['[', ']']).nth(1).unwrap_or(&listed);
    let cache = match (setting("write_cache").as_str(), setting("fua").as_str()) {
        ("write through", _) => {
            "write through: a flush costs nothing, which is safe only if the device has no volatile cache"
        }
        (_, "1") => "write back, with FUA: a flushed write is one command",
        _ => "write back, without FUA: each flushed write also flushes the cache",
    };
    [
        Check::ok("scheduler", format!("{name} uses {scheduler}")).warn_if(
            scheduler != "none",
            "A scheduler only delays a solid-state drive.",
            format!("echo none | sudo tee /sys/block/{name}/queue/scheduler"),
        ),
        Check::ok("write_cache", format!("{name} is {cache}")),
    ]
}
