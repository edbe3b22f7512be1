//! A network namespace of a test's own, which nothing else can reach and which reaches nothing else.

use std::process::Command;

const INSIDE: &str = "RINGLANE_TEST_IS_IN_NAMESPACE";

/// Runs the calling test again, in a namespace that the shell has run `setup` in, and there calls `test`.
pub fn enter(setup: &str, test: impl FnOnce()) {
    if std::env::var_os(INSIDE).is_some() {
        return test();
    }
    let script = format!(r#"PATH=$PATH:/usr/sbin; ip link set lo up && {setup} && exec "$@""#);
    let output = Command::new("unshare")
        .args(["--map-root-user", "--net", "sh", "-c", &script, "sh"])
        .arg(std::env::current_exe().unwrap())
        .args([
            "--ignored",
            "--exact",
            std::thread::current().name().unwrap(),
        ])
        .env(INSIDE, "")
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        output.status.success() && said.contains("ok. 1 passed"),
        "with user namespaces and `ip`:\n{said}"
    );
}
