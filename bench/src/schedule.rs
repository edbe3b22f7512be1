//! When one producer's records are due, which of them count, and when it has written them all.

use super::{Length, Workload};

const MICROS_PER_SECOND: u128 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Record { due_us: u64, counted: bool },
    NotBefore(u64),
    Finished,
}

pub enum Schedule {
    /// Record `i` of the run is due at `i / rate`, whatever the broker does. Producers take turns.
    Paced {
        rate: u64,
        index: u64,
        stride: u64,
        counted_from: u64,
        end: u64,
    },
    /// A record is due whenever there is room for it.
    Unpaced {
        counted_from_us: u64,
        end_us: u64,
        records_left: u64,
    },
}

impl Schedule {
    pub fn new(workload: &Workload, producer: u64) -> Self {
        let producers = workload.producers as u64;
        let warmup_us = workload.warmup.as_micros();
        match (workload.rate, workload.length) {
            (Some(rate), length) => {
                let records_in =
                    |micros: u128| (micros * u128::from(rate)).div_ceil(MICROS_PER_SECOND) as u64;
                let counted = match length {
                    Length::Records(records) => records,
                    Length::Duration(duration) => records_in(duration.as_micros()),
                };
                let counted_from = records_in(warmup_us);
                Self::Paced {
                    rate,
                    index: producer,
                    stride: producers,
                    counted_from,
                    end: counted_from + counted,
                }
            }
            (None, Length::Records(records)) => Self::Unpaced {
                counted_from_us: warmup_us as u64,
                end_us: u64::MAX,
                records_left: records / producers + u64::from(producer < records % producers),
            },
            (None, Length::Duration(duration)) => Self::Unpaced {
                counted_from_us: warmup_us as u64,
                end_us: (warmup_us + duration.as_micros()) as u64,
                records_left: u64::MAX,
            },
        }
    }

    /// Takes the next record if it is due by `now_us`.
    pub fn next(&mut self, now_us: u64) -> Next {
        match self {
            Self::Paced { index, end, .. } if *index >= *end => Next::Finished,
            Self::Paced {
                rate,
                index,
                stride,
                counted_from,
                ..
            } => {
                let due_us = (u128::from(*index) * MICROS_PER_SECOND / u128::from(*rate)) as u64;
                if due_us > now_us {
                    return Next::NotBefore(due_us);
                }
                let counted = index >= counted_from;
                *index += *stride;
                Next::Record { due_us, counted }
            }
            Self::Unpaced {
                counted_from_us, ..
            } if now_us < *counted_from_us => Next::Record {
                due_us: now_us,
                counted: false,
            },
            Self::Unpaced {
                end_us,
                records_left,
                ..
            } => {
                if now_us >= *end_us || *records_left == 0 {
                    return Next::Finished;
                }
                *records_left -= 1;
                Next::Record {
                    due_us: now_us,
                    counted: true,
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use ringlane_client::Acks;

    use super::*;

    fn workload(rate: Option<u64>, length: Length) -> Workload {
        Workload {
            topic: None,
            partitions: None,
            producers: 3,
            consumers: 1,
            groups: 1,
            threads: 1,
            drains: false,
            transaction_size: None,
            record_bytes: 100,
            schema_id: None,
            batch_bytes: 1000,
            keys: None,
            acks: Acks::All,
            rate,
            length,
            warmup: Duration::from_millis(2),
        }
    }

    fn due_by(workload: &Workload, now_us: u64) -> Vec<(u64, bool)> {
        let mut records = Vec::new();
        for producer in 0..3 {
            let mut schedule = Schedule::new(workload, producer);
            while let Next::Record { due_us, counted } = schedule.next(now_us) {
                records.push((due_us, counted));
            }
        }
        records.sort_unstable();
        records
    }

    #[test]
    fn a_stall_does_not_move_the_times_at_which_paced_records_were_due() {
        let workload = workload(Some(1000), Length::Duration(Duration::from_millis(3)));
        let all = [
            (0, false),
            (1000, false),
            (2000, true),
            (3000, true),
            (4000, true),
        ];
        assert_eq!(due_by(&workload, 60_000_000), all);
        assert_eq!(due_by(&workload, 2999), all[..3]);
    }

    #[test]
    fn the_record_count_is_a_total_outside_the_warm_up() {
        for rate in [None, Some(777)] {
            for records in [1, 3, 100] {
                let due = due_by(&workload(rate, Length::Records(records)), 60_000_000);
                assert_eq!(
                    due.iter().filter(|(_, counted)| *counted).count() as u64,
                    records
                );
            }
        }
    }
}
