//! How far consumer groups have come: their committed offsets beside their partitions' bounds.

use std::collections::BTreeMap;

use futures::future::join;
use ringlane_protocol::Offset;
use ringlane_protocol::messages::{EARLIEST, LATEST, ListedGroup, lag};

use crate::internal_client::Lookups;

/// The start and end of each partition that has been asked about.
pub(super) type KnownBounds = BTreeMap<(String, i32), (Option<Offset>, Option<Offset>)>;

/// Where a consumer group stands in one partition.
pub(super) struct Progress {
    pub topic: String,
    pub partition: i32,
    pub committed: Offset,
    pub start: Option<Offset>,
    pub end: Option<Offset>,
}

impl Progress {
    pub fn lag(&self) -> Option<i64> {
        Some(lag(self.committed.0, self.start?.0, self.end?.0))
    }
}

pub(super) fn is_share_group(group: &ListedGroup) -> bool {
    group.group_type.eq_ignore_ascii_case("share")
}

/// By group. Asks no leader about a partition that is in `bounds`, and adds the others to it.
pub(super) async fn progress_of(
    lookups: Lookups<'_>,
    groups: impl Iterator<Item = &str>,
    bounds: &mut KnownBounds,
) -> BTreeMap<String, Vec<Progress>> {
    let row = |(topic, partition, committed)| Progress {
        topic,
        partition,
        committed,
        start: None,
        end: None,
    };
    let committed = lookups.committed_offsets(groups).await.into_iter();
    let mut all: BTreeMap<_, Vec<_>> = committed
        .map(|(group, rows)| (group, rows.into_iter().map(row).collect()))
        .collect();
    let partitions = all
        .values()
        .flatten()
        .filter(|it| !bounds.contains_key(&(it.topic.clone(), it.partition)))
        .map(|it| (it.topic.as_str(), it.partition));
    let at = |timestamp| lookups.offsets(partitions.clone().collect(), timestamp);
    let (starts, ends) = join(at(EARLIEST), at(LATEST)).await;
    for row in all.values_mut().flatten() {
        let key = (row.topic.clone(), row.partition);
        let told = (starts.get(&key).copied(), ends.get(&key).copied());
        (row.start, row.end) = *bounds.entry(key).or_insert(told);
    }
    all
}
