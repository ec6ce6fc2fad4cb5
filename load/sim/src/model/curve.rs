//! A value that changes over time.

use std::fmt;
use std::ops::Range;

/// Straight lines between `(time, value)` points, level before the first and after the last.
#[derive(Clone, Debug)]
pub struct Curve(Vec<(f64, f64)>);

impl Curve {
    pub fn flat(value: f64) -> Self {
        Self(vec![(0.0, value)])
    }

    /// `inside` during `span`, and `outside` before and after.
    pub fn pulse(outside: f64, inside: f64, span: &Range<f64>) -> Self {
        Self(vec![
            (span.start, outside),
            (span.start, inside),
            (span.end, inside),
            (span.end, outside),
        ])
    }

    /// Moves from `before` to `after` over `span`, and stays there.
    pub fn ramp(before: f64, after: f64, span: &Range<f64>) -> Self {
        Self(vec![(span.start, before), (span.end, after)])
    }

    /// `inside` for `length` in each `period` of `span`, and `outside` at other times.
    pub fn periodic(
        outside: f64,
        inside: f64,
        span: &Range<f64>,
        period: f64,
        length: f64,
    ) -> Self {
        let starts = crate::model::record::split(span, period).map(|piece| piece.start);
        Self(starts.flat_map(|at| Self::pulse(outside, inside, &(at..at + length)).0).collect())
    }

    pub fn at(&self, time: f64) -> f64 {
        let next = self.0.partition_point(|point| point.0 <= time);
        let (start, from) = self.0[next.saturating_sub(1)];
        match self.0.get(next) {
            Some((end, to)) if next > 0 => from + (to - from) * (time - start) / (end - start),
            _ => from,
        }
    }

    pub fn peak(&self) -> f64 {
        self.0.iter().map(|point| point.1).fold(0.0, f64::max)
    }
}

impl fmt::Display for Curve {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if let [(_, value)] = self.0[..] {
            return write!(out, "{value:.3}");
        }
        let points = self.0.iter().map(|(time, value)| format!("{value:.3}@{time:.0}s"));
        write!(out, "[{}]", points.collect::<Vec<_>>().join(" "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pulses_jump_and_ramps_slope() {
        let sample = |curve: Curve| [0.0, 2.0, 3.0, 4.0, 9.0].map(|time| curve.at(time));
        let span = 2.0..4.0;
        assert_eq!(sample(Curve::pulse(1.0, 5.0, &span)), [1.0, 5.0, 5.0, 1.0, 1.0]);
        assert_eq!(sample(Curve::ramp(1.0, 5.0, &span)), [1.0, 1.0, 3.0, 5.0, 5.0]);
    }
}
