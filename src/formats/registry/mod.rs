//! The speed sweeps of `local-ai-registry/v1`.

pub(super) mod read;
pub(super) mod write;

const VERSION: &str = "local-ai-registry/v1";
/// Its `peak_vram_gb` is in these.
const GIB: f64 = crate::units::Bytes::GIB;
