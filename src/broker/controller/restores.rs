//! Stops a Raft member whose log was rolled back, as by restoring a backup, before it votes with that log.
//!
//! Voters store how much of the log each member has acknowledged, and each message tells its receiver. A
//! receiver that has less stops before it handles the message. Only some voters may know, so a member whose
//! directory is a copy also stays out of elections until it has heard from every voter, or from a leader. The
//! tests are below and in tests/cluster/restores.rs.

use std::collections::BTreeSet;

use raft::prelude::{Message, MessageType};
use ringlane_schema::cluster::AcknowledgementT;
use ringlane_schema::peer::RaftMessageT;

use super::encoding::pack;
use super::raft_log::RaftLog;

const RESTORED: &str = "the data directory is older than the cluster remembers it, as after a restore from a backup; \
    start the node with an empty directory, and it refills from its peers";

pub struct RestoreCheck {
    log: RaftLog,
    /// The voters that a copied directory has yet to hear from.
    awaited: BTreeSet<u64>,
    /// The log knows of acknowledgements that it has not written.
    has_unsaved: bool,
}

/// Packs a message, with the acknowledgements that its receiver is to be told.
pub fn with_acknowledgements(message: &Message, log: &RaftLog) -> RaftMessageT {
    let tells_all =
        message.msg_type == MessageType::MsgHeartbeat && log.roles().voters.contains(&message.to);
    RaftMessageT {
        acknowledgements: match tells_all {
            true => Some(log.acknowledgements()),
            false => log.acknowledgement_of(message.to).map(|it| vec![it]),
        },
        ..pack(message)
    }
}

impl RestoreCheck {
    pub fn new(log: RaftLog) -> Self {
        Self {
            log,
            awaited: BTreeSet::new(),
            has_unsaved: false,
        }
    }

    pub fn suspect_copy(&mut self) {
        self.awaited = self.log.roles().voters.into_iter().collect();
        if !self.awaited.remove(&self.log.member()) {
            self.awaited.clear();
        }
    }

    pub fn awaited(&self) -> &BTreeSet<u64> {
        &self.awaited
    }

    pub fn note(&mut self, acknowledgement: AcknowledgementT) {
        self.has_unsaved |= self.log.note_acknowledgement(acknowledgement);
    }

    /// Whether a write is due for the sake of acknowledgements alone.
    pub fn take_unsaved(&mut self) -> bool {
        std::mem::take(&mut self.has_unsaved)
    }

    /// Whether Raft may handle the message. This node's log is at `term` and ends at `last_index`. Fails if
    /// the sender knows that it once had more.
    pub fn admit(
        &mut self,
        message: &Message,
        acknowledgements: Vec<AcknowledgementT>,
        (term, last_index): (u64, u64),
    ) -> Result<bool, String> {
        use MessageType::*;
        let is_from_leader = matches!(message.msg_type, MsgHeartbeat | MsgAppend | MsgSnapshot)
            && message.term >= term;
        // A leader of the first release sends no acknowledgements, but a heartbeat's commit index implies
        // one.
        if is_from_leader && message.msg_type == MsgHeartbeat && message.commit > last_index {
            return Err(RESTORED.into());
        }
        for acknowledgement in acknowledgements {
            if acknowledgement.member != message.to {
                self.note(acknowledgement);
            } else if acknowledgement.index > last_index {
                return Err(RESTORED.into());
            }
        }
        self.awaited
            .retain(|&voter| voter != message.from && !is_from_leader);
        let is_of_election = matches!(
            message.msg_type,
            MsgRequestVote | MsgRequestPreVote | MsgRequestPreVoteResponse | MsgTimeoutNow
        );
        Ok(self.awaited.is_empty() || !is_of_election)
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use raft::prelude::ConfState;
    use ringlane_metadata::Image;
    use ringlane_runtime::Disk;
    use ringlane_runtime::sim::{self, SimDisk};
    use ringlane_storage::DataDir;

    use super::*;

    /// The term and the last index of the member under test.
    const OWN: (u64, u64) = (3, 20);

    async fn open(disk: &Rc<dyn Disk>) -> RaftLog {
        let empty = Image::empty(ringlane_protocol::NodeId(1), Default::default());
        let log = RaftLog::open(disk.clone(), &DataDir("/".into()), empty)
            .await
            .unwrap();
        log.set_roles(ConfState::from(([log.member(), 2, 3], [4])));
        log
    }

    async fn voter() -> (Rc<dyn Disk>, RestoreCheck) {
        let disk: Rc<dyn Disk> = Rc::new(SimDisk::new(SimDisk::ENDLESS));
        let directory = DataDir("/".into());
        RaftLog::format(disk.clone(), &directory).await.unwrap();
        let check = RestoreCheck::new(open(&disk).await);
        (disk, check)
    }

    fn message(msg_type: MessageType, from: u64, to: u64) -> Message {
        Message {
            msg_type,
            from,
            to,
            term: OWN.0,
            ..Message::default()
        }
    }

    #[test]
    fn what_a_leader_tells_a_voter_outlasts_its_restart_and_stops_a_member_that_has_less() {
        sim::run(0, async {
            let (disk, mut check) = voter().await;
            let own = check.log.member();
            let heartbeat = message(MessageType::MsgHeartbeat, 2, own);
            let told = |member, index| vec![AcknowledgementT { member, index }];
            assert_eq!(check.admit(&heartbeat, told(3, 21), OWN), Ok(true));
            assert!(check.take_unsaved());
            assert_eq!(check.admit(&heartbeat, told(3, 21), OWN), Ok(true));
            assert!(!check.take_unsaved());
            check.log.save(None, Vec::new()).await;

            let request = message(MessageType::MsgRequestPreVote, own, 3);
            let sent = with_acknowledgements(&request, &open(&disk).await);
            assert_eq!(sent.acknowledgements, Some(told(3, 21)));
            assert!(check.admit(&request, told(3, 21), OWN).is_err());
            assert_eq!(check.admit(&request, told(3, 20), OWN), Ok(true));
        });
    }

    #[test]
    fn a_copy_stays_out_of_elections_until_every_voter_or_a_leader_has_spoken() {
        use MessageType::*;
        sim::run(0, async {
            for (last_word, from) in [(MsgRequestPreVote, 3), (MsgHeartbeat, 2)] {
                let (_, mut check) = voter().await;
                let own = check.log.member();
                check.suspect_copy();
                let mut admits = |kind, from| {
                    let message = message(kind, from, own);
                    check.admit(&message, Vec::new(), OWN).unwrap()
                };
                for kind in [MsgRequestPreVote, MsgRequestVote, MsgRequestPreVoteResponse] {
                    assert!(!admits(kind, 2));
                }
                assert!(admits(last_word, from));
                assert!(admits(MsgRequestVote, 2));
            }
        });
    }
}
