//! Sets the summaries that a file states against those that follow from its raw runs.

use serde::Serialize;
use serde_json::Value;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Audit {
    pub checked: usize,
    pub disagreements: Vec<Disagreement>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Disagreement {
    pub field: String,
    pub stated: Value,
    pub derived: Value,
}

/// The decimals that a format prints of a field.
pub(super) type Places = fn(field: &str) -> i32;

/// Every number in it, as the format prints it.
pub(super) fn rounded(value: Value, field: &str, places: Places) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .map(|(key, value)| (key.clone(), rounded(value, &key, places)))
            .collect(),
        Value::Number(number) if number.is_f64() => {
            let text = format!(
                "{:.*}",
                places(field).max(0) as usize,
                number.as_f64().unwrap_or_default()
            );
            text.parse::<f64>().ok().into()
        }
        other => other,
    }
}

impl Audit {
    /// Compares the fields that both have. `derived` is not rounded.
    pub(super) fn compare(&mut self, field: &str, stated: &Value, derived: &Value, places: Places) {
        if let (Value::Object(stated), Value::Object(derived)) = (stated, derived) {
            for (key, derived) in derived {
                stated
                    .get(key)
                    .into_iter()
                    .for_each(|it| self.compare(&format!("{field}.{key}"), it, derived, places));
            }
            return;
        }
        let name = field.rsplit('.').next().unwrap_or(field);
        let agrees = match stated.as_f64().zip(derived.as_f64()) {
            Some((a, b)) => (a - b).abs() <= 0.5001 * 10f64.powi(-places(name)) + 1e-14 * a.abs(),
            None => stated == derived,
        };
        self.checked += 1;
        if !agrees {
            let derived = rounded(derived.clone(), name, places);
            self.disagreements.push(Disagreement {
                field: field.into(),
                stated: stated.clone(),
                derived,
            });
        }
    }
}
