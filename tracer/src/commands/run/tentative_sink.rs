//! Keeps a process out of the trace until it has shown that it trains.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tracer_analysis::model::{Rank, StepData};

use crate::capture::StepSink;

/// A sink that can drop everything of a rank until that rank has made a step.
pub(super) struct TentativeSink<S> {
    sink: S,
    needs_step: bool,
    /// The rank, while `sink` has not been told of it.
    withheld_rank: Option<Rank>,
    has_steps: Arc<AtomicBool>,
}

impl<S: StepSink> TentativeSink<S> {
    /// Without `needs_step`, everything is passed on from the start.
    pub fn new(sink: S, needs_step: bool) -> Self {
        Self {
            sink,
            needs_step,
            withheld_rank: None,
            has_steps: Arc::default(),
        }
    }

    /// A flag for other threads, which is set once the rank has made a step.
    pub fn has_steps_flag(&self) -> Arc<AtomicBool> {
        self.has_steps.clone()
    }
}

impl<S: StepSink> StepSink for TentativeSink<S> {
    fn introduce(&mut self, rank: &Rank) {
        if self.needs_step {
            self.withheld_rank = Some(rank.clone());
        } else {
            self.sink.introduce(rank);
        }
    }

    fn record(&mut self, step: StepData) {
        // A process that makes no steps stays in step 0 until it ends.
        if step.whole_step().is_some() || step.step > Some(0) {
            if let Some(rank) = self.withheld_rank.take() {
                self.sink.introduce(&rank);
            }
            self.has_steps.store(true, Ordering::Relaxed);
        }
        if self.withheld_rank.is_none() {
            self.sink.record(step);
        }
    }

    fn is_full(&self) -> bool {
        self.sink.is_full()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct CallLog(Vec<String>);

    impl StepSink for CallLog {
        fn introduce(&mut self, rank: &Rank) {
            self.0.push(format!("rank {}", rank.rank));
        }

        fn record(&mut self, step: StepData) {
            self.0.push(format!("step {}", step.step.unwrap()));
        }

        fn is_full(&self) -> bool {
            false
        }
    }

    fn sink_after_partial_steps(needs_step: bool, numbers: &[u64]) -> TentativeSink<CallLog> {
        let mut sink = TentativeSink::new(CallLog::default(), needs_step);
        sink.introduce(&Rank::default());
        for number in numbers {
            sink.record(StepData {
                step: Some(*number),
                partial: true,
                ..StepData::default()
            });
        }
        sink
    }

    #[test]
    fn a_process_that_never_ends_a_step_stays_out_of_the_trace() {
        let tentative = sink_after_partial_steps(true, &[0]);
        assert!(tentative.sink.0.is_empty());
        assert!(!tentative.has_steps_flag().load(Ordering::Relaxed));
    }

    #[test]
    fn a_process_enters_the_trace_once_it_is_past_step_0() {
        let tentative = sink_after_partial_steps(true, &[0, 1]);
        assert_eq!(tentative.sink.0, ["rank 0", "step 1"]);
        assert!(tentative.has_steps_flag().load(Ordering::Relaxed));
    }

    #[test]
    fn a_process_with_an_npu_needs_no_step() {
        assert_eq!(sink_after_partial_steps(false, &[0]).sink.0, ["rank 0", "step 0"]);
    }
}
