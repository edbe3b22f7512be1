//! This node's petitions. Each is sent to the controller, and again until it is answered or too old.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::Ruling;
use super::consensus::Reign;
use crate::controller::Petition;
use ringlane_runtime::ReplyTo;
use ringlane_schema::peer::{PleaT, RulingT};

/// In case its connection broke. A repeat that crosses the ruling is decided again, so this is long.
const REPEAT_AFTER: Duration = Duration::from_secs(3);
/// A registration may be repeated freely, and it is how nodes find each other.
const REPEAT_REGISTRATION_AFTER: Duration = Duration::from_millis(100);

struct Pending {
    petition: Petition,
    deadline: Instant,
    reply: ReplyTo<Ruling>,
    sent: Option<(Option<Reign>, Instant)>,
}

#[derive(Default)]
pub struct Pleas {
    pending: BTreeMap<u64, Pending>,
    made: u64,
}

impl Pleas {
    pub fn add(&mut self, petition: Petition, deadline: Instant, reply: ReplyTo<Ruling>) {
        self.made += 1;
        self.pending.insert(
            self.made,
            Pending {
                petition,
                deadline,
                reply,
                sent: None,
            },
        );
    }

    pub fn answer(
        &mut self,
        RulingT {
            number,
            verdict,
            index,
        }: RulingT,
    ) {
        if let Some(pending) = self.pending.remove(&number) {
            pending.reply.send(Ruling { verdict, index });
        }
    }

    /// Those to send now. Only a registration goes out while no controller is known.
    pub fn take_due(&mut self, reign: Option<Reign>, now: Instant) -> Vec<PleaT> {
        self.pending.retain(|_, pending| now < pending.deadline);
        let mut due = Vec::new();
        for (&number, pending) in &mut self.pending {
            let is_registration = matches!(pending.petition, Petition::Registration(_));
            let pause = if is_registration {
                REPEAT_REGISTRATION_AFTER
            } else {
                REPEAT_AFTER
            };
            if (reign.is_some() || is_registration)
                && pending
                    .sent
                    .is_none_or(|(to, at)| to != reign || now - at >= pause)
            {
                pending.sent = Some((reign, now));
                due.push(PleaT {
                    number,
                    petition: pending.petition.clone(),
                });
            }
        }
        due
    }
}
