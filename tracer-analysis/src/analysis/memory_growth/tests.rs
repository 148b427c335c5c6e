//! Simulated jobs, drawn from seeds. `MEMORY_SEEDS=500` runs more of them.

use super::{LimitId, MemoryLedger, Reading};
use crate::model::SECOND;
use crate::model::metrics::{MemoryGrowth, MemoryKind};

const GIB: f64 = (1_u64 << 30) as f64;
/// The size of the device, and the limit of the control group.
const TOTAL: f64 = 64.0 * GIB;
/// What a job uses between its steps, before anything grows.
const BASE: f64 = 16.0 * GIB;
/// A healthy job uses at most this much more.
const ROOM: f64 = 40.0 * GIB;
const HOUR: f64 = 3600.0;

/// The bytes that are added to a rank's memory at a time in seconds. The job has also run before time 0.
type Shape = Box<dyn Fn(f64) -> f64>;

/// SplitMix64.
struct Random(u64);

impl Random {
    fn between(&mut self, low: f64, high: f64) -> f64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        low + (high - low) * ((mixed ^ mixed >> 31) as f64 / u64::MAX as f64)
    }

    /// Each order of magnitude is equally likely.
    fn scale(&mut self, low: f64, high: f64) -> f64 {
        self.between(low.ln(), high.ln()).exp()
    }
}

struct Job {
    kind: MemoryKind,
    /// One for each rank. All ranks share one control group.
    shapes: Vec<Shape>,
    seconds: f64,
    /// The most that the shapes added before time 0.
    earlier_peak: f64,
    /// No step ends in these seconds.
    pause: std::ops::Range<f64>,
    knows_device: bool,
}

struct Alarm {
    second: f64,
    rank: u64,
    growth: MemoryGrowth,
}

impl Job {
    fn new(kind: MemoryKind, seconds: f64, shape: impl Fn(f64) -> f64 + 'static) -> Self {
        Self {
            kind,
            shapes: vec![Box::new(shape)],
            seconds,
            earlier_peak: 0.0,
            pause: 0.0..0.0,
            knows_device: true,
        }
    }

    /// Runs until the job's end, or until its memory is full. Each step adds memory and frees it again.
    fn run(&self, random: &mut Random) -> (Vec<Alarm>, MemoryLedger) {
        let step_seconds = random.scale(0.2, 5.0);
        let within_step = random.scale(0.01, 8.0) * GIB / self.shapes.len() as f64;
        let noise = random.scale(0.001, 0.03) * GIB;
        let mut ledger = MemoryLedger::default();
        let mut alarms = Vec::new();
        let mut peaks =
            vec![BASE / self.shapes.len() as f64 + within_step + self.earlier_peak; self.shapes.len()];
        let mut second = 0.0;
        let mut next_step_end = 0.0;
        let mut next_assessment = 0.0;
        while second < self.seconds {
            let time = (second * SECOND as f64) as i64;
            let is_active = random.between(0.0, 1.0) < 0.6;
            let share_of_step = if is_active { random.between(0.0, 1.0) } else { 0.0 };
            let mut sum = 0.0;
            for (rank, shape) in self.shapes.iter().enumerate() {
                let floor = BASE / self.shapes.len() as f64 + shape(second) + random.between(0.0, noise);
                let used = floor + share_of_step * within_step;
                peaks[rank] = peaks[rank].max(floor + within_step);
                sum += used;
                for reading in self.readings(used as u64, peaks[rank] as u64) {
                    ledger.add(rank as u64, time, reading);
                }
            }
            if sum > TOTAL {
                break;
            }
            let has_step_ended = second >= next_step_end && !self.pause.contains(&second);
            for rank in 0..self.shapes.len() as u64 {
                if !matches!(self.kind, MemoryKind::Tensors | MemoryKind::Device) {
                    let id = LimitId::ControlGroup("job".into());
                    let (used, total) = (sum as u64, TOTAL as u64);
                    ledger.add(rank, time, Reading::Limit { id, used, total });
                }
                if has_step_ended {
                    ledger.on_step_ended(rank);
                }
            }
            if has_step_ended {
                next_step_end = second + step_seconds;
            }
            if second >= next_assessment {
                next_assessment = second + (second / 100.0).max(2.0);
                let new = ledger.assess(time).into_iter();
                alarms.extend(new.map(|(rank, growth)| Alarm { second, rank, growth }));
            }
            second += random.between(0.3, 0.7);
        }
        (alarms, ledger)
    }

    fn readings(&self, used: u64, peak: u64) -> Vec<Reading> {
        let total = TOTAL as u64;
        match self.kind {
            MemoryKind::Tensors => {
                // The cache follows the peak in stairs, and never shrinks.
                let reserved = peak.next_multiple_of(1 << 29);
                let allocated = used;
                let mut readings = vec![Reading::Allocator {
                    allocated,
                    reserved,
                    peak,
                }];
                readings.extend(self.knows_device.then_some(Reading::Device {
                    used: reserved,
                    total,
                }));
                readings
            }
            MemoryKind::Device => vec![Reading::Device { used, total }],
            MemoryKind::Host => vec![Reading::Process { used, peak }],
            MemoryKind::Workers => vec![Reading::Workers {
                used,
                peak: Some(peak),
            }],
            MemoryKind::Shared => Vec::new(),
        }
    }
}

/// Each seed with a kind of memory, taken in turn.
fn cases(kinds: &[MemoryKind]) -> impl Iterator<Item = (u64, MemoryKind, Random)> {
    let count = std::env::var("MEMORY_SEEDS").map_or(5, |count| count.parse().unwrap());
    (0..count)
        .zip(kinds.iter().cycle())
        .map(|(seed, kind)| (seed, *kind, Random(seed << 32)))
}

const OWN_KINDS: [MemoryKind; 3] = [MemoryKind::Tensors, MemoryKind::Host, MemoryKind::Workers];
const ALL_KINDS: [MemoryKind; 5] = [
    MemoryKind::Tensors,
    MemoryKind::Host,
    MemoryKind::Workers,
    MemoryKind::Device,
    MemoryKind::Shared,
];

#[track_caller]
fn assert_silent(make_job: impl Fn(MemoryKind, &mut Random) -> Job) {
    let mut false_alarms = Vec::new();
    for (seed, kind, mut random) in cases(&ALL_KINDS) {
        let (alarms, _) = make_job(kind, &mut random).run(&mut random);
        let describe = |alarm: &Alarm| format!("seed {seed} at {:.0} s: {}", alarm.second, alarm.growth.text);
        false_alarms.extend(alarms.first().map(describe));
    }
    assert!(false_alarms.is_empty(), "{false_alarms:#?}");
}

/// `make_job` gets the rate at which the job must leak, and the seconds in which that fills the room.
#[track_caller]
fn assert_found(
    kinds: &[MemoryKind],
    latest_share: f64,
    make_job: impl Fn(MemoryKind, f64, f64, &mut Random) -> Job,
) {
    let mut faults = Vec::new();
    for (seed, kind, mut random) in cases(kinds) {
        let lifetime = random.scale(0.5 * HOUR, 3.0 * HOUR);
        let rate = ROOM / lifetime;
        let job = Job {
            seconds: latest_share * lifetime,
            ..make_job(kind, rate, lifetime, &mut random)
        };
        let (alarms, ledger) = job.run(&mut random);
        let is_right = |growth: &MemoryGrowth, second: f64| {
            // The job dies when its peak meets the limit, which is up to 8 GiB later than the room's end.
            let left = growth.seconds_left.unwrap();
            growth.kind == kind
                && (0.75..1.33).contains(&(growth.bytes_per_second / rate))
                && (0.65 * (lifetime - second)..1.33 * (1.2 * lifetime - second)).contains(&left)
        };
        let last = ledger.memory_of(0).growth;
        // The first tooth of a saw can be reported with its own rate, and noise can hide a trend for a while.
        let is_found = matches!(&last[..], [growth] if is_right(growth, job.seconds));
        if !is_found || alarms.len() > 2 {
            let texts: Vec<_> = alarms
                .iter()
                .map(|alarm| (alarm.second as u64, &alarm.growth.text))
                .collect();
            faults.push(format!(
                "seed {seed}, full in {lifetime:.0} s: {texts:?}, and at the end {last:?}"
            ));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

fn saw(height: f64, period: f64, phase: f64) -> impl Fn(f64) -> f64 {
    move |second| height * (second / period + phase).fract()
}

#[test]
fn a_warm_up_that_levels_off_is_silent() {
    assert_silent(|kind, random| {
        let height = random.scale(0.1, 3.0) * GIB;
        let seconds = random.scale(5.0, 1200.0);
        Job::new(kind, HOUR, move |second| {
            height * (1.0 - (-second / seconds).exp())
        })
    });
    assert_silent(|kind, random| {
        let height = random.scale(0.05, 0.7) * GIB;
        let seconds = random.scale(5.0, 1200.0);
        Job::new(kind, HOUR, move |second| height * (second / seconds).min(1.0))
    });
}

#[test]
fn a_fast_start_is_silent_whatever_its_size() {
    assert_silent(|kind, random| {
        let height = random.between(0.1, 1.0) * ROOM;
        let seconds = random.between(1.0, 15.0);
        Job::new(kind, 600.0, move |second| height * (second / seconds).min(1.0))
    });
}

#[test]
fn stairs_that_become_rarer_are_silent() {
    assert_silent(|kind, random| {
        let height = random.scale(0.05, 2.0) * GIB;
        let first = random.scale(1.0, 60.0);
        Job::new(kind, HOUR, move |second| {
            height * (1.0 + second / first).log2().floor()
        })
    });
}

#[test]
fn a_few_jumps_are_silent_even_on_a_slow_drift() {
    assert_silent(|kind, random| {
        let jumps = [(); 4].map(|()| (random.between(0.0, HOUR), random.scale(0.1, 9.0) * GIB));
        let drift = random.scale(0.001, 0.1) * GIB / HOUR;
        Job::new(kind, HOUR, move |second| {
            let past = jumps.iter().filter(|(time, _)| *time < second);
            drift * second + past.map(|(_, height)| height).sum::<f64>()
        })
    });
}

#[test]
fn a_rise_during_loading_or_the_first_evaluation_is_silent() {
    assert_silent(|kind, random| {
        let start = random.between(-300.0, 600.0).max(0.0);
        let length = random.between(30.0, 900.0);
        let height = random.between(0.1, 0.9) * ROOM;
        Job {
            pause: start..start + length,
            ..Job::new(kind, HOUR, move |second| {
                height * ((second - start) / length).clamp(0.0, 1.0)
            })
        }
    });
}

#[test]
fn a_saw_of_any_period_is_silent_in_a_job_that_has_run_for_a_while() {
    assert_silent(|kind, random| {
        let height = random.scale(0.1, 18.0) * GIB;
        let shape = saw(height, random.scale(3.0, 2.0 * HOUR), random.between(0.0, 1.0));
        Job {
            earlier_peak: height,
            ..Job::new(kind, 3.0 * HOUR, shape)
        }
    });
}

#[test]
fn a_saw_is_silent_from_the_jobs_start_if_its_teeth_are_short_or_low() {
    assert_silent(|kind, random| {
        let shape = saw(random.between(0.1, 0.9) * ROOM, random.between(2.0, 18.0), 0.0);
        Job::new(kind, HOUR, shape)
    });
    assert_silent(|kind, random| {
        let shape = saw(random.scale(0.05, 0.7) * GIB, random.scale(20.0, HOUR), 0.0);
        Job::new(kind, 2.0 * HOUR, shape)
    });
}

#[test]
fn a_high_first_tooth_is_reported_once_and_withdrawn() {
    let job = Job::new(MemoryKind::Tensors, 2.0 * HOUR, saw(30.0 * GIB, 600.0, 0.0));
    let (alarms, ledger) = job.run(&mut Random(1));

    assert_eq!(alarms.len(), 1);
    assert!(ledger.memory_of(0).growth.is_empty());
}

#[test]
fn a_leak_is_reported_early_with_its_rate_and_the_time_left() {
    assert_found(&OWN_KINDS, 0.2, |kind, rate, _, _| {
        Job::new(kind, 0.0, move |second| rate * second)
    });
}

#[test]
fn a_leak_is_found_under_a_saw_and_in_stairs() {
    assert_found(&OWN_KINDS, 0.6, |kind, rate, lifetime, random| {
        let height = random.scale(0.5, 6.0) * GIB;
        let teeth = saw(
            height,
            random.between(0.002, 0.02) * lifetime,
            random.between(0.0, 1.0),
        );
        Job {
            earlier_peak: height,
            ..Job::new(kind, 0.0, move |second| rate * second + teeth(second))
        }
    });
    assert_found(&OWN_KINDS, 0.6, |kind, rate, lifetime, random| {
        let period = random.between(0.002, 0.02) * lifetime;
        Job::new(kind, 0.0, move |second| rate * period * (second / period).floor())
    });
}

#[test]
fn a_leak_that_sets_no_records_is_reported_before_the_end() {
    assert_found(&ALL_KINDS, 0.85, |kind, rate, _, _| Job {
        earlier_peak: ROOM,
        ..Job::new(kind, 0.0, move |second| rate * second)
    });
}

#[test]
fn a_leak_is_reported_before_the_end_in_a_job_that_once_used_far_more() {
    assert_found(&OWN_KINDS, 0.95, |kind, rate, _, random| {
        let height = random.between(0.1, 0.6) * ROOM;
        Job::new(
            kind,
            0.0,
            move |second| if second < 30.0 { height } else { rate * second },
        )
    });
}

#[test]
fn ranks_that_share_a_limit_use_it_up_together_and_only_those_that_leak_are_named() {
    let rate = ROOM / HOUR / 3.0;
    let leak = |rate: f64| -> Shape { Box::new(move |second| rate * second) };
    let job = Job {
        shapes: vec![leak(rate), leak(0.0), leak(rate), leak(rate / 20.0), leak(rate)],
        ..Job::new(MemoryKind::Host, HOUR / 2.0, |_| 0.0)
    };
    let (alarms, ledger) = job.run(&mut Random(2));

    let mut named: Vec<u64> = alarms.iter().map(|alarm| alarm.rank).collect();
    named.sort_unstable();
    assert_eq!(named, [0, 2, 4]);
    let growth = &ledger.memory_of(2).growth[0];
    assert!(
        (0.45..0.7).contains(&(growth.seconds_left.unwrap() / HOUR)),
        "{}",
        growth.text
    );
    assert!(
        growth
            .text
            .contains("a minute for all processes, the cgroup's 64.00 GiB are full in")
    );
}

#[test]
fn without_the_devices_size_a_leak_is_reported_with_no_time_left() {
    let job = Job {
        knows_device: false,
        ..Job::new(MemoryKind::Tensors, 600.0, |second| second * GIB / 60.0)
    };
    let (alarms, _) = job.run(&mut Random(3));

    assert_eq!(alarms[0].growth.seconds_left, None);
    assert!(alarms[0].growth.text.contains("the time left is not known"));
}

#[test]
fn a_job_without_steps_is_judged_after_a_quarter_of_an_hour() {
    let job = Job {
        pause: 0.0..HOUR,
        ..Job::new(MemoryKind::Host, HOUR / 2.0, |second| second * ROOM / HOUR)
    };
    let (alarms, _) = job.run(&mut Random(4));

    assert!((900.0..1500.0).contains(&alarms[0].second));
}
