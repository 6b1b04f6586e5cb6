//! The page of `report`: one HTML file that loads nothing else, made from any mix of result files.
//!
//! `page.rs` gathers the content, and the template `page.html` lays it out. Each chart is embedded as
//! JSON, and `page.js` draws it in the browser with Chart.js, which is kept in `vendor/`.

mod chart;
mod entry_charts;
mod page;
mod record_charts;

pub use page::page;
