//! llama-bench's syntax for values: ranges, switches, masks and placements.

use std::str::FromStr;

use crate::record::{Fill, Switch, Test};
use crate::study::MAX_ROWS;
use crate::units::{Nanos, Tokens};

/// One item of a comma list: `N`, `FIRST-LAST`, `FIRST-LAST+STEP` or `FIRST-LAST*FACTOR`.
#[derive(Clone, Debug, PartialEq)]
pub struct Range<T>(Vec<T>);

impl<T: TryFrom<i64>> FromStr for Range<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let form = regex::regex!(r"^(-?[0-9]+)(?:-([0-9]+)(?:([+*])([0-9]+))?)?$");
        let parts = form
            .captures(text.trim())
            .ok_or("expected a number, or a range such as 0-4096+1024 or 128-2048*2")?;
        let number = |index| {
            parts
                .get(index)
                .map(|digits| digits.as_str().parse::<i32>().map(i64::from))
                .transpose()
                .map_err(|cause| cause.to_string())
        };
        let first = number(1)?.unwrap_or_default();
        let (last, step) = (number(2)?.unwrap_or(first), number(4)?.unwrap_or(1));
        let advance = |value: &i64| {
            if parts.get(3).is_some_and(|sign| sign.as_str() == "*") {
                value * step
            } else {
                value + step
            }
        };
        if last < first || advance(&first) <= first {
            return Err("the range never advances to its end".into());
        }
        let values = std::iter::successors(Some(first), |value| {
            Some(advance(value)).filter(|next| *next <= last)
        });
        let values = values
            .take(MAX_ROWS + 1)
            .map(|value| T::try_from(value).map_err(|_| format!("{value} is out of range")));
        let values = values.collect::<Result<Vec<T>, _>>()?;
        if values.len() > MAX_ROWS {
            return Err(format!(
                "the range has more than {MAX_ROWS} values, which is the limit of rows"
            ));
        }
        Ok(Self(values))
    }
}

pub fn values<T: Copy>(ranges: &[Range<T>]) -> Vec<T> {
    ranges.iter().flat_map(|range| &range.0).copied().collect()
}

pub fn switch(text: &str) -> Result<Switch, String> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "on" | "true" | "enabled" => Ok(Switch::On),
        "0" | "off" | "false" | "disabled" => Ok(Switch::Off),
        "-1" | "auto" => Ok(Switch::Auto),
        _ => Err("expected on, off, auto, 1 or 0".into()),
    }
}

pub fn flag(text: &str) -> Result<bool, String> {
    switch(text)
        .ok()
        .filter(|&switch| switch != Switch::Auto)
        .map(|switch| switch == Switch::On)
        .ok_or("expected 0 or 1".into())
}

pub fn prompt_and_generation(text: &str) -> Result<Test, String> {
    let count = |count: &str| count.trim().parse().ok().map(Tokens);
    let counts =
        text.split_once(',').and_then(|(prompt, generation)| count(prompt).zip(count(generation)));
    counts
        .map(|(n_prompt, n_gen)| Test { n_prompt, n_gen, ..Test::default() })
        .ok_or("expected PROMPT,GENERATION, such as 512,128".into())
}

pub fn seconds(text: &str) -> Result<Nanos, String> {
    let duration =
        text.parse().ok().and_then(|seconds| std::time::Duration::try_from_secs_f64(seconds).ok());
    duration.map(Into::into).ok_or("expected a number of seconds".into())
}

/// `3%` or `3`, as a share.
pub fn percentage(text: &str) -> Result<f64, String> {
    let percent = text.trim_end_matches('%').parse().ok().filter(|it| (0.0..100.0).contains(it));
    percent.map(|percent: f64| percent / 100.0).ok_or("expected a percentage, such as 3%".into())
}

pub fn telemetry_interval(millis: u32) -> Option<Nanos> {
    (millis > 0).then(|| Nanos::from_millis(millis.into()))
}

/// One value that has parts of its own. clap would take a bare `Vec` for several values.
#[derive(Clone, Debug)]
pub struct One<T>(pub T);

pub fn fill(text: &str) -> Result<One<Option<Fill>>, String> {
    if text == "auto" {
        Ok(One(None))
    } else {
        text.parse().map(|fill| One(Some(fill))).map_err(|known| format!("{known}, auto"))
    }
}

pub fn cpu_mask(text: &str) -> Result<One<Vec<usize>>, String> {
    let digits = text.trim_start_matches("0x").chars().rev().map(|digit| digit.to_digit(16));
    let digits: Vec<u32> =
        digits.collect::<Option<_>>().ok_or("expected a mask in hex, such as 0x0f")?;
    Ok(One((0..4 * digits.len()).filter(|cpu| digits[cpu / 4] >> (cpu % 4) & 1 == 1).collect()))
}

pub fn devices(text: &str) -> Result<One<Option<Vec<String>>>, String> {
    Ok(One(match text {
        "auto" => None,
        "none" | "CPU" | "cpu" => Some(Vec::new()),
        names => Some(names.split('/').map(str::to_owned).collect()),
    }))
}

pub fn tensor_split(text: &str) -> Result<One<Vec<f32>>, String> {
    let share =
        |share: &str| share.parse().ok().filter(|share: &f32| share.is_finite() && *share >= 0.0);
    let shares: Vec<f32> = text
        .split(['/', ';'])
        .map(share)
        .collect::<Option<_>>()
        .ok_or("expected shares such as 3/1")?;
    Ok(One(if shares.iter().all(|&share| share == 0.0) { Vec::new() } else { shares }))
}

pub fn overrides(text: &str) -> Result<One<Vec<(String, String)>>, String> {
    let rules = text.split(';').filter(|rule| !["", "none"].contains(rule));
    let rules = rules.map(|rule| {
        rule.rsplit_once('=').map(|(pattern, buffer)| (pattern.to_owned(), buffer.to_owned()))
    });
    rules
        .collect::<Option<_>>()
        .map(One)
        .ok_or("expected PATTERN=BUFFER, with ; between rules".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_inclusive() {
        for (text, expected) in [
            ("7", &[7][..]),
            ("-1", &[-1]),
            ("1-3", &[1, 2, 3]),
            ("0-10+5", &[0, 5, 10]),
            ("2-20*3", &[2, 6, 18]),
        ] {
            assert_eq!(text.parse::<Range<i32>>().unwrap().0, expected);
        }
    }

    #[test]
    fn a_range_that_would_not_end_is_refused() {
        for text in ["0-4096*2", "1-8*1", "1-8+0", "8-1", "0-2000000000", "-1", "1e3", ""] {
            assert!(text.parse::<Range<u32>>().is_err(), "{text}");
        }
    }

    #[test]
    fn the_last_digit_of_a_mask_has_the_first_cpus() {
        assert_eq!(cpu_mask("0x105").unwrap().0, [0, 2, 8]);
    }
}
