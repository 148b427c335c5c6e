//! What the probes cost the job: the cost of one hit on this machine, times the hits.
//!
//! The kernel emulates a few instructions inside the probe's trap, and single-steps any other with a second trap.
//! The two costs differ twofold on bare metal and tenfold in some virtual machines, so both are measured.
//! They are the costs for a thread that runs alone; `contention` estimates what other threads add.

use std::time::Instant;

use foldhash::HashMap;
use tracer_analysis::model::Time;

/// What recording a hit adds to the trap, which the trial does not measure.
const RECORDING_TIME: Time = 200;
const TRIAL_ROUNDS: usize = 8;
const CALLS_PER_ROUND: u32 = 8;

/// The time that one hit takes, on each of the two kinds of instruction.
#[derive(Clone, Copy, Debug, Default)]
pub struct HitCosts {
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

impl HitCosts {
    /// To be called while the trial functions are probed. The quickest of several rounds was disturbed least.
    pub fn measure() -> Self {
        let [emulated, stepped] = TRIAL_FUNCTIONS.map(|function| {
            let rounds = (0..TRIAL_ROUNDS).map(|_| time_per_call(function));
            rounds.min().unwrap_or(0) + RECORDING_TIME
        });
        Self { emulated, stepped }
    }
}

fn time_per_call(function: extern "C" fn()) -> Time {
    let started = Instant::now();
    for _ in 0..CALLS_PER_ROUND {
        std::hint::black_box(function)();
    }
    (started.elapsed() / CALLS_PER_ROUND).as_nanos() as Time
}

/// The time that probes have taken from each thread since some moment.
#[derive(Default)]
pub struct ProbeCosts {
    since: Time,
    pub hits: u64,
    /// By thread and probe.
    charges: HashMap<(u32, usize), Time>,
}

impl ProbeCosts {
    pub fn starting(since: Time) -> Self {
        Self {
            since,
            ..Self::default()
        }
    }

    pub fn charge(&mut self, tid: u32, probe: usize, cost: Time) {
        self.hits += 1;
        *self.charges.entry((tid, probe)).or_default() += cost;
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
        for ((tid, _), time) in &self.charges {
            *by_thread.entry(*tid).or_default() += time;
        }
        by_thread.into_values().max().unwrap_or(0) as f64 / self.age(now).max(1) as f64
    }
}
