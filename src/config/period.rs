//! The periods of a window, aligned to UTC.

use super::Rate;
use crate::units::Seconds;
use time::{Date, Month};

const DAY: i64 = 86_400;
const WEEK: i64 = 7 * DAY;
/// The mean lengths for which `month` and `year` stand in a rate.
const MONTH: i64 = 2_630_016;
const YEAR: i64 = 31_557_600;
/// Unix time starts on a Thursday.
const FIRST_MONDAY: i64 = 4 * DAY;
const JULIAN_DAY_OF_1970: i64 = 2_440_588;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Period {
    Seconds(i64),
    Months(i64),
}

impl Period {
    /// `None` unless `window` is a whole count in whole seconds, of at most two years.
    pub fn of(window: Rate) -> Option<Self> {
        let length = window.period.0 as i64;
        let whole = length as f64 == window.period.0 && window.count.fract() == 0.0;
        (whole && (1..=24 * MONTH).contains(&length)).then_some(match length {
            _ if length % YEAR == 0 => Self::Months(length / YEAR * 12),
            _ if length % MONTH == 0 => Self::Months(length / MONTH),
            _ => Self::Seconds(length),
        })
    }

    /// The Unix times at which the period that holds `time` starts and ends.
    pub fn around(self, time: Seconds) -> (i64, i64) {
        let time = time.0 as i64;
        match self {
            Self::Seconds(length) => {
                let origin = if length % WEEK == 0 { FIRST_MONDAY } else { 0 };
                let start = time - (time - origin).checked_rem_euclid(length).unwrap_or(0);
                (start, start + length)
            }
            Self::Months(count) => months_around(time, count).unwrap_or((time, time + MONTH)),
        }
    }
}

/// `None` if `time` is outside the calendar.
fn months_around(time: i64, count: i64) -> Option<(i64, i64)> {
    let date = Date::from_julian_day((time / DAY + JULIAN_DAY_OF_1970).try_into().ok()?).ok()?;
    let month = i64::from(date.year()) * 12 + i64::from(u8::from(date.month())) - 1;
    let start_of = |month: i64| {
        let name = Month::January.nth_next((month % 12) as u8);
        let first = Date::from_calendar_date((month / 12) as i32, name, 1).ok()?;
        Some((i64::from(first.to_julian_day()) - JULIAN_DAY_OF_1970) * DAY)
    };
    let first = month - month.checked_rem(count)?;
    start_of(first).zip(start_of(first + count))
}
