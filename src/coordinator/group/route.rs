//! Maps a group to its partition of `__consumer_offsets`, splits a call that names several groups, and merges
//! the replies.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::{
    ConsumerGroupDescribeResponse, DeleteGroupsResponse, DescribeGroupsResponse,
    DescribeShareGroupOffsetsRequest, DescribeShareGroupOffsetsResponse, ListGroupsResponse,
    OffsetFetchResponse, ShareGroupDescribeResponse,
};

use super::admin::normalize_filters;
use super::call::{Call, Reply, Request};
use super::offset_fetch::MANY_GROUPS_VERSION;

/// The partition of `__consumer_offsets` that holds a group, by Kafka's rule: Java's string hash.
pub fn partition_for(group_id: &str, partitions: i32) -> i32 {
    let hash = group_id.encode_utf16().fold(0i32, |hash, unit| {
        hash.wrapping_mul(31).wrapping_add(unit.into())
    });
    hash.checked_abs().unwrap_or(0) % partitions
}

/// Puts the replies to the parts of a call back together.
#[derive(Debug, Default)]
pub struct SplitCall {
    /// For each group of the call, the part that answers for it.
    sources: Vec<usize>,
}

impl Call {
    /// Returns a call for each partition that must answer, and at least one. ListGroups goes to all.
    pub fn split(mut self, partitions: i32) -> (Vec<(i32, Call)>, SplitCall) {
        let group_id = match &mut self.request {
            Request::JoinGroup(request) => &request.group_id,
            Request::SyncGroup(request) => &request.group_id,
            Request::Heartbeat(request) => &request.group_id,
            Request::LeaveGroup(request) => &request.group_id,
            Request::ConsumerGroupHeartbeat(request) => &request.group_id,
            Request::OffsetCommit(request) => &request.group_id,
            Request::OffsetDelete(request) => &request.group_id,
            Request::ShareGroupHeartbeat(request) => &request.group_id,
            Request::AlterShareGroupOffsets(request) => &request.group_id,
            Request::DeleteShareGroupOffsets(request) => &request.group_id,
            Request::ReadShareState(request) => &request.group_id,
            Request::WriteShareState(request) => &request.group_id,
            Request::TxnOffsetCommit(commit) => &commit.request.group_id,
            Request::CompleteTransaction(_) => unreachable!("a marker names its partition"),
            Request::OffsetFetch(request) if self.version < MANY_GROUPS_VERSION => {
                &request.group_id
            }
            Request::OffsetFetch(request) => {
                let (groups, mut blank) = (mem::take(&mut request.groups), request.clone());
                return self.split_by_partition(
                    groups,
                    partitions,
                    |group| &group.group_id,
                    |groups| {
                        blank.groups = groups;
                        blank.clone().into()
                    },
                );
            }
            Request::ListGroups(request) => {
                normalize_filters(request);
                return (
                    (0..partitions)
                        .map(|partition| (partition, self.clone()))
                        .collect(),
                    SplitCall::default(),
                );
            }
            Request::DescribeGroups(request) => {
                let (ids, mut blank) = (distinct(&mut request.groups), request.clone());
                return self.split_by_partition(
                    ids,
                    partitions,
                    |id| id,
                    |ids| {
                        blank.groups = ids;
                        blank.clone().into()
                    },
                );
            }
            Request::ConsumerGroupDescribe(request) => {
                let (ids, mut blank) = (distinct(&mut request.group_ids), request.clone());
                return self.split_by_partition(
                    ids,
                    partitions,
                    |id| id,
                    |ids| {
                        blank.group_ids = ids;
                        blank.clone().into()
                    },
                );
            }
            Request::ShareGroupDescribe(request) => {
                let (ids, mut blank) = (distinct(&mut request.group_ids), request.clone());
                return self.split_by_partition(
                    ids,
                    partitions,
                    |id| id,
                    |ids| {
                        blank.group_ids = ids;
                        blank.clone().into()
                    },
                );
            }
            Request::DescribeShareGroupOffsets(request) => {
                let (mut groups, mut seen) = (mem::take(&mut request.groups), BTreeSet::new());
                groups.retain(|group| seen.insert(group.group_id.clone()));
                let request_for = |groups| DescribeShareGroupOffsetsRequest { groups }.into();
                return self.split_by_partition(
                    groups,
                    partitions,
                    |group| &group.group_id,
                    request_for,
                );
            }
            Request::DeleteGroups(request) => {
                let (ids, mut blank) = (distinct(&mut request.groups_names), request.clone());
                return self.split_by_partition(
                    ids,
                    partitions,
                    |id| id,
                    |ids| {
                        blank.groups_names = ids;
                        blank.clone().into()
                    },
                );
            }
        };
        (
            vec![(partition_for(group_id, partitions), self)],
            SplitCall::default(),
        )
    }

    fn split_by_partition<T>(
        self,
        groups: Vec<T>,
        partitions: i32,
        id: impl Fn(&T) -> &str,
        mut request_for: impl FnMut(Vec<T>) -> Request,
    ) -> (Vec<(i32, Call)>, SplitCall) {
        if groups.is_empty() {
            return (vec![(0, self)], SplitCall::default());
        }
        let mut positions = BTreeMap::new();
        let mut parts: Vec<(i32, Vec<T>)> = Vec::new();
        let mut split = SplitCall::default();
        for group in groups {
            let partition = partition_for(id(&group), partitions);
            let position = *positions.entry(partition).or_insert_with(|| {
                parts.push((partition, Vec::new()));
                parts.len() - 1
            });
            parts[position].1.push(group);
            split.sources.push(position);
        }
        let part = |(partition, groups)| {
            (
                partition,
                Call {
                    request: request_for(groups),
                    ..self.clone()
                },
            )
        };
        (parts.into_iter().map(part).collect(), split)
    }
}

/// Takes the ids without duplicates. Otherwise a small request could ask for a large group's description many
/// times.
fn distinct(ids: &mut Vec<String>) -> Vec<String> {
    let mut seen = BTreeSet::new();
    ids.retain(|id| seen.insert(id.clone()));
    mem::take(ids)
}

impl SplitCall {
    /// Takes a reply for each part, in the order of the parts. Groups come out in the call's order.
    pub fn merge(self, mut replies: Vec<Reply>) -> Reply {
        match replies[0] {
            Reply::ListGroups(_) => merge_lists(replies).into(),
            _ if replies.len() == 1 => replies.remove(0),
            Reply::OffsetFetch(_) => self
                .interleave(replies, |response: &mut OffsetFetchResponse| {
                    &mut response.groups
                }),
            Reply::DescribeGroups(_) => self
                .interleave(replies, |response: &mut DescribeGroupsResponse| {
                    &mut response.groups
                }),
            Reply::ConsumerGroupDescribe(_) => self
                .interleave(replies, |response: &mut ConsumerGroupDescribeResponse| {
                    &mut response.groups
                }),
            Reply::DeleteGroups(_) => self
                .interleave(replies, |response: &mut DeleteGroupsResponse| {
                    &mut response.results
                }),
            Reply::ShareGroupDescribe(_) => self
                .interleave(replies, |response: &mut ShareGroupDescribeResponse| {
                    &mut response.groups
                }),
            Reply::DescribeShareGroupOffsets(_) => self.interleave(
                replies,
                |response: &mut DescribeShareGroupOffsetsResponse| &mut response.groups,
            ),
            _ => unreachable!("no other call is split"),
        }
    }

    fn interleave<R, T>(self, replies: Vec<Reply>, groups: impl Fn(&mut R) -> &mut Vec<T>) -> Reply
    where
        R: Default + TryFrom<Reply> + Into<Reply>,
    {
        let mut parts: Vec<_> = replies
            .into_iter()
            .map(|reply| mem::take(groups(&mut R::try_from(reply).unwrap_or_default())).into_iter())
            .collect();
        let mut merged = R::default();
        *groups(&mut merged) = self
            .sources
            .into_iter()
            .filter_map(|part| parts[part].next())
            .collect();
        merged.into()
    }
}

fn merge_lists(replies: Vec<Reply>) -> ListGroupsResponse {
    let mut merged = ListGroupsResponse::default();
    for part in replies.into_iter().flat_map(ListGroupsResponse::try_from) {
        match part.error_code {
            // Clients ask every broker, and each lists only the partitions that it leads.
            ErrorCode::NONE | ErrorCode::NOT_COORDINATOR => merged.groups.extend(part.groups),
            _ => return part,
        }
    }
    merged
}
