//! `controller_mutation_rate` (KIP-599): limits the partitions that a client creates and deletes.
//!
//! A topic is admitted, whatever its size, while the client's quota is not overdrawn. After that a client that knows
//! THROTTLING_QUOTA_EXCEEDED gets that, and retries. An older one has its topics admitted, and is throttled for them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use ringlane_common::security::Meter;
use ringlane_metadata::Image;
use ringlane_protocol::{ApiError, ErrorCode};
use ringlane_runtime::now;

use crate::controller::PARTITIONS_PER_REQUEST;
use crate::server::request_context::RequestContext;
use crate::server::throttle::{self, QuotaType};

/// One request's use of the quota.
pub(super) struct MutationQuota {
    meter: Arc<Meter>,
    is_strict: bool,
    /// The partitions counted for each topic.
    counted: RefCell<HashMap<String, usize>>,
}

impl MutationQuota {
    /// `None` if no quota applies.
    pub fn find(context: &RequestContext, image: &Image, is_strict: bool) -> Option<Rc<Self>> {
        let meter = throttle::meter(context, image, QuotaType::Mutation)?;
        Some(Rc::new(Self {
            meter,
            is_strict,
            counted: RefCell::default(),
        }))
    }

    pub fn admit(
        &self,
        context: &RequestContext,
        topic: &str,
        partitions: usize,
    ) -> Result<(), ApiError> {
        if partitions == 0 {
            return Ok(());
        } else if self.is_strict && self.throttle(context) {
            return Err(ApiError::new(
                ErrorCode::THROTTLING_QUOTA_EXCEEDED,
                "The client's controller_mutation_rate is used up for now.",
            ));
        }
        let partitions = partitions.min(PARTITIONS_PER_REQUEST);
        self.meter.add(partitions, now());
        *self.counted.borrow_mut().entry(topic.into()).or_default() += partitions;
        Ok(())
    }

    /// Takes back what was counted for the topics that were refused.
    pub fn settle<'a>(
        &self,
        context: &RequestContext,
        results: impl Iterator<Item = (&'a str, ErrorCode)>,
    ) {
        // A topic whose request timed out may have been changed all the same.
        let refused =
            results.filter(|(_, code)| code.is_error() && *code != ErrorCode::REQUEST_TIMED_OUT);
        self.meter.refund(
            refused
                .filter_map(|(topic, _)| self.counted.borrow_mut().remove(topic))
                .sum(),
        );
        if !self.is_strict {
            self.throttle(context);
        }
    }

    /// Throttles the client until its quota is no longer overdrawn. False if it is not.
    fn throttle(&self, context: &RequestContext) -> bool {
        let throttle_time = self.meter.add(0, now());
        if context.throttle_time_ms.get() == 0 {
            context.throttle_time_ms.set(throttle::impose(
                &context.connection,
                QuotaType::Mutation,
                throttle_time,
            ));
        }
        !throttle_time.is_zero()
    }
}
