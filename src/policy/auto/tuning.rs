//! Every number that `auto` goes by.

use crate::units::{Requests, Seconds, requests, seconds};
use std::ops::Range;

// Time.

/// Delays under this are the network's and the scheduler's.
pub const JITTER: Seconds = seconds(0.005);
/// A queue is worth a bound from this delay.
pub const TROUBLE: Seconds = seconds(0.04);
/// No client would notice a shorter delay.
pub const UNNOTICED: Seconds = seconds(0.25);
/// A client that gives up this long after an answer was overdue has met a failure.
pub const PATIENCE: Seconds = seconds(0.15);
/// The policy goes at the pace of the requests, but no request counts as slower than this.
pub const SLOWEST: Seconds = seconds(20.0);
/// The standard errors by which a difference is believed, and by which it is likely.
pub const SURE: f64 = 2.8;
pub const LIKELY: f64 = 2.0;

// What is usual.

/// The endpoints, the clients within them, and the requests that are kept for one upstream.
pub const MAX_SERIES: usize = 96;
pub const MAX_CLIENTS: usize = 1024;
pub const MAX_HISTORY: usize = 1536;
/// An endpoint has a usual time after this many answers, and a handful is this many.
pub const KNOWN: f64 = 2.0;
pub const HANDFUL: f64 = 12.0;
/// It is young until it has been seen in calm for this long, and for this many usual times.
pub const YOUTH: (Seconds, f64) = (seconds(1.0), 2.5);
/// And until its answers account for this share of its time in flight, or for at most this long.
pub const ACCOUNTED: (f64, Seconds) = (0.8, seconds(7.5));
/// What is usual reflects this much time, and at least this many requests.
pub const MEMORY: (Seconds, f64) = (seconds(30.0), 100.0);
/// The roots of times are taken to scatter by this share of their mean, in a queue or until that has
/// been measured, and never by less than this.
pub const SPREAD: (f64, f64) = (0.25, 0.08);
/// Long requests are a kind of their own if all scatter by more than this, and they by this share of that.
pub const APART_AS_MISSES: f64 = 0.42;
/// A watch changes a usual time that is off by this many standard errors. Chance is why it began.
pub const REBASED: f64 = 3.5;
/// A slowdown has ended once the roots of times are back under this share of the usual.
pub const ENDED: f64 = 0.8;
/// A client has a usual time of its own if its last so many requests took this many times more, or
/// less, than the last so many of others.
pub const ATYPICAL: (f64, f64, f64) = (16.0, 1.7, 5.0);
/// What a request to an endpoint that has never answered is taken to need.
pub const UNKNOWN_TIME: Seconds = seconds(0.25);
/// A client that fails this many times in a row, while others succeed, has only itself to blame.
pub const OWN_FAULT: u32 = 4;

// Alarms, which start the watch on an endpoint.

/// Each request adds its lateness in standard deviations, less this. It goes off at this sum.
pub const LATENESS: (f64, f64) = (0.5, 6.0);
/// It goes off after this many failures beyond this share, as fewer cost less than an experiment would.
pub const FAILURES: f64 = 4.0;
pub const MANY_FAILURES: f64 = 0.06;
/// For slow requests it is enough that this many times more than usual are in flight.
pub const SURGE: f64 = 1.4;
/// How far a usual time may be off, in the logarithm: at least, and with no calm to go by.
pub const DOUBT: (f64, f64) = (0.03, 0.7);

/// A pause is a silence in which this many answers were due, with as many prompt ones on either side.
/// The upstream has caught up within this many times its length.
pub const PAUSE: (usize, f64) = (5, 3.0);

// Readings.

/// A slice lasts at least this long, for this part of a latency, and for this many requests.
pub const SLICE: (Seconds, f64, f64) = (seconds(0.04), 0.2, 3.0);
/// It is read again for as long as this many slices, and this many are kept.
pub const SLICES: (f64, usize) = (14.0, 40);
/// Workers report once a tick, so the latest requests are not all known.
pub const UNREPORTED: Seconds = seconds(0.02);
/// The least error of a reading, in the logarithm.
pub const LEAST_ERROR: f64 = 0.04;
/// Requests in flight may raise a reading by this many spreads, for each factor of e by which all
/// outnumber those that are back.
pub const HEADROOM_IN_FLIGHT: f64 = 3.0;
/// The mix of usual times reflects this many requests, and the mean load this many.
pub const MIX_MEMORY: f64 = 48.0;
pub const LOAD_MEMORY: f64 = 4.0;

// The curve.

/// The knee is rounded off over this share of the load, and this part of a request.
pub const BLUR: (f64, f64) = (0.05, 0.5);
/// The share by which a wait strays from the formula: in fitting it, and in judging an endpoint by it.
pub const ROUGHNESS: (f64, f64) = (0.2, 0.3);
/// A reading can favour one hypothesis over another by at most this factor, as it may be a freak.
pub const MOST_EVIDENCE: f64 = 400.0;
/// While requests time out, each reading leaves a hypothesis with no queue this part of its odds.
pub const INNOCENCE: f32 = 0.3;
/// The chance in a second that the workers jump, and that the slowdown does.
pub const JUMPS: (f64, f64) = (0.05, 0.06);
/// As shares of those: that both jump at once, that a slowdown ends, and that another follows it.
pub const JUMP_ODDS: (f32, f32, f32) = (0.02, 0.5, 0.05);
/// For each, the chance of a step up, or down: in a second, and at most between two readings.
pub const DRIFT: ((f64, f64), (f64, f64)) = ((0.3, 0.05), (0.6, 0.02));
/// The odds that other proxies share the workers, and the odds on top while this one has fewer than
/// so many requests in flight in calm. With more, its own load tells the whole well enough.
pub const AMONG: (f64, f64, f64) = (0.3, 20.0, 1.5);
/// Its share of the workers is then in this range, and drifts up to this many times as fast. Fewer
/// would excuse any lateness at any limit.
pub const SHARE: (Range<f64>, f32) = (0.25..10.0, 2.0);
/// Such a queue is not acted on until answers are this late.
pub const LATE_AMONG: Seconds = seconds(0.075);
/// A queue among proxies swings to this many times its mean.
pub const SWING: f64 = 3.0;
/// An upstream has this many times the workers that it kept busy in calm, or more.
pub const SPARE_IN_CALM: f64 = 1.3;
/// The chance that the usual times are altogether wrong.
pub const MISTAKEN: f64 = 0.05;

// Which endpoints a bound covers, by the log odds that one fares as its members do.

/// To stay, to join as a suspect, and to join otherwise.
pub const KINSHIP: (f64, f64, f64) = (-4.0, -2.0, 2.5);
/// To leave a smaller bound for it: one that only watches, and one with a limit.
pub const MERGE: (f64, f64) = (0.5, 4.0);
/// A slice tells nothing of that unless the lateness expected, or else that seen, is this much in the logarithm.
pub const TELLING: (f64, f64) = (0.25, 0.5);
/// When this share of the load joins or leaves, the workers are as likely as not to be others.
pub const REGROUPED: f64 = 0.5;
/// The odds that an endpoint is late for a reason of its own.
pub const APART: f64 = 0.05;

// The limit.

/// The belief in trouble that keeps a watch going. The belief that sets a limit, where a mistake
/// would go unnoticed and where it would not.
pub const SUSPECTED: f64 = 0.1;
pub const CONVINCED: (f64, f64) = (0.6, 0.9);
/// To keep workers busy takes this many times their number in flight, and this many more.
pub const BUSY: (f64, f64) = (1.03, 0.7);
/// A delay of [`UNNOTICED`] costs this share of the throughput, and this share times its square, up to this.
pub const DELAY_COST: (f64, f64, f64) = (0.06, 0.2, 1.3);
/// A failure costs this many times what a request that is not served does.
pub const FAILURE_COST: f64 = 1.5;
/// The least that a limit can be. It admits a request whenever none has been in flight for a while.
pub const LEAST_LIMIT: Requests = requests(0.2);
/// A limit exceeds the load that has been tried by a share between these: the slower, the less.
pub const GROWTH_OF_LIMIT: (f64, f64) = (0.3, 1.5);
/// A check lasts this many latencies, and recurs after so many times as long: in deep doubt, and otherwise.
pub const CHECKS: (f64, f64, f64) = (1.5, 6.0, 10.0);
/// It goes down to the workers that there are fewer of with this chance, but not under this share.
pub const CHECK_DEPTH: (f64, f64) = (0.15, 0.35);
/// Overload counts as shown from this belief in a knee near the limit, until the belief is down to this.
pub const SHOWN: (f64, f64) = (0.9, 0.4);
/// A limit is undone if requests have waited for this long, and this many latencies, and fare no better.
pub const TRIAL: (Seconds, f64) = (seconds(4.0), 4.0);
/// After this long, and two latencies, an unproven limit rises by this share in each such time, twice.
pub const DRIFT_UP: (Seconds, f64) = (seconds(0.5), 0.25);
/// If none has been let in for this long, there is a place for this long.
pub const PROBES: (Seconds, Seconds) = (seconds(0.3), seconds(0.04));
/// Requests fare better from this many standard errors. Fewer, but over one, only lengthen the trial.
pub const GAIN: f64 = 2.4;
/// Among proxies a limit wanders by this much for reasons of theirs.
pub const WANDER: Requests = requests(3.0);
/// A cut leaves at most this share of the load, so that its effect stands out.
pub const CUT: f64 = 0.7;
/// A limit that has held nothing back for this long is lifted.
pub const IDLE: Seconds = seconds(5.0);
/// The first pause before an experiment is repeated: this long, and this many times its own length.
pub const BACKOFF: (Seconds, f64) = (seconds(1.0), 8.0);
/// The longest such pause.
pub const LONGEST_BACKOFF: Seconds = seconds(3600.0);

// Waiting.

/// Until overload is shown, this many requests may wait this long, and for this many latencies more.
pub const LONG_WAIT: (u32, Seconds, f64) = (2000, seconds(2.0), 5.0);
/// A burst is waited out. Refusals begin once requests have waited for this long without a break.
pub const BURST: Seconds = seconds(1.0);
/// Then a request waits this long, or for this many places to come free.
pub const SHORT_WAIT: (Seconds, f64) = (seconds(0.22), 2.0);
/// And at least this many may wait.
pub const LEAST_WAITING: f64 = 32.0;

// The ceiling.

/// A ceiling that reflects capacity is this much above it, and moves only when it is off by as much.
pub const HEADROOM: f64 = 1.15;
/// While it is in use a ceiling rises towards this multiple of the admitted rate.
pub const ROOM_TO_GROW: f64 = 1.25;
/// The time in which it grows by a factor of e: back to its start, and beyond that.
pub const GROWTH: (Seconds, Seconds) = (seconds(0.15), seconds(1.5));
/// It is in use once this share of its burst is spent.
pub const IN_USE: f64 = 0.2;
/// Rates are means over this time.
pub const RATE_MEMORY: Seconds = seconds(0.3);
/// After this long without trouble, a lowered ceiling goes back to its start.
pub const FORGET: Seconds = seconds(120.0);

// Upstream stats.

/// Saturation is a snapshot, so it must be seen this many times in a row.
pub const SATURATED_READINGS: u32 = 3;
/// How long trouble in the stats stands. Latency comes once per flush, by default every 5 s.
pub const STATS_HOLD: (Seconds, Seconds) = (seconds(1.5), seconds(6.0));
/// With no `latency_p95`, a p95 is trouble at this multiple of the best of late, plus [`PATIENCE`].
pub const SLOW_STATS: f64 = 2.5;
