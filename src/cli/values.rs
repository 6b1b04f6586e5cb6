//! Parsers for the values of flags, in llama-bench's syntax: ranges, switches, CPU masks and tensor
//! placement. clap shows a parser's error to the user.

use std::str::FromStr;
use std::time::Duration;

use crate::record::{Fill, Switch, Test};
use crate::study::MAX_ROWS;
use crate::units::{Nanos, Tokens};

/// The numbers that one item of a comma list stands for. An item is `N`, `FIRST-LAST`,
/// `FIRST-LAST+STEP` or `FIRST-LAST*FACTOR`, and includes `LAST` if the steps reach it.
#[derive(Clone, Debug, PartialEq)]
pub struct Range<T>(Vec<T>);

impl<T: TryFrom<i64>> FromStr for Range<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let syntax = regex::regex!(
            r"^(?<first>-?[0-9]+)(?:-(?<last>[0-9]+)(?:(?<operator>[+*])(?<step>[0-9]+))?)?$"
        );
        let parts = syntax
            .captures(text.trim())
            .ok_or("expected a number, or a range such as 0-4096+1024 or 128-2048*2")?;
        let part = |name| parts.name(name).map(|found| found.as_str());
        let first = parse_number(&parts["first"])?;
        let last = part("last").map_or(Ok(first), parse_number)?;
        let step = part("step").map_or(Ok(1), parse_number)?;
        let multiplies = part("operator") == Some("*");
        let next_after = |value: i64| if multiplies { value * step } else { value + step };
        if last < first || next_after(first) <= first {
            return Err("the range never advances to its end".into());
        }

        let mut values = Vec::new();
        let mut value = first;
        while value <= last {
            values.push(T::try_from(value).map_err(|_| format!("{value} is out of range"))?);
            if values.len() > MAX_ROWS {
                return Err(format!(
                    "the range has more than {MAX_ROWS} values, which is the limit of rows"
                ));
            }
            value = next_after(value);
        }
        Ok(Self(values))
    }
}

/// Accepts only numbers of 32 bits and widens them, so that stepping through a range cannot overflow.
fn parse_number(digits: &str) -> Result<i64, String> {
    digits.parse::<i32>().map(i64::from).map_err(|cause| cause.to_string())
}

/// Lists the numbers of all the ranges, in order.
pub fn expand<T: Copy>(ranges: &[Range<T>]) -> Vec<T> {
    ranges.iter().flat_map(|Range(numbers)| numbers).copied().collect()
}

pub fn switch(text: &str) -> Result<Switch, String> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "on" | "true" | "enabled" => Ok(Switch::On),
        "0" | "off" | "false" | "disabled" => Ok(Switch::Off),
        "-1" | "auto" => Ok(Switch::Auto),
        _ => Err("expected on, off, auto, 1 or 0".into()),
    }
}

/// Parses a switch that has no `auto`.
pub fn boolean(text: &str) -> Result<bool, String> {
    match switch(text) {
        Ok(Switch::On) => Ok(true),
        Ok(Switch::Off) => Ok(false),
        Ok(Switch::Auto) | Err(_) => Err("expected 0 or 1".into()),
    }
}

/// Parses the value of `-pg`.
pub fn prompt_and_generation(text: &str) -> Result<Test, String> {
    if let Some((prompt, generation)) = text.split_once(',')
        && let Ok(prompt) = prompt.trim().parse()
        && let Ok(generation) = generation.trim().parse()
    {
        return Ok(Test { n_prompt: Tokens(prompt), n_gen: Tokens(generation), ..Test::default() });
    }
    Err("expected PROMPT,GENERATION, such as 512,128".into())
}

pub fn seconds(text: &str) -> Result<Nanos, String> {
    if let Ok(seconds) = text.parse()
        && let Ok(duration) = Duration::try_from_secs_f64(seconds)
    {
        return Ok(duration.into());
    }
    Err("expected a number of seconds".into())
}

/// Parses `3%` or `3` as 0.03.
pub fn percentage(text: &str) -> Result<f64, String> {
    match text.trim_end_matches('%').parse::<f64>() {
        Ok(percent) if (0.0..100.0).contains(&percent) => Ok(percent / 100.0),
        _ => Err("expected a percentage, such as 3%".into()),
    }
}

/// Converts the value of `--telemetry`, where 0 turns the sensors off.
pub fn telemetry_interval(millis: u32) -> Option<Nanos> {
    if millis == 0 { None } else { Some(Nanos::from_millis(millis.into())) }
}

/// A single value of a flag whose type is itself a `Vec` or an `Option`. Without this wrapper, clap
/// would read that type as "several values" or "an optional flag".
#[derive(Clone, Debug)]
pub struct Single<T>(pub T);

/// Parses the value of `--fill`. `auto` gives `None`.
pub fn fill(text: &str) -> Result<Single<Option<Fill>>, String> {
    if text == "auto" {
        return Ok(Single(None));
    }
    match text.parse() {
        Ok(fill) => Ok(Single(Some(fill))),
        // The error ends with a list of the known values, which lacks `auto`.
        Err(error) => Err(format!("{error}, auto")),
    }
}

/// Parses a mask in hex into the numbers of its CPUs. The lowest bit is CPU 0.
pub fn cpu_mask(text: &str) -> Result<Single<Vec<usize>>, String> {
    const BITS_PER_DIGIT: usize = 4;
    let mut cpus = Vec::new();
    for (place, digit) in text.trim_start_matches("0x").chars().rev().enumerate() {
        let digit = digit.to_digit(16).ok_or("expected a mask in hex, such as 0x0f")?;
        for bit in 0..BITS_PER_DIGIT {
            if digit & (1 << bit) != 0 {
                cpus.push(place * BITS_PER_DIGIT + bit);
            }
        }
    }
    Ok(Single(cpus))
}

/// Parses the value of `-dev`. `None` leaves the choice to the engine, and an empty list means the
/// CPU alone.
pub fn devices(text: &str) -> Result<Single<Option<Vec<String>>>, String> {
    Ok(Single(match text {
        "auto" => None,
        "none" | "CPU" | "cpu" => Some(Vec::new()),
        names => Some(names.split('/').map(str::to_owned).collect()),
    }))
}

/// Parses the value of `-ts`. To llama.cpp, all zeros mean the default split, which we store as an
/// empty list.
pub fn tensor_split(text: &str) -> Result<Single<Vec<f32>>, String> {
    let mut shares = Vec::new();
    for share in text.split(['/', ';']) {
        match share.parse::<f32>() {
            Ok(share) if share.is_finite() && share >= 0.0 => shares.push(share),
            _ => return Err("expected shares such as 3/1".into()),
        }
    }
    if shares.iter().all(|&share| share == 0.0) {
        shares.clear();
    }
    Ok(Single(shares))
}

/// Parses the value of `-ot` into pairs of a pattern for tensor names and a buffer type.
pub fn tensor_overrides(text: &str) -> Result<Single<Vec<(String, String)>>, String> {
    let mut rules = Vec::new();
    for rule in text.split(';') {
        if rule.is_empty() || rule == "none" {
            continue;
        }
        let (pattern, buffer) =
            rule.rsplit_once('=').ok_or("expected PATTERN=BUFFER, with ; between rules")?;
        rules.push((pattern.to_owned(), buffer.to_owned()));
    }
    Ok(Single(rules))
}

/// Parses `FIELD=VALUE`, or `FIELD=VALUE,VALUE` with several values to try.
pub fn field_values(text: &str) -> Result<(String, Vec<String>), String> {
    match text.split_once('=') {
        Some((field, values)) if !field.is_empty() && !values.contains('=') => {
            Ok((field.to_owned(), values.split(',').map(str::to_owned).collect()))
        }
        _ => Err("expected FIELD=VALUE, with another --set for each further field".into()),
    }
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
