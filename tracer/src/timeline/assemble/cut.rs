//! Finds where a step ends in the order of its launches, when a queue thread makes them.
//!
//! torch_npu's queue thread can still be launching a step's last kernels after the optimizer has returned. Without
//! a probe on every enqueue, time alone would put those in the next step. But a launch never comes before its
//! enqueue, so the launches before any step's end are surely that step's, and training repeats itself. So if the
//! kernels that closed another step are found a little further on, the step really ends there.

/// A launch, reduced to the names of its kernels.
pub type Fingerprint = u64;

/// How many launches must agree.
pub const TAIL: usize = 24;

/// How many of the launches from `cut` on still belong to the step that ends there, at most `limit`.
/// Each of `tails` is the launches before the end of some other step.
pub fn overhang(launches: &[Fingerprint], cut: usize, limit: usize, tails: &[Vec<Fingerprint>]) -> usize {
    let distance = |tail: &Vec<Fingerprint>| {
        let ends_at = |end: usize| launches.get(..end).is_some_and(|before| before.ends_with(tail));
        // A match that lies nearer behind us means that the other step lagged more than this one.
        let nearest =
            (0..=limit).find(|&by| ends_at(cut + by) || cut.checked_sub(by).is_some_and(ends_at))?;
        ends_at(cut + nearest).then_some(nearest)
    };
    tails.iter().filter(|tail| !tail.is_empty()).filter_map(distance).max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn three_steps() -> Vec<Fingerprint> {
        (0..300).map(|launch| launch % 100).collect()
    }

    fn tail_before(end: usize) -> Vec<Fingerprint> {
        three_steps()[end - TAIL..end].to_vec()
    }

    #[test]
    fn a_lagging_end_moves_to_where_another_step_ended() {
        assert_eq!(overhang(&three_steps(), 193, 33, &[tail_before(100)]), 7);
    }

    #[test]
    fn the_step_that_lagged_least_decides() {
        assert_eq!(overhang(&three_steps(), 190, 33, &[tail_before(95), tail_before(299)]), 9);
    }

    #[test]
    fn a_step_that_lagged_more_moves_nothing() {
        assert_eq!(overhang(&three_steps(), 200, 99, &[tail_before(90)]), 0);
    }

    #[test]
    fn a_job_that_does_not_repeat_itself_is_cut_by_time() {
        let launches: Vec<Fingerprint> = (0..300).collect();
        assert_eq!(overhang(&launches, 193, 33, &[launches[76..100].to_vec()]), 0);
    }
}
