//! One step of a search through a topic. The page asks for the next step with the cursor that this one returns, so the
//! broker keeps nothing, and a search stops when the page does.

use ringlane_common::position::Position;
use ringlane_common::security::acl::Operation;
use ringlane_protocol::batch::Excerpt;
use serde_json::json;

use super::fields::{Decoder, IN_A_LIST, row};
use super::filter::Filter;
use super::scan::{Allowance, Log, position_in};
use super::{Answer, Console};
use crate::http::{Request, Response};

const MATCHES_PER_STEP: usize = 50;
/// With nothing to match, the partitions share about this many rows.
const UNFILTERED_ROWS: usize = 100;

impl Console<'_> {
    pub(super) async fn search(&self, request: &Request) -> Answer {
        let (topic, filter) = (
            self.named_topic(request, Operation::Read)?,
            Filter::new(request, self.parsed_record_bytes)?,
        );
        let (from, to) = (
            position_in(request, "from")?.unwrap_or(Position::Start),
            position_in(request, "to")?.unwrap_or(Position::End),
        );
        let partitions = match request.parameter("partition").trim() {
            "" => 0..topic.partitions.len() as i64,
            only => Log::new(self, topic, only)
                .map(|it| i64::from(it.partition.index))
                .map(|it| it..it + 1)?,
        };
        // The partition, and within it the first offset of the search, the next one and the end.
        let cursor = Vec::from_iter(
            request
                .parameter("cursor")
                .split(':')
                .map_while(|it| it.parse::<i64>().ok().filter(|it| *it >= 0)),
        );
        let (mut index, mut range) = (
            cursor
                .first()
                .map_or(partitions.start, |&it| it.max(partitions.start)),
            cursor.get(1..).and_then(|it| <[i64; 3]>::try_from(it).ok()),
        );
        let count = partitions.end - partitions.start;
        let per_partition = if filter.is_empty() {
            UNFILTERED_ROWS.div_ceil(count as usize)
        } else {
            usize::MAX
        };
        let (mut rows, mut problems, mut read, mut cut, mut decoder, allowance) = (
            Vec::new(),
            Vec::new(),
            0,
            0,
            Decoder::new(self, &topic.name),
            &mut Allowance::default(),
        );
        while index < partitions.end && rows.len() < MATCHES_PER_STEP && allowance.is_left() {
            let (log, before) = (Log::new(self, topic, &index.to_string())?, rows.len());
            let step = async {
                let bounds = log.bounds().await?;
                let [first, next, end] = match range {
                    Some(known) => known,
                    None => futures::try_join!(log.resolve(from, bounds), log.resolve(to, bounds))
                        .map(|(first, end)| [first, first, end])?,
                };
                let visit = async |excerpt: &Excerpt<'_>, fate| {
                    let decoded = decoder.decode(excerpt).await;
                    let verdict = filter.admits(excerpt, &decoded);
                    (read, cut) = (read + 1, cut + usize::from(verdict.is_none()));
                    if verdict == Some(true) {
                        rows.push(row(log.partition.index, excerpt, fate, decoded, IN_A_LIST));
                    }
                    if filter.is_empty() {
                        rows.len() - before < per_partition
                    } else {
                        rows.len() < MATCHES_PER_STEP
                    }
                };
                // Retention may have passed the cursor.
                let next = log
                    .scan(next.max(bounds.0), end.min(bounds.1), allowance, visit)
                    .await?;
                Ok(Some([first, next, end]).filter(|_| next < end.min(bounds.1)))
            };
            // One partition that cannot be read must not hide the others.
            range = step.await.unwrap_or_else(|refusal: Response| {
                problems.push(String::from_utf8_lossy(&refusal.body).trim().to_owned());
                None
            });
            range.take_if(|_| filter.is_empty() && rows.len() > before);
            index += i64::from(range.is_none());
        }
        let within = range.map_or(0.0, |[first, next, end]| {
            (next - first) as f64 / (end - first).max(1) as f64
        });
        let cursor = [index]
            .into_iter()
            .chain(range.into_iter().flatten())
            .map(|it| it.to_string());
        Ok(json!({
            "rows": rows,
            "read": read,
            "cut": cut,
            "problems": problems,
            "per_partition": filter.is_empty().then_some(per_partition),
            "progress": ((index - partitions.start) as f64 + within) / count as f64,
            "cursor": (index < partitions.end).then(|| Vec::from_iter(cursor).join(":")),
        }))
    }
}
