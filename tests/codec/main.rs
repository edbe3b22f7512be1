//! The wire codec and record batches, against independent references and hostile bytes.

mod batches;
mod hostile;
mod leaves;
mod reference;
mod samples;
mod specs;

use bytes::Bytes;
use ringlane_protocol::{
    ApiKey, DecodeError, Request, RequestHeader, decode_response, encode_request, encode_response,
};

fn request_body<R: Request>(version: i16, request: &R) -> Bytes {
    let frame = Bytes::from(encode_request(7, "test", version, request).to_vec());
    RequestHeader::decode(&frame.slice(4..)).unwrap().1
}

/// The header of a response with correlation id 7.
fn response_header(key: ApiKey, version: i16) -> &'static [u8] {
    if key.is_flexible(version) && key != ApiKey::ApiVersions {
        &[0, 0, 0, 7, 0]
    } else {
        &[0, 0, 0, 7]
    }
}

fn response_body<R: Request>(version: i16, response: &R::Response) -> Bytes {
    let frame = Bytes::from(encode_response::<R>(7, version, response).to_vec());
    frame.slice(4 + response_header(R::KEY, version).len()..)
}

fn read_request<R: Request>(body: &Bytes, version: i16) -> Result<R, DecodeError> {
    ringlane_protocol::decode_request(body, version, &mut (1 << 20))
}

fn read_response<R: Request>(body: &Bytes, version: i16) -> Result<R::Response, DecodeError> {
    let frame = [response_header(R::KEY, version), body].concat().into();
    decode_response::<R>(&frame, version, &mut (1 << 20)).map(|(_, response)| response)
}
