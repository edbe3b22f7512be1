//! Hosts that the tests do not run on, as the kernel's files would show them.

use super::*;

fn system(files: &[(String, String)]) -> (System, tempfile::TempDir) {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, format!("{text}\n")).unwrap();
    }
    (System(root.path().into()), root)
}

fn owned<const N: usize>(files: [(&str, &str); N]) -> Vec<(String, String)> {
    files.map(|(path, text)| (path.into(), text.into())).into()
}

#[test]
fn a_server_with_two_sockets_and_smt_gets_one_thread_of_each_core_of_one_node() {
    let mut files = owned([
        ("sys/devices/system/node/online", "0-1"),
        ("sys/devices/system/node/node0/cpulist", "0-3,8-11"),
        ("sys/devices/system/node/node1/cpulist", "4-7,12-15"),
        (
            "proc/interrupts",
            "CPU0 CPU1\n 40: 900000 0 PCI-MSI eth0-rx-0\n 41: 5 0 PCI-MSI eth0\n 42: 900000 0 PCI-MSI nvme0q1\nLOC: 900000 1 timer",
        ),
        ("proc/irq/40/effective_affinity_list", "2"),
        ("proc/irq/41/effective_affinity_list", "2"),
        ("proc/irq/42/effective_affinity_list", "2"),
    ]);
    for cpu in 0..16 {
        let directory = format!("sys/devices/system/cpu/cpu{cpu}");
        files.push((
            format!("{directory}/topology/thread_siblings_list"),
            format!("{},{}", cpu % 8, cpu % 8 + 8),
        ));
        files.push((
            format!("{directory}/cpufreq/scaling_governor"),
            "powersave".into(),
        ));
    }
    let ((system, _root), allowed) = (system(&files), Vec::from_iter(0..16));
    let chosen = cpus::choose(&system, &allowed);
    assert_eq!(chosen, [1, 2, 3]);
    assert_eq!(
        cpus::checks(&system, &allowed, &chosen).map(|it| it.command.unwrap()),
        [
            "sudo cpupower --cpu 1-3 frequency-set --governor performance",
            "ringlane serve --cpus 1-3",
            "ringlane serve --cpus 1-3",
            "for irq in 40; do echo 0,4-15 | sudo tee /proc/irq/$irq/smp_affinity_list; done",
        ]
    );
    assert_eq!(cpus::choose(&system, &[5, 13]), [5]);
}

#[test]
fn a_host_that_tells_nothing_gets_every_cpu_and_no_warning() {
    let (system, _root) = system(&[]);
    assert_eq!(cpus::choose(&system, &[0, 1]), [0, 1]);
    let checks = cpus::checks(&system, &[0, 1], &[0, 1])
        .into_iter()
        .chain(disk::device(&system, "0:0"));
    assert!(checks.into_iter().all(|it| it.command.is_none()));
}

#[test]
fn a_switch_or_a_filter_is_blamed_only_if_io_uring_is_refused() {
    let (system, _root) = system(&owned([
        ("proc/sys/kernel/io_uring_disabled", "1"),
        ("proc/self/status", "Seccomp:\t2"),
    ]));
    for check in [kernel::switch, kernel::seccomp] {
        assert_eq!(
            [false, true].map(|refused| check(&system, refused).status),
            [Status::Ok, Status::Fail]
        );
    }
    assert_eq!(
        ["5.4.0-42", "5.15.0", "6.1-rc1"].map(|it| kernel::version(it).status),
        [Status::Warn, Status::Ok, Status::Ok]
    );
}

#[test]
fn a_partition_is_judged_by_its_disk() {
    let (system, root) = system(&owned([
        ("sys/nvme0n1/queue/scheduler", "none [bfq]"),
        ("sys/nvme0n1/p2/size", "1"),
        ("sys/dev/block/x", ""),
    ]));
    std::os::unix::fs::symlink(
        root.path().join("sys/nvme0n1/p2"),
        root.path().join("sys/dev/block/259:2"),
    )
    .unwrap();
    let [scheduler, _] = disk::device(&system, "259:2");
    assert_eq!(
        scheduler.command.unwrap(),
        "echo none | sudo tee /sys/block/nvme0n1/queue/scheduler"
    );
}
