//! Random ids, which in a simulation follow from its seed.

use uuid::Uuid;

pub fn random_id() -> Uuid {
    #[cfg(any(test, feature = "simulation"))]
    if super::sim::is_running() {
        return Uuid::from_u128(fastrand::u128(1..));
    }
    Uuid::new_v4()
}
