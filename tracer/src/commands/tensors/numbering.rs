//! One number for each step on all ranks, though each counts from its own attach.

use crate::sources::bridge::TensorStep;

/// What to add to each rank's own numbers, and whose count that gives. `None` until the ends so far can tell.
/// Each rank has its first ends, in order.
pub fn offsets(ends: &[Vec<&TensorStep>]) -> Option<(Vec<i64>, Option<String>)> {
    let firsts: Vec<&TensorStep> = ends.iter().map(|it| it.first().copied()).collect::<Option<_>>()?;
    // The first end may have been that of one optimizer of several, which has no count.
    let counted = |ends: &Vec<&TensorStep>| {
        ends.iter().take(2).find_map(|it| {
            it.count
                .clone()
                .map(|(count, whose)| (count as i64 - 1 - it.step as i64, whose))
        })
    };
    if let Some(by_job) = ends.iter().map(counted).collect::<Option<Vec<_>>>() {
        return Some((
            by_job.iter().map(|it| it.0).collect(),
            Some(by_job.first()?.1.clone()),
        ));
    } else if ends.iter().any(|it| it.len() < 2) {
        return None;
    } else if ends.len() == 1 {
        return Some((vec![0], None));
    }
    // The group of all ranks has issued as many collectives on each at a step's end. If it issues none, time must do.
    let second = ends.iter().map(|it| it.get(1)).collect::<Option<Vec<_>>>()?[0];
    let has_sequences = firsts.iter().all(|it| it.sequence.is_some()) && second.sequence > firsts[0].sequence;
    let mark = |it: &TensorStep| if has_sequences { it.sequence.unwrap_or(0) } else { it.time } as f64;
    let (step, last) = (
        (mark(second) - mark(firsts[0])).max(1.0),
        firsts.iter().map(|it| mark(it)).fold(0.0, f64::max),
    );
    Some((
        firsts
            .iter()
            .map(|it| ((mark(it) - last) / step).round() as i64)
            .collect(),
        None,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_with_no_count_go_by_their_collectives_from_the_step_in_which_the_last_joined() {
        let end = |step, sequence| TensorStep {
            step,
            time: 0,
            has_ended: true,
            count: None,
            sequence: Some(sequence),
            stage: None,
            world: 2,
            sheet: None,
        };
        let ends = [[end(0, 40), end(1, 44)], [end(0, 48), end(1, 52)]];
        assert_eq!(offsets(&[vec![&ends[0][0]], ends[1].iter().collect()]), None);
        assert_eq!(
            offsets(&ends.each_ref().map(|it| it.iter().collect())),
            Some((vec![-2, 0], None))
        );
    }
}
