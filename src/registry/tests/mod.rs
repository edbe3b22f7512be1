mod api;
mod formats;
mod mutation;
