//! Which endpoints a bound covers: those that fare as its curve says that they would.

use super::estimate::{Estimate, Slice};
use super::history::{Fate, History, SeriesId, Timing, began_in, select, sum};
use super::model::Forecast;
use super::reading::{self, Likelihood, Reading};
use super::series::Series;
use super::tuning::*;
use crate::measure::flights::MAX_BOUNDS;
use crate::measure::samples::Span;
use crate::units::Seconds;

/// The log odds, from one slice, that these requests fare as the bound's do. `apart` is the odds
/// that they are late for a reason of their own.
fn kinship(slice: &Slice, began: &[&Timing], reads_failures: bool, apart: f64) -> f64 {
    let weigh = |reading: &Reading, (expected, variance): (f64, f64)| {
        let likelihood = Likelihood::new(reading, (ROUGHNESS.0 / 2.0).powi(2), variance);
        f64::from(likelihood.at((expected - reading.value) as f32))
    };
    let odds = |reading: &Reading, kin: f64| {
        let apart = weigh(reading, (reading.value.max(0.0), 0.0)) * apart;
        (kin / weigh(reading, (0.0, 0.0)).max(apart)).ln()
    };
    // A usual time that is a little off would give the same false evidence in every slice.
    let tells = |it: &Reading| {
        let expected: f64 =
            slice.forecasts.iter().map(|(share, kin)| share * kin.expect(it).0).sum();
        expected > TELLING.0 || it.value > TELLING.1
    };
    let by_time = reading::of_times(began).filter(tells).map_or(0.0, |it| {
        odds(
            &it,
            slice.forecasts.iter().map(|(share, kin)| share * weigh(&it, kin.expect(&it))).sum(),
        )
    });
    let expected = (slice.failing, (slice.failing / 2.0).powi(2));
    let failures = reads_failures.then(|| reading::of_failures(began)).flatten();
    by_time + failures.map_or(0.0, |it| odds(&it, weigh(&it, expected)))
}

/// A young endpoint's usual time may have the queue in it. But no request is quicker than the wait.
fn kinship_of_young(slice: &Slice, began: &[&Timing]) -> f64 {
    let Some(reading) = reading::of_times(began).filter(|it| it.served > 0.0) else {
        return 0.0;
    };
    let refuted =
        slice.forecasts.iter().filter(|it| reading.life * 3.0 < it.1.queue(Seconds::ZERO));
    refuted.map(|(share, _)| share * KINSHIP.1).sum()
}

/// Covers and frees endpoints. `limit` tells whether the bound has one, and if so whether it is working.
/// Returns the share of the load that has moved, if any has.
pub fn review(
    bound: usize,
    estimate: &Estimate,
    limit: Option<bool>,
    history: &mut History,
) -> Option<f64> {
    let lately = history.timings(&|it| it.sample.start >= estimate.oldest());
    let loads: [f64; MAX_BOUNDS] = std::array::from_fn(|it| history.load(it, |it| it.in_flight));
    let (load, calm, bit) = (*loads.get(bound)?, history.load(bound, |it| it.load()), 1 << bound);
    // If its members get no more done than in calm, some other endpoint may have taken their workers.
    let is_squeezed = estimate.times.mean(&|it| {
        let done = it.workers / it.slowdown.exp();
        f64::from(it.workers < load && done < calm * SPARE_IN_CALM + 1.0 - CUT)
    }) > 1.0 - CUT;
    // And if some are given more work, they may have taken others'.
    let span = estimate.slices.last().map_or(Seconds::ZERO, |it| it.span.end - estimate.oldest());
    let does_more = |id: &SeriesId, series: &Series| {
        let work = sum(&lately, &|it| it.work().0 * f64::from(it.series() == *id));
        work / span.max(BURST).0 > series.load().0 * f64::from(series.is_mature) * SURGE + 1.0
    };
    let is_crowding = limit.is_some()
        && history.series.iter().any(|(id, it)| it.bound == Some(bound) && does_more(id, it));
    let covered = select(&lately, &|it| it.bound == Some(bound)).len();
    let has_witness = history.has_witness(bound);

    let mut verdicts: Vec<(SeriesId, bool)> = Vec::new();
    for (id, series) in &history.series {
        let is_member = series.bound == Some(bound);
        let is_larger = series.bound.is_some_and(|other| loads.get(other) >= Some(&load));
        let is_crowded_out = series.is_squeezed && is_crowding;
        if !is_member && is_larger && !is_crowded_out && (series.is_held || !is_squeezed) {
            continue;
        }
        let own = select(&lately, &|it| it.series() == *id);
        // Not the one that the curve mostly rests on, nor one that may be the cause.
        let apart = if is_member && (own.len() * 2 > covered || does_more(id, series)) {
            0.0
        } else {
            APART
        };
        let odds = |slice: &Slice| match series.is_mature || is_member && !has_witness {
            true => kinship(slice, &began_in(&own, &slice.span), estimate.reads_failures, apart),
            false => kinship_of_young(slice, &began_in(&own, &slice.span)),
        };
        let odds: f64 = estimate.slices.iter().filter(|_| !own.is_empty()).map(odds).sum();
        let has_grown = id.1 == Span::Answer && series.growth(1.0) > 1.0;
        let is_suspect = match limit {
            Some(true) => series.alarm() > 1.0 && odds > 1.0,
            _ => series.alarm() > 1.0 || has_grown && is_squeezed,
        };
        let needed = match (series.bound, series.cleared & bit != 0) {
            _ if is_member => KINSHIP.0,
            (Some(_), true) => f64::INFINITY,
            (Some(_), false) if is_crowded_out => f64::NEG_INFINITY,
            (Some(_), false) if series.is_held => limit.map_or(f64::INFINITY, |_| MERGE.1),
            (_, false) if is_suspect => KINSHIP.1,
            (Some(_), false) if limit != Some(true) => MERGE.0,
            _ => KINSHIP.2,
        };
        verdicts.push((*id, odds > needed));
    }

    let mut moved = None;
    for (id, belongs) in verdicts {
        let series = history.series.get_mut(&id)?;
        if series.bound == Some(bound) {
            series.is_squeezed = is_squeezed;
        }
        if belongs != (series.bound == Some(bound)) {
            let is_merged = belongs && series.is_held;
            series.cover(belongs.then_some(bound));
            series.cleared |= bit * u8::from(!belongs);
            let share = series.in_flight.max(series.load()).0 / load.max(1.0);
            *moved.get_or_insert(0.0) += if is_merged { share.max(REGROUPED) } else { share };
        } else if series.bound.is_none() && series.alarm() > 1.0 {
            series.declined |= bit;
        }
    }
    moved
}

/// Frees every member. How each has fared `since`, but for any queue, is usual from now on.
pub fn release(bound: usize, forecast: Forecast, since: Seconds, history: &mut History) {
    let queue = Forecast { slowdown: 0.0, ..forecast };
    let ids: Vec<SeriesId> = history.series.keys().copied().collect();
    for id in ids {
        let own = history.timings(&|it| it.series() == id && it.sample.start > since);
        let slowdown = reading::of_times(&own).map_or(0.0, |it| {
            let least = it.value.max((it.value + it.headroom).min(0.0));
            let change = least - queue.expect(&it).0.min(least.max(0.0));
            if change.abs() > REBASED * it.variance.sqrt() { change } else { 0.0 }
        });
        let ended = sum(&own, &|it| f64::from(it.fate != Fate::Open));
        let failing = sum(&own, &|it| f64::from(it.fate == Fate::Failed)) / ended.max(1.0);
        let Some(series) = history.series.get_mut(&id) else { continue };
        series.cleared &= !(1 << bound);
        series.declined &= !(1 << bound);
        if series.bound == Some(bound) {
            series
                .rebase(slowdown.exp(), if ended > 0.0 { failing } else { series.failure_share() });
            series.cover(None);
        }
    }
}
