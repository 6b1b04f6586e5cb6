//! The description of a chart, which is embedded in the page as JSON for `page.js` to draw.

use std::collections::HashMap;

use serde::{Serialize, Serializer};

use crate::record::Activity;

/// A chart with more bars than this would be too tall to take in.
pub const MOST_BARS: usize = 24;

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// The points of each series are joined by a line.
    Lines,
    /// The points are not joined.
    Dots,
    /// Each point is a horizontal bar of length `x`, named by its label.
    Bars,
    /// Each point is a ratio `x` on a line of its own, and the ratio 1 is marked.
    Verdicts,
    /// Both axes are logarithmic. A series of one point is a dot, and a longer one is a line.
    Roofline,
    /// Lines over time, in front of coloured bands for the phases.
    Time,
}

#[derive(Debug, Serialize)]
pub struct Chart {
    pub kind: Kind,
    pub title: String,
    pub caption: String,
    #[serde(rename = "x")]
    pub x_title: &'static str,
    #[serde(rename = "y")]
    pub y_title: &'static str,
    pub series: Vec<Series>,
    /// Only a chart over time has these.
    pub phases: Vec<PhaseBand>,
}

impl Chart {
    /// Makes a chart without a caption or axis titles.
    pub fn new(kind: Kind, title: impl Into<String>, series: Vec<Series>) -> Self {
        Self {
            kind,
            title: title.into(),
            caption: String::new(),
            x_title: "",
            y_title: "",
            series,
            phases: Vec::new(),
        }
    }
}

/// Points that share a colour and an item in the legend.
#[derive(Debug, Serialize)]
pub struct Series {
    pub name: String,
    pub points: Vec<Point>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Point {
    pub x: f64,
    pub y: f64,
    /// The confidence interval of `y`, or of `x` in a chart of bars or verdicts.
    pub interval: Option<(f64, f64)>,
    /// The name of a bar or a verdict. Other charts show it in the point's tooltip.
    pub label: String,
}

impl Point {
    pub fn new(x: f64, y: f64, label: impl Into<String>) -> Self {
        Self { x, y, interval: None, label: label.into() }
    }
}

/// A stretch of time in which the engine did one thing, such as loading or decoding.
#[derive(Clone, Copy, Debug)]
pub struct PhaseBand {
    pub start_seconds: f64,
    pub end_seconds: f64,
    pub phase: Activity,
}

/// A record can have thousands of bands, so each is written as a short array.
impl Serialize for PhaseBand {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.start_seconds, self.end_seconds, self.phase).serialize(serializer)
    }
}

/// Collects points into series by name. The series keep the order in which their names first came.
#[derive(Default)]
pub struct SeriesBuilder {
    series: Vec<Series>,
    index_by_name: HashMap<String, usize>,
}

impl SeriesBuilder {
    pub fn add(&mut self, name: &str, point: Point) {
        match self.index_by_name.get(name) {
            Some(&index) => self.series[index].points.push(point),
            None => {
                self.index_by_name.insert(name.to_owned(), self.series.len());
                self.series.push(Series { name: name.to_owned(), points: vec![point] });
            }
        }
    }

    /// Returns the series, each with its points from left to right.
    pub fn finish(mut self) -> Vec<Series> {
        for series in &mut self.series {
            series.points.sort_by(|a, b| a.x.total_cmp(&b.x));
        }
        self.series
    }
}
