//! What the probes cost the job: the price of a hit on this machine, times the hits.
//!
//! The kernel emulates a few instructions inside the probe's trap, and single-steps any other with a second trap.
//! The two prices differ twofold on bare metal and tenfold in some virtual machines, so both are measured.
//! They are those of a thread that is alone; `contention` has what other threads add.

use std::time::Instant;

use foldhash::HashMap;
use tracer_analysis::model::Time;

/// What recording a hit adds to the trap, which the trial does not measure.
const RECORDING: Time = 200;

#[derive(Clone, Copy, Debug, Default)]
pub struct Prices {
    pub emulated: Time,
    pub stepped: Time,
}

/// Two functions that do nothing, and begin with an instruction of each kind.
pub const TRIAL_FUNCTIONS: [extern "C" fn(); 2] = [begins_emulated, begins_stepped];

// SAFETY: it leaves every register as it was, and returns.
#[unsafe(naked)]
extern "C" fn begins_emulated() {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!("jmp 2f", "2: ret");
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!("b 2f", "2: ret");
}

// SAFETY: it changes only a register that callers do not keep, and returns.
#[unsafe(naked)]
extern "C" fn begins_stepped() {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!("mov eax, eax", "ret");
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!("mov x9, x9", "ret");
}

impl Prices {
    /// To be called while the trial functions are probed. The quickest of several rounds was disturbed least.
    pub fn measure() -> Self {
        const CALLS: u32 = 8;
        let [emulated, stepped] = TRIAL_FUNCTIONS.map(|function| {
            let round = |_| {
                let started = Instant::now();
                (0..CALLS).for_each(|_| std::hint::black_box(function)());
                (started.elapsed() / CALLS).as_nanos() as Time
            };
            (0..8).map(round).min().unwrap_or(0) + RECORDING
        });
        Self { emulated, stepped }
    }
}

/// Time charged to each thread since a moment.
#[derive(Default)]
pub struct Ledger {
    since: Time,
    pub hits: u64,
    /// By thread and probe.
    charges: HashMap<(u32, usize), Time>,
}

impl Ledger {
    pub fn starting(since: Time) -> Self {
        Self {
            since,
            ..Self::default()
        }
    }

    pub fn charge(&mut self, tid: u32, probe: usize, price: Time) {
        self.hits += 1;
        *self.charges.entry((tid, probe)).or_default() += price;
    }

    pub fn age(&self, now: Time) -> Time {
        now - self.since
    }

    /// Each probe with the share of one thread's time that it took. A probe is listed once for each thread.
    pub fn shares(&self, now: Time) -> impl Iterator<Item = (usize, f64)> {
        self.charges
            .iter()
            .map(move |((_, probe), time)| (*probe, *time as f64 / self.age(now).max(1) as f64))
    }

    /// The share of its time that all probes together took from the thread that paid most.
    pub fn busiest_thread_share(&self, now: Time) -> f64 {
        let mut by_thread: HashMap<u32, Time> = HashMap::default();
        self.charges
            .iter()
            .for_each(|((tid, _), time)| *by_thread.entry(*tid).or_default() += time);
        by_thread.into_values().max().unwrap_or(0) as f64 / self.age(now).max(1) as f64
    }
}
