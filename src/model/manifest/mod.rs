//! Manifests: ours, other tools', and checking files against them.

mod checksums;
mod describe;
mod expected;
mod listing;
mod other_tools;
mod rebuild;
mod relative;
mod stored;
mod verify;

pub use describe::Detail;
pub use expected::Expected;
pub use listing::Listing;
pub use rebuild::rebuild;
pub(super) use relative::relative;
pub use stored::{FileEntry, FileSet, Lineage, Manifest, Root, TensorEntry};
pub use verify::{Finding, Verdict, verify};
