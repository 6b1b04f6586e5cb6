//! Turns results into tables, JSON, notes and the HTML page. Nothing here measures or prints.

pub mod bench;
pub mod bisect;
mod cells;
mod columns;
pub mod compare;
mod findings;
pub mod html;
pub mod machine;
pub mod memory;
pub mod models;
pub mod notes;
pub mod profile;
pub mod run;
pub mod saved;
pub mod show;
mod table;
pub mod tune;

pub use table::{Table, plain};
