//! The trait that every served request implements, and the helpers for authorizing one in parts.
//!
//! A request is authorized, then throttled, then handled. Authorization either rejects it whole, or
//! removes its denied parts and adds their errors to the handler's response. Rights are checked
//! before existence, so a denial does not tell whether a resource exists.
//! tests/broker/security/every_api.rs sends every API as a user without rights.

use std::cell::Cell;

use ringlane_metadata::Image;
use ringlane_protocol::{ApiError, ErrorCode, Request};

use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

/// One Kafka API. `Output` differs from the response only for Produce, which is pipelined.
pub(super) trait Handler<Output = <Self as Request>::Response>: Request + 'static {
    /// Checks the request against the ACLs. It has no default, so that every API decides: one that
    /// is open to all returns `Ok(allow())`. It is not called for a client to which no ACL applies.
    fn authorize(&mut self, authorizer: &Authorizer, version: i16) -> Admission<Self::Response>;

    /// Applies the client's quota to what `authorize` has left of the request.
    fn throttle(&mut self, _: &RequestContext, _: &Image) -> Admission<Self::Response> {
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Output;

    /// The response that fails the whole request, as Kafka's `getErrorResponse`.
    fn error_response(self, version: i16, error: &ApiError) -> Self::Response;
}

/// Whether a request goes on to its handler. `T` is its response.
pub(super) type Admission<T> = Result<ResponseEdits<T>, Rejection<T>>;

/// How a request is answered without its handler.
#[derive(Debug)]
pub(super) enum Rejection<T> {
    /// With [`Handler::error_response`].
    Error(ApiError),
    /// With this response, for when one error does not describe it.
    Response(Box<T>),
}

impl<T> Rejection<T> {
    pub fn response(response: T) -> Self {
        Self::Response(Box::new(response))
    }
}

impl<T> From<ApiError> for Rejection<T> {
    fn from(error: ApiError) -> Self {
        Self::Error(error)
    }
}

impl<T> From<ErrorCode> for Rejection<T> {
    fn from(code: ErrorCode) -> Self {
        Self::Error(code.into())
    }
}

type ResponseEdit<T> = Box<dyn FnOnce(&mut T, &RequestContext)>;

/// Changes to make to the handler's response, in order.
pub(super) struct ResponseEdits<T>(Vec<ResponseEdit<T>>);

/// Lets the request go on to its handler.
pub(super) fn allow<T>() -> ResponseEdits<T> {
    ResponseEdits(Vec::new())
}

impl<T: 'static> ResponseEdits<T> {
    pub fn edit(mut self, edit: impl FnOnce(&mut T, &RequestContext) + 'static) -> Self {
        self.0.push(Box::new(edit));
        self
    }

    /// Authorizes what only the response shows, against the ACLs as they are once it is ready.
    pub fn filter(self, filter: impl FnOnce(&mut T, &Authorizer) + 'static) -> Self {
        self.edit(|response, context| {
            if let Some(authorizer) = context.authorizer(&context.shard().image()) {
                filter(response, &authorizer);
            }
        })
    }

    /// Appends the results of a request's denied parts to a list in the response.
    pub fn append<O: 'static>(self, denied: Vec<O>, results: fn(&mut T) -> &mut Vec<O>) -> Self {
        match denied.is_empty() {
            true => self,
            false => self.edit(move |response, _| results(response).extend(denied)),
        }
    }

    /// As [`Self::append`], but skips the handler if every part of the request was denied.
    pub fn append_or_reject<I, O: 'static>(
        self,
        allowed: &[I],
        denied: Vec<O>,
        results: fn(&mut T) -> &mut Vec<O>,
    ) -> Admission<T>
    where
        T: Default,
    {
        if allowed.is_empty() && !denied.is_empty() {
            let mut response = T::default();
            *results(&mut response) = denied;
            return Err(Rejection::response(response));
        }
        Ok(self.append(denied, results))
    }

    pub fn apply(self, context: &RequestContext, mut response: T) -> T {
        for edit in self.0 {
            edit(&mut response, context);
        }
        response
    }
}

/// Authorizes and throttles a request.
pub(super) fn admit<Output, R: Handler<Output>>(
    context: &RequestContext,
    image: &Image,
    request: &mut R,
) -> Admission<R::Response> {
    let mut edits = match context.authorizer(image) {
        Some(authorizer) => request.authorize(&authorizer, context.version())?,
        None => allow(),
    };
    edits.0.extend(request.throttle(context, image)?.0);
    Ok(edits)
}

/// A denial with an error message, for the APIs that send one.
pub(super) fn with_message(code: ErrorCode) -> ApiError {
    ApiError::new(code, "Authorization failed.")
}

/// Removes the parts that fail `check`, and returns a result for each.
pub(super) fn take_denied<I, O, E>(
    parts: &mut Vec<I>,
    mut check: impl FnMut(&I) -> Result<(), E>,
    mut result: impl FnMut(I, E) -> O,
) -> Vec<O> {
    let last_error = Cell::new(None);
    let denied = parts.extract_if(.., |part| {
        check(part)
            .map_err(|error| last_error.set(Some(error)))
            .is_err()
    });
    denied
        .map(|part| result(part, last_error.take().expect("its check has just failed")))
        .collect()
}

/// Authorizes a request that is a list of parts, such as topics or groups, one part at a time.
///
/// A denied part is removed, and gets the results that [`Handler::error_response`] gives to a
/// request of only that part. The handler is skipped if every part is denied.
pub(super) fn authorize_each<R, I, O: 'static, E: Into<ApiError>>(
    request: &mut R,
    version: i16,
    parts: fn(&mut R) -> &mut Vec<I>,
    results: fn(&mut R::Response) -> &mut Vec<O>,
    check: impl FnMut(&I) -> Result<(), E>,
) -> Admission<R::Response>
where
    R: Handler + Default,
    R::Response: Default,
{
    let mut denied = Vec::new();
    take_denied(parts(request), check, |part, error| {
        let mut alone = R::default();
        parts(&mut alone).push(part);
        denied.append(results(&mut alone.error_response(version, &error.into())));
    });
    allow().append_or_reject(parts(request), denied, results)
}
