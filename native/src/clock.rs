//! The time, and the one thread that ticks every root: Envoy gives an HTTP filter no timer.

use crate::root::Root;
use crate::{guard, main_thread};
use foldhash::HashMap;
use parking_lot::{Condvar, Mutex, MutexGuard};
use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};
use tidegate::units::{Seconds, seconds};

/// The limiter takes a time of zero for "long ago".
const ORIGIN: Seconds = seconds(86_400.0);

/// Who is to be ticked. A root's alarm is also its doorbell.
pub type Alarm = u32;
pub const MAIN_THREAD: Alarm = 0;

#[derive(Default)]
struct Timetable {
    roots: HashMap<Alarm, Weak<Root>>,
    due: HashMap<Alarm, Instant>,
    order: BTreeSet<(Instant, Alarm)>,
}

static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);
static TIMETABLE: LazyLock<Mutex<Timetable>> = LazyLock::new(Mutex::default);
static CHANGED: Condvar = Condvar::new();

thread_local! {
    static IS_CLOCK: Cell<bool> = const { Cell::new(false) };
}

/// The monotonic clock.
pub fn now() -> Seconds {
    ORIGIN + seconds(STARTED.elapsed().as_secs_f64())
}

pub fn start() -> std::io::Result<()> {
    std::thread::Builder::new().name("tidegate".into()).spawn(run).map(drop)
}

pub fn is_this_thread() -> bool {
    IS_CLOCK.get()
}

pub fn add(alarm: Alarm, root: &Arc<Root>) {
    TIMETABLE.lock().roots.insert(alarm, Arc::downgrade(root));
}

pub fn remove(alarm: Alarm) {
    TIMETABLE.lock().roots.remove(&alarm);
}

/// Has the alarm go off after `wait`, unless it will sooner.
pub fn set(alarm: Alarm, wait: Seconds) {
    let at = Instant::now() + Duration::try_from_secs_f64(wait.0).unwrap_or_default();
    let table = &mut *TIMETABLE.lock();
    let due = table.due.entry(alarm).or_insert(at);
    if at <= *due {
        table.order.remove(&(std::mem::replace(due, at), alarm));
        table.order.insert((at, alarm));
        if table.order.first() == Some(&(at, alarm)) {
            CHANGED.notify_one();
        }
    }
}

fn run() {
    IS_CLOCK.set(true);
    let mut table = TIMETABLE.lock();
    loop {
        match table.order.first().copied() {
            None => CHANGED.wait(&mut table),
            Some((at, _)) if at > Instant::now() => _ = CHANGED.wait_until(&mut table, at),
            Some((_, alarm)) => {
                table.order.pop_first();
                table.due.remove(&alarm);
                let root = table.roots.get(&alarm).and_then(Weak::upgrade);
                let tick = || match root {
                    Some(root) => root.tick(),
                    None if alarm == MAIN_THREAD => main_thread::wake(),
                    None => {}
                };
                MutexGuard::unlocked(&mut table, || guard::hook(tick));
            }
        }
    }
}
