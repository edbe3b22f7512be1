mod api;
mod formats;
mod mutation;
mod protobuf;
