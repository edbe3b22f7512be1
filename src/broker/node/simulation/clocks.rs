//! Each machine's wall clock. All are slightly off, and a fault makes one wrong by minutes or weeks.

use super::cluster::{Cluster, Node};

const DRIFT_MS: i64 = 1_000;
/// How much older a record can look when one good clock stamps it and another measures its age.
pub const TOLERANCE_MS: i64 = 2 * DRIFT_MS;
/// Wrong clocks differ by more than twice the five minutes that nodes allow, so none agrees with another.
const STEP_MS: i64 = 11 * 60_000;
pub const DAY_MS: i64 = 86_400_000;

pub fn good_skew_ms() -> i64 {
    fastrand::i64(-DRIFT_MS..=DRIFT_MS)
}

/// Usually corrects the other clocks first. When it does not, the good clocks may lose their majority.
pub fn set_wrong(cluster: &Cluster, node: &Node) {
    if fastrand::u8(..4) > 0 {
        correct_all(cluster);
    }
    let used = &mut *cluster.wrong_skews_ms.borrow_mut();
    let draw = || (fastrand::i64(1..4000) >> fastrand::u8(..10)) * [-1, 1][fastrand::usize(..2)];
    let skews = std::iter::repeat_with(|| draw() * STEP_MS);
    let skew_ms = skews.filter(|&it| it != 0).find(|&it| used.insert(it));
    cluster.set_clock_skew(node, skew_ms.unwrap());
}

pub fn correct_all(cluster: &Cluster) {
    for node in cluster
        .nodes()
        .filter(|it| it.skew_ms.get().abs() > DRIFT_MS)
    {
        cluster.set_clock_skew(node, good_skew_ms());
    }
}
