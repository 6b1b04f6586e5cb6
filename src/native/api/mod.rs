//! The llama.cpp that this process runs models with: the bundled one, or a user's own build.
//!
//! All code that loads a model or computes with it calls llama.cpp through [`api`], so it is the
//! same code for every build. Work that is no part of a measurement, such as reading a GGUF's
//! header or quantizing, always calls the bundled llama.cpp directly.

mod external;
mod functions;
mod header;
mod known_layouts;
mod layout;
mod params;
mod table;

pub use external::{Header, Libraries, load};
pub(super) use functions::{BatchArgument, Extended, Grammars, Graph, Pools, Registry};
pub(super) use params::Params;
pub use params::lacks;
pub(super) use table::api;
pub use table::{Origin, describe_lacks};
