//! Models from the Hugging Face hub, kept in the cache that llama.cpp and other clients share.

mod access;
pub(super) mod cache;
mod client;
mod download;
mod failure;
mod listing;
mod name;
mod pull;
mod remote;
mod retry;
mod select;

pub use access::HubAccess;
pub use name::HubModel;
pub(super) use pull::Hub;
