//! Makes records with chosen rates by editing a real one, so that a test's result does not depend
//! on how fast the machine is.

use serde_json::{Value, json};

use crate::results::last_record;
use crate::support::Sandbox;

pub struct Crafted {
    pub sandbox: Sandbox,
    /// A real record with a single row of `tg8`.
    template: Value,
}

impl Crafted {
    pub fn new() -> Self {
        let sandbox = Sandbox::with_model();
        let path = last_record(&sandbox, "bench -p 0 -n 8 -r 1 --telemetry 0", "template");
        Self { template: serde_json::from_slice(&sandbox.read(&path)).unwrap(), sandbox }
    }

    /// Makes a row with one pass at each of these rates. In a comparison, each pass is a round. The
    /// thread count serves only to tell rows apart.
    pub fn row(&self, threads: u32, status: &str, rates: &[f64]) -> Value {
        let pass = |rate: &f64| json!([{ "phase": "decode", "tokens": 8, "time_ns": (8e9 / rate).round() as u64, "at_ns": 1 }]);
        let mut row = self.template["rows"][0].clone();
        row["settings"]["n_threads"] = threads.into();
        row["effective"]["n_threads"] = threads.into();
        row["status"] = status.into();
        row["passes"] = rates.iter().map(pass).collect();
        row
    }

    /// Writes the template as a record of `command`, with these top-level keys replaced.
    pub fn write(&self, name: &str, command: &str, keys: Value) {
        let mut record = crate::tiny::merged(self.template.clone(), keys);
        record["command"] = json!([command]);
        record["drift"] = json!([]);
        self.sandbox.write(name, record.to_string());
    }

    pub fn read(&self, name: &str) -> llm_dyno::record::Record {
        llm_dyno::record::Record::read(&self.sandbox.path(name)).unwrap()
    }

    pub fn page(&self, name: &str) -> String {
        page(&self.sandbox, name)
    }
}

/// The HTML report of one file, without its scripts. They hold a charting library, whose text could
/// match what a test looks for.
pub fn page(sandbox: &Sandbox, name: &str) -> String {
    sandbox.run(&format!("report {name} --force")).exits(0);
    let page = String::from_utf8(sandbox.read("report.html")).unwrap();
    page[..page.find("<script>").unwrap()].to_owned()
}

/// The stored rules of a comparison with a fixed number of rounds.
pub fn rules() -> Value {
    json!({ "risk": 0.01, "margin": 0.02, "stops_early": false, "last_round": null, "is_interleaved": true })
}

/// The stored description of a comparison of `count` rows, of which the first is the baseline.
pub fn comparison(count: usize) -> Value {
    let variant =
        |row: usize| json!({ "rows": [row], "baseline": (row > 0).then_some(0), "quality": null });
    json!({ "rules": [rules()], "variants": Vec::from_iter((0..count).map(variant)), "text_sha256": null })
}
