//! The speed sweeps of `local-ai-registry/v1`.

pub(super) mod read;
pub(super) mod write;

const VERSION: &str = "local-ai-registry/v1";
