//! A manifest lists files with their hashes. This module writes our own manifests, reads them and
//! those of other tools, and checks files against them.

mod checksums;
pub(super) mod describe;
mod expected;
mod listing;
mod other_tools;
mod rebuild;
pub(super) mod relative;
pub(super) mod stored;
mod verify;

pub use describe::Detail;
pub use expected::Expected;
pub use listing::Listing;
pub use rebuild::rebuild;
pub use stored::{FileEntry, FileSet, Lineage, Manifest, Root, TensorEntry};
pub use verify::{Finding, Verdict, verify};
