//! Every number that `auto` goes by.

use crate::units::{Requests, Seconds, requests, seconds};

// What is usual.

/// The endpoints, and the clients within them, whose times are kept for one upstream.
pub const MAX_SERIES: usize = 96;
pub const MAX_CLIENTS: usize = 1024;
/// An endpoint has a usual time once it has answered this many requests.
pub const KNOWN: f64 = 2.0;
/// After its first few, times are set aside for this long, or for this many usual times, and then as
/// long again. If they began an overload, that has been noticed by then, and they never become usual.
pub const QUARANTINE: (Seconds, f64) = (seconds(1.0), 4.0);
/// What is usual reflects this much time, and at least this many requests.
pub const MEMORY: (Seconds, f64) = (seconds(30.0), 100.0);
/// Until it has been measured, the roots of times are taken to scatter by this share of their mean.
pub const PRIOR_SPREAD: f64 = 0.25;
/// A new time is usual at once if it has moved this many times less since, than it did from the old.
pub const STEADY: f64 = 12.0;
/// An endpoint's recent time reflects this many requests, or this much time if that is fewer.
pub const RECENT: (f64, Seconds) = (8.0, seconds(0.3));
/// A client has a usual time of its own if its requests take this many times more, or less, than others'.
pub const ATYPICAL: f64 = 1.7;
/// What a request to an endpoint that has never answered is taken to need.
pub const UNKNOWN_TIME: Seconds = seconds(0.25);
/// A client that gives up this long after an answer was overdue has met a failure.
pub const PATIENCE: Seconds = seconds(0.15);
/// A client that fails this many times in a row, while others succeed, has only itself to blame.
pub const OWN_FAULT: u32 = 4;

/// The latest requests that are kept, for an upstream and for each of its bounds.
pub const LOG_LENGTH: usize = 512;
/// Requests stand for their endpoint once they account for this share of its time in flight.
pub const ACCOUNTED: f64 = 0.6;

// Suspicion.

/// Delays under this are the network's and the scheduler's.
pub const JITTER: Seconds = seconds(0.005);
/// A queue is worth a look from this delay.
pub const TROUBLE: Seconds = seconds(0.06);
/// An endpoint that gets this many times its usual requests, and is late, is suspect at once.
pub const SURGE: f64 = 1.4;
/// A new endpoint is suspect only once it is late by this share of its usual time.
pub const YOUNG_STRETCH: f64 = 1.0;
/// A queue has grown if its delay has risen by a factor between these.
pub const GROWN: (f64, f64) = (1.35, 8.0);
/// The standard errors by which a difference is believed.
pub const SURE: f64 = 2.8;
/// And by which it is acted on where a mistake costs nothing.
pub const LIKELY: f64 = 2.0;
/// An experiment that sets requests back by less than this costs nothing: no client would notice.
pub const UNNOTICED: Seconds = seconds(0.25);
/// The failures beyond the usual that it takes to suspect anything, or to clear an experiment.
pub const FAILURES: f64 = 4.0;
/// The numbers of latest failures that are tried as a window.
pub const FAILURE_WINDOWS: [usize; 2] = [12, 48];
/// Prompt failures are worth an experiment from this share of requests. Fewer cost less than it would.
pub const MANY_FAILURES: f64 = 0.06;

// The bound.

/// The queue that is kept in the upstream, so that no worker idles and a recovery shows: this share
/// of the usual time, but no longer than this. Each proxy adds a fixed part of a request, which evens
/// out the shares of those that have one upstream between them.
pub const SLACK: (f64, Seconds, Requests) = (0.3, seconds(0.08), requests(0.25));
/// The least that a bound can be. It admits a request whenever none has been in flight for a while.
pub const LEAST_LIMIT: Requests = requests(0.2);
/// A round of measurement takes this many requests and this much time, and at least one latency.
pub const ROUND: (f64, Seconds) = (8.0, seconds(0.04));
/// With no queue in the upstream the bound gathers speed: by this factor each round, up to doubling.
pub const ACCELERATION: f64 = 1.25;
/// The rounds by which that is ahead: with no queue at all and under the calm load, with no queue, and otherwise.
pub const HEAD_START: (i32, i32, i32) = (2, -1, -4);
/// A cap that failures have set rises by this share after a round without any, and then ever faster.
pub const CAP_STEP: f64 = 0.01;
/// A bound that has held nothing back for this long is lifted.
pub const IDLE: Seconds = seconds(5.0);

// Experiments.

/// An experiment leaves at most this share of the load in flight, so that its effect stands out.
pub const CUT: f64 = 0.7;
/// One that only checks a bound leaves this share of the busy workers, which costs little.
pub const RETEST: f64 = 0.85;
/// Throughput counts as kept from this share of what it was.
pub const KEPT: f64 = 0.9;
/// A difference matters beyond this share, and the rest counts as most.
pub const NOTABLE: f64 = 0.2;
pub const MOSTLY: f64 = 1.0 - NOTABLE;
/// An experiment ends once it knows latency to this share, or after this many latencies.
pub const PRECISION: (f64, f64) = (0.1, 5.0);
/// While latency is still moving it measures again, at most this many times.
pub const RESTARTS: u32 = 4;
/// The first pause before an experiment is repeated: this long, and this many times its own length.
pub const BACKOFF: (Seconds, f64) = (seconds(1.0), 8.0);
/// The longest such pause.
pub const LONGEST_BACKOFF: Seconds = seconds(3600.0);

// Waiting.

/// Until overload is shown, this many requests may wait this long, and as long again as an experiment may take.
pub const LONG_WAIT: (u32, Seconds) = (2000, seconds(2.0));
/// Afterwards a request waits this long, or for this many places to come free.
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
