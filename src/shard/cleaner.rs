//! Drives retention and compaction in the background.

use std::rc::Rc;

use super::{Shard, Store};

impl Shard {
    pub(super) fn start_cleaner(self: &Rc<Self>, _store: &Rc<Store>) {}
}
