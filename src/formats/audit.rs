//! The check of `show --check`: compares the summaries that a file states with those that we derive
//! from its raw runs.

use serde::Serialize;
use serde_json::Value;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Audit {
    /// How many values were compared.
    pub checked: usize,
    pub disagreements: Vec<Disagreement>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Disagreement {
    /// The value's path in the file, such as `runs[0].timings.prompt_per_second`.
    pub field: String,
    pub stated: Value,
    pub derived: Value,
}

/// Gives the number of decimal places to which a format rounds a field. -1 means whole tens.
pub(super) type Places = fn(field: &str) -> i32;

/// Rounds every fractional number in a JSON object, and in the objects inside it, as a format does.
pub(super) fn rounded(value: Value, places: Places) -> Value {
    rounded_field("", value, places)
}

fn rounded_field(name: &str, value: Value, places: Places) -> Value {
    match value {
        Value::Object(mut fields) => {
            for (name, value) in &mut fields {
                *value = rounded_field(name, value.take(), places);
            }
            Value::Object(fields)
        }
        Value::Number(number) if number.is_f64() => {
            // Printing and parsing again rounds exactly as the tool that prints the number does.
            let decimals = places(name).max(0) as usize;
            let text = format!("{:.decimals$}", number.as_f64().unwrap_or_default());
            text.parse::<f64>().ok().into()
        }
        other => other,
    }
}

impl Audit {
    /// Compares a stated value with the unrounded one that we derived. Two objects are compared in
    /// the fields that both have. `path` says where the value is in the file.
    pub(super) fn compare(&mut self, path: &str, stated: &Value, derived: &Value, places: Places) {
        if let (Value::Object(stated), Value::Object(derived)) = (stated, derived) {
            for (key, derived) in derived {
                if let Some(stated) = stated.get(key) {
                    self.compare(&format!("{path}.{key}"), stated, derived, places);
                }
            }
            return;
        }
        let name = path.rsplit('.').next().unwrap_or(path);
        let agrees = match (stated.as_f64(), derived.as_f64()) {
            (Some(stated), Some(derived)) => agrees_after_rounding(stated, derived, places(name)),
            _ => stated == derived,
        };
        self.checked += 1;
        if !agrees {
            self.disagreements.push(Disagreement {
                field: path.into(),
                stated: stated.clone(),
                derived: rounded_field(name, derived.clone(), places),
            });
        }
    }
}

/// Allows half a unit of the last printed digit, and a little more for floating-point error.
fn agrees_after_rounding(stated: f64, derived: f64, places: i32) -> bool {
    let last_digit = 10f64.powi(-places);
    (stated - derived).abs() <= 0.5001 * last_digit + 1e-14 * stated.abs()
}
