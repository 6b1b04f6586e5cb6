//! A user's own builds of llama.cpp: finding one's libraries, compiling one from a git commit, and
//! identifying it for the record.
//!
//! A build is code. It is loaded or compiled only if the caller names it, and nothing here takes a
//! path from a record, a config or the current folder.

mod build;
mod checkout;
mod cmake;
mod cmake_cache;
mod elf_files;
mod list;
mod locate;
mod version;

pub use build::Build;
pub use checkout::Checkout;
pub use list::Builder;
