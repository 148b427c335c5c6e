//! Scans the job's processes for trainers that do not come to the gate.
//!
//! There are two kinds: a process that opened its NPU in a way that the gate does not see, and PyTorch with no NPU.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use crate::os::ProcessTree;
use crate::target::{Trainer, discovery};

const SCAN_INTERVAL: Duration = Duration::from_millis(100);
/// Once a trainer with an NPU is known, trainers that avoid the gate are unlikely, and scans are rare.
const RARE_SCAN_INTERVAL: Duration = Duration::from_secs(2);
/// The interval is at least this many times as long as a scan takes, which limits the load on a busy host.
const MIN_INTERVAL_IN_SCANS: u32 = 20;
/// A process opens its device a moment before it comes to the gate. It is given this long to come.
const GATE_TIMEOUT: Duration = Duration::from_secs(2);
/// One scan misses a process that is forked while `/proc` is read, and also its parent, if that exits at once.
const MIN_EMPTY_SCANS: u32 = 2;

/// What is remembered from one scan of the job's processes to the next.
#[derive(Default)]
pub(super) struct Scanner {
    /// The pids of the trainers that have an NPU and have been dealt with, whether or not they are traced.
    known: HashSet<u32>,
    /// When each process was first seen with an NPU while it had not come to the gate.
    first_seen: HashMap<u32, Instant>,
    next_scan: Option<Instant>,
    /// How many scans in a row, since the command ended, found nothing that it left running.
    empty_scans: u32,
}

impl Scanner {
    /// Keeps scans from returning a process that has come to the gate, or its children.
    pub fn add_known(&mut self, pid: u32) {
        self.known.insert(pid);
    }

    /// Whether the command has ended, and has left no process running.
    pub fn has_no_processes(&self) -> bool {
        self.empty_scans >= MIN_EMPTY_SCANS
    }

    /// Returns the trainers under `root` that will not come to the gate, or none if no scan is due.
    ///
    /// One with an NPU is returned once. One without is returned by every scan.
    pub fn scan(&mut self, root: u32, has_command_ended: bool) -> Vec<Trainer> {
        let now = Instant::now();
        if self.next_scan.is_some_and(|next_scan| now < next_scan) {
            return Vec::new();
        }
        let tree = ProcessTree::read();
        self.count_empty_scans(has_command_ended && !has_job_processes(&tree, root));

        let is_known = |pid| {
            self.known.contains(&pid) || tree.ancestors(pid).any(|ancestor| self.known.contains(&ancestor))
        };
        let mut trainers = discovery::new_trainers_under(&tree, root, is_known);
        trainers.retain(|trainer| {
            if trainer.has_device {
                self.has_missed_gate(trainer.rank.pid, now)
            } else {
                discovery::is_without_npu(trainer)
            }
        });
        self.next_scan = Some(now + self.interval_after(now.elapsed()));
        trainers
    }

    fn count_empty_scans(&mut self, is_empty: bool) {
        self.empty_scans = if is_empty { self.empty_scans + 1 } else { 0 };
    }

    /// Notes that a process has an NPU. Once it has had its time to come to the gate, it becomes known.
    fn has_missed_gate(&mut self, pid: u32, now: Instant) -> bool {
        let first_seen = *self.first_seen.entry(pid).or_insert(now);
        let has_missed = now - first_seen > GATE_TIMEOUT;
        if has_missed {
            self.known.insert(pid);
        }
        has_missed
    }

    fn interval_after(&self, scan_time: Duration) -> Duration {
        let usual = if self.known.is_empty() {
            SCAN_INTERVAL
        } else {
            RARE_SCAN_INTERVAL
        };
        usual.max(MIN_INTERVAL_IN_SCANS * scan_time)
    }
}

/// Whether anything runs under `root`, other than the tracer and its children.
fn has_job_processes(tree: &ProcessTree, root: u32) -> bool {
    let tracer = std::process::id();
    tree.processes()
        .any(|(pid, _)| tree.is_under(pid, root) && pid != tracer && !tree.is_under(pid, tracer))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_with_an_npu_has_two_seconds_to_come_to_the_gate() {
        let start = Instant::now();
        let mut scanner = Scanner::default();
        assert!(!scanner.has_missed_gate(7, start));
        assert!(!scanner.has_missed_gate(7, start + GATE_TIMEOUT));
        assert!(!scanner.has_missed_gate(8, start + 2 * GATE_TIMEOUT));
        assert!(scanner.has_missed_gate(7, start + 2 * GATE_TIMEOUT));
        assert_eq!(scanner.known, HashSet::from([7]));
    }

    #[test]
    fn one_empty_scan_does_not_prove_that_the_job_is_gone() {
        let mut scanner = Scanner::default();
        let answers = [true, false, true, true].map(|is_empty| {
            scanner.count_empty_scans(is_empty);
            scanner.has_no_processes()
        });
        assert_eq!(answers, [false, false, false, true]);
    }

    #[test]
    fn scans_are_rarer_on_a_busy_host_and_once_a_trainer_is_known() {
        let mut scanner = Scanner::default();
        assert_eq!(scanner.interval_after(Duration::from_millis(1)), SCAN_INTERVAL);
        assert_eq!(
            scanner.interval_after(Duration::from_millis(50)),
            Duration::from_secs(1)
        );
        scanner.add_known(7);
        assert_eq!(
            scanner.interval_after(Duration::from_millis(1)),
            RARE_SCAN_INTERVAL
        );
    }
}
