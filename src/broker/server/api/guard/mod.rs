//! Authorization and quotas, as a layer around the handlers.
//!
//! No request can be served unless its type is [`Guarded`]. A guard refuses a request whole, or
//! takes out the parts that are denied and adds their errors to the handler's response. It checks
//! rights before existence, so a refusal does not tell whether the resource exists.

mod cluster;
mod groups;
mod metadata;
mod offsets;
mod records;
mod shares;
mod topics;
mod transactions;

pub(in crate::server) use shares::SharedTopics;

use crate::server::access::Access;
use crate::server::exchange::Exchange;
use ringlane_common::security::acl::Operation::*;
use ringlane_common::security::acl::Resource::{Cluster, Group, Topic, TransactionalId};
use ringlane_metadata::Image;
use ringlane_protocol::ApiError;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, Request};

pub(super) trait Guarded: Request {
    /// Not called for a client that may do everything.
    fn authorize(&mut self, access: &Access, version: i16) -> Ruling<Self::Response>;

    fn throttle(&mut self, _: &Exchange, _: &Image) -> Ruling<Self::Response> {
        pass()
    }
}

/// What to do to the handler's response, or else the response to send without asking the handler.
pub(super) type Ruling<T> = Result<Amendments<T>, Box<T>>;

type Amendment<T> = Box<dyn FnOnce(&mut T, &Exchange)>;

pub(super) struct Amendments<T>(Vec<Amendment<T>>);

impl<T: 'static> Amendments<T> {
    fn and(mut self, amend: impl FnOnce(&mut T, &Exchange) + 'static) -> Ruling<T> {
        self.0.push(Box::new(amend));
        Ok(self)
    }

    /// For what only the response shows. It goes by the ACLs as they are then.
    fn and_censor(self, censor: impl FnOnce(&mut T, &Access) + 'static) -> Ruling<T> {
        self.and(|response, exchange| {
            if let Some(access) = Access::limited(&exchange.peer, &exchange.shard().image()) {
                censor(response, &access);
            }
        })
    }

    pub fn apply(self, exchange: &Exchange, mut response: T) -> T {
        self.0
            .into_iter()
            .for_each(|amend| amend(&mut response, exchange));
        response
    }
}

pub(super) fn screen<R: Guarded>(
    exchange: &Exchange,
    image: &Image,
    request: &mut R,
) -> Ruling<R::Response> {
    let mut amendments = match Access::limited(&exchange.peer, image) {
        Some(access) => request.authorize(&access, exchange.version())?,
        None => Amendments(Vec::new()),
    };
    amendments.0.extend(request.throttle(exchange, image)?.0);
    Ok(amendments)
}

fn pass<T>() -> Ruling<T> {
    Ok(Amendments(Vec::new()))
}

fn error(code: ErrorCode) -> ApiError {
    ApiError::new(code, "Authorization failed.")
}

fn message(code: ErrorCode) -> Option<String> {
    (code != ErrorCode::UNKNOWN_TOPIC_ID).then(|| error(code).to_string())
}

/// Takes out the items that fail the check, and gives their refusals.
fn take_denied<I, O>(
    items: &mut Vec<I>,
    mut check: impl FnMut(&I) -> Result<(), ErrorCode>,
    mut refuse: impl FnMut(I, ErrorCode) -> O,
) -> Vec<O> {
    let code = std::cell::Cell::new(ErrorCode::NONE);
    let denied = items.extract_if(.., |item| {
        check(item).map_err(|error| code.set(error)).is_err()
    });
    denied.map(|item| refuse(item, code.get())).collect()
}

/// Adds refusals to a list in the handler's response.
fn append<T: 'static, O: 'static>(refused: Vec<O>, list: fn(&mut T) -> &mut Vec<O>) -> Ruling<T> {
    match refused.is_empty() {
        true => pass(),
        false => pass()?.and(move |response, _| list(response).extend(refused)),
    }
}

/// For a request that is a list, and its response another. If all is denied, no handler runs.
fn sift<T: Default + 'static, I, O: 'static>(
    items: &mut Vec<I>,
    check: impl FnMut(&I) -> Result<(), ErrorCode>,
    refuse: impl FnMut(I, ErrorCode) -> O,
    list: fn(&mut T) -> &mut Vec<O>,
) -> Ruling<T> {
    let refused = take_denied(items, check, refuse);
    if items.is_empty() && !refused.is_empty() {
        let mut response = T::default();
        *list(&mut response) = refused;
        return Err(response.into());
    }
    append(refused, list)
}

/// A value with these fields, and defaults for any others.
macro_rules! with {
    ($type:ident { $($fields:tt)* }) => {{
        #[allow(clippy::needless_update)]
        let value = $type { $($fields)*, ..Default::default() };
        value
    }};
}

/// Guards requests that need one right, and whose responses have one error code.
macro_rules! needs {
    ($($request:ty => $response:ident: $operation:ident on $resource:ident $($name:ident)?;)*) => {$(
        impl Guarded for $request {
            fn authorize(&mut self, access: &Access, _: i16) -> Ruling<$response> {
                let name = None$(.or(Some(self.$name.as_str())))?.unwrap_or(ringlane_common::security::acl::CLUSTER);
                access.require($operation, $resource, name).map_err(|error_code| with!($response { error_code }))?;
                pass()
            }
        }
    )*};
}

use {needs, with};

/// Guards requests that any client may make.
macro_rules! open {
    ($($request:ty),*) => {$(
        impl Guarded for $request {
            fn authorize(&mut self, _: &Access, _: i16) -> Ruling<Self::Response> {
                pass()
            }
        }
    )*};
}

open!(
    ApiVersionsRequest,
    DescribeHealthRequest,
    SaslHandshakeRequest,
    SaslAuthenticateRequest
);

fn each<I, O>(items: Vec<I>, refuse: impl FnMut(I) -> O) -> Vec<O> {
    items.into_iter().map(refuse).collect()
}
