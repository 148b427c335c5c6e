//! Replays short scripts through the assembler. A line is `TIME TID WORDS`, with times in microseconds:
//!
//! | words | event |
//! |---|---|
//! | `open NAME`, `close` | a framework range |
//! | `backward`, `enqueue NAME`, `name NAME`, `sync` | an entry whose exit is not probed |
//! | `enter DEPTH NAME [ROLE]`, `return DEPTH`, `jump DEPTH` | a call |
//! | `launch ID`, `task NAME` | MSPTI's record of a launch, or the runtime's announcement |
//! | `mark ID NAME` | an mstx mark on the host |
//! | `kernel ID NAME` | a kernel of 5 us on the stream TID |

use tracer_analysis::model::event::{
    Api, Edge, Entry, Event, Exit, ExitSeen, Marker, MarkerTrack, ProbeRole, Task, Work, WorkKind,
};
use tracer_analysis::model::{Category, MICROSECOND, MILLISECOND, Name, Slice, StepData, StepRule, Time};

use super::call_tracker::CallTracker;
use super::order_pairing::name_hash;
use super::{Assembler, WindowLength, WindowSpec};

fn event(line: &str) -> Event {
    let words: Vec<&str> = line.split_whitespace().collect();
    let number = |index: usize| words[index].parse::<u64>().unwrap();
    let time = number(0) as Time * MICROSECOND;
    let tid = number(1) as u32;
    let name = |index: usize| Name::new(words[index]);
    let entry = |role, name, depth: u64, exit| {
        Event::Entry(Entry {
            frame: 1000 - depth,
            category: Category::Api,
            ..Entry::unprobed(role, name, tid, time, exit)
        })
    };
    match words[2] {
        "open" => entry(ProbeRole::RangeOpen, name(3), 0, ExitSeen::Usually),
        "close" => entry(ProbeRole::RangeClose, name(2), 0, ExitSeen::Never),
        "backward" => entry(ProbeRole::Backward, name(2), 0, ExitSeen::Never),
        "enqueue" => entry(ProbeRole::Enqueue, name(3), 0, ExitSeen::Never),
        "name" => entry(ProbeRole::NameNext, name(3), 0, ExitSeen::Never),
        "sync" => entry(ProbeRole::Drain, name(2), 0, ExitSeen::Never),
        "enter" => {
            let role = if words.get(5) == Some(&"operator") {
                ProbeRole::Operator
            } else {
                ProbeRole::Call
            };
            entry(role, name(4), number(3), ExitSeen::Usually)
        }
        "return" | "jump" => Event::Exit(Exit {
            time,
            tid,
            frame: 1000 - number(3),
            result: (words[2] == "return").then_some(0),
        }),
        "launch" => Event::Api(Api {
            is_runtime: true,
            name: "Launch".into(),
            tid,
            start: time,
            end: time + MICROSECOND,
            id: number(3),
        }),
        "task" => Event::Task(Task {
            time,
            tid,
            device: 0,
            stream: 9,
            name_hash: name_hash(words[3]),
        }),
        "mark" => Event::Marker(Marker {
            id: number(3),
            time,
            edge: Edge::Instant,
            place: MarkerTrack::Thread(tid),
            name: name(4),
            domain: "default".into(),
        }),
        "kernel" => Event::Work(Work {
            name: name(4),
            device: 0,
            stream: tid,
            start: time,
            end: time + 5 * MICROSECOND,
            id: number(3),
            kind: WorkKind::Kernel {
                kernel_type: "KERNEL_AICORE".into(),
            },
        }),
        other => panic!("unknown event {other}"),
    }
}

/// Records `steps` steps from step 1 on. Ids up to 10 are from an earlier capture.
fn replay_with(steps: u64, prepare: impl FnOnce(&mut Assembler), script: &str) -> Vec<StepData> {
    let mut assembler = Assembler::new(
        StepRule::Optimizer,
        WindowSpec {
            first_step: 1,
            length: WindowLength::Steps(steps),
        },
        0,
    );
    prepare(&mut assembler);
    assembler.device_started(0, 10);
    assembler.on_armed(0);
    assembler.count_from(0);
    for line in script.split([';', '\n']).filter(|line| !line.trim().is_empty()) {
        assembler.push(event(line));
    }
    assembler.abort(MILLISECOND);
    assembler.finish();
    std::iter::from_fn(|| assembler.take_finished()).collect()
}

/// Step 1 runs from 100 to 200, with `script` in it and `late` after it.
fn one_step_with(prepare: impl FnOnce(&mut Assembler), script: &str, late: &str) -> String {
    let script = format!(
        "90 7 open Optimizer.step; 100 7 close; 101 7 backward; {script}; 190 7 open Optimizer.step; 200 7 close; {late}"
    );
    let steps = replay_with(1, prepare, &script);
    let step = steps[0].clone().normalized();
    let us = |time| time / MICROSECOND;
    let describe = |slice: &Slice| {
        let cause = slice
            .cause
            .map(|cause| format!(" from {}", us(step.slices[cause as usize].start)));
        let flags = [
            (slice.inferred.end, " [end inferred]"),
            (slice.inferred.link, " [link inferred]"),
        ];
        let flags: String = flags
            .into_iter()
            .filter_map(|(is_set, flag)| is_set.then_some(flag))
            .collect();
        format!(
            "{}..{} {}{}{flags}",
            us(slice.start),
            us(slice.end),
            slice.name,
            cause.unwrap_or_default()
        )
    };
    let shown = step
        .slices
        .iter()
        .filter(|slice| !["backward", "Optimizer.step"].contains(&&*slice.name));
    shown.map(describe).collect::<Vec<_>>().join("; ")
}

fn one_step(script: &str, late: &str) -> String {
    one_step_with(|_| {}, script, late)
}

/// The end of each of two steps in microseconds, and whether the step is partial.
fn step_ends(script: &str) -> Vec<(Time, bool)> {
    replay_with(2, |_| {}, script)
        .iter()
        .map(|step| (step.end / MICROSECOND, step.partial))
        .collect()
}

#[test]
fn chained_nested_and_accumulating_optimizers_make_one_step() {
    let step = |at: u64| {
        let edges = [
            "backward",
            "backward",
            "open Optimizer.step#A",
            "open Optimizer.step#A",
            "close",
            "close",
            "open Optimizer.step#B",
            "close",
        ];
        edges
            .iter()
            .zip(at + 1..)
            .map(|(edge, time)| format!("{time} 7 {edge};"))
            .collect::<String>()
    };
    assert_eq!(
        step_ends(&[step(0), step(10), step(20), step(30)].concat()),
        [(18, false), (28, false)]
    );
}

#[test]
fn optimizers_do_not_take_turns_because_the_probes_came_between_them() {
    let take_turns = |script: &str| {
        let window = WindowSpec {
            first_step: 1,
            length: WindowLength::Steps(2),
        };
        let mut assembler = Assembler::new(StepRule::Optimizer, window, 0);
        assembler.expect_optimizers(2);
        for line in script.split(';') {
            assembler.push(event(line));
        }
        assembler.needs_steps_from_python()
    };
    let start = "1 7 open Optimizer.step#B; 2 7 close; 3 7 backward; 4 7 open Optimizer.step#A; 5 7 close";

    assert!(take_turns(&format!("{start}; 8 7 backward")));
    assert!(!take_turns(&format!(
        "{start}; 6 7 open Optimizer.step#B; 7 7 close; 8 7 backward"
    )));
}

#[test]
fn a_window_that_is_cut_short_keeps_the_part_of_its_last_step() {
    let script =
        "1 7 close; 2 7 open Optimizer.step; 3 7 close; 4 7 backward; 5 7 open Optimizer.step; 6 7 close";
    assert_eq!(step_ends(script), [(6, false), (1000, true)]);
}

#[test]
fn a_kernel_belongs_to_the_step_that_launched_it_however_late_it_runs() {
    let late = "95 7 launch 11; 150 9 kernel 11 before; 150 7 launch 12; 900 9 kernel 12 ours; 201 7 launch 13; 910 9 kernel 13 after";
    assert_eq!(one_step("", late), "150..151 Launch; 900..905 ours from 150");
}

#[test]
fn a_repeated_id_launches_nothing_and_a_skipped_one_goes_to_the_next_launch() {
    let late = "120 7 launch 11; 110 7 launch 11; 130 7 launch 13; 140 9 kernel 11 a; 150 9 kernel 12 b; 160 9 kernel 13 c";
    let expected = "110..111 Launch; 130..131 Launch; 140..145 a from 110; 150..155 b from 130 [link inferred]; 160..165 c from 130";
    assert_eq!(one_step("", late), expected);
}

#[test]
fn a_kernel_that_goes_ahead_of_the_next_steps_first_is_that_steps() {
    let late =
        "150 7 launch 11; 900 9 kernel 11 ours; 201 7 launch 13; 210 6 kernel 12 ahead; 220 6 kernel 13 next";
    assert_eq!(one_step("", late), "150..151 Launch; 900..905 ours from 150");
}

#[test]
fn a_launch_with_no_kernel_is_missing_data() {
    assert_eq!(
        one_step("", "110 7 launch 11"),
        "110..111 no device record for 1 launch: missing data, not idle time; 110..111 Launch"
    );
}

#[test]
fn a_kernel_with_an_earlier_captures_id_loses_its_name_and_finds_its_launch() {
    let late = "110 7 launch 11; 111 7 launch 12; 140 9 kernel 11 a; 150 9 kernel 3 stale";
    assert!(one_step("", late).ends_with("150..155 (unidentified kernel) from 111 [link inferred]"));
}

#[test]
fn an_operator_that_the_queue_runs_after_the_step_is_still_that_steps() {
    let late = "209 8 name Mm; 210 8 enter 1 op operator; 220 8 return 1; 212 8 launch 11; 230 9 kernel 11 k";
    let expected = "105..105 sync; 180..180 Mm; 210..220 Mm from 180; 212..213 Launch; 230..235 k from 212";
    assert_eq!(one_step("105 7 sync; 180 7 enqueue Mm", late), expected);
}

#[test]
fn a_marker_that_the_queue_makes_before_the_steps_last_launch_is_that_steps() {
    let late = "203 8 mark 1 queued; 204 7 mark 2 of_next_step; 209 8 name Mm; 210 8 enter 1 op operator
                220 8 return 1; 212 8 launch 11; 225 8 mark 3 after_last_launch; 230 9 kernel 11 k";
    let expected = "105..105 sync; 180..180 Mm; 203..203 queued; 210..220 Mm from 180; 212..213 Launch; \
                    230..235 k from 212";
    assert_eq!(one_step("105 7 sync; 180 7 enqueue Mm", late), expected);
}

#[test]
fn operators_that_ran_just_before_calibration_ended_keep_their_launches() {
    let mut calls = CallTracker::new(StepRule::Optimizer);
    for line in [
        "110 7 enqueue Mm",
        "119 8 name Mm",
        "120 8 enter 1 op operator",
        "130 8 return 1",
    ] {
        match event(line) {
            Event::Entry(entry) => calls.enter(entry),
            Event::Exit(exit) => calls.exit(exit),
            _ => unreachable!(),
        }
    }
    calls.end_calibration(100 * MICROSECOND);
    assert_eq!(
        calls
            .enclosing_call(8, 125 * MICROSECOND)
            .and_then(|call| call.enqueued),
        Some(110 * MICROSECOND)
    );
}

#[test]
fn a_task_with_no_name_skips_operators_that_no_probe_sees_run() {
    let script = "105 7 sync; 110 7 enqueue triton_add; 111 7 enqueue aclnnRms; 120 8 enter 1 op operator; 130 8 return 1";
    assert!(one_step(script, "").ends_with("120..130 aclnnRms from 111 [link inferred]"));
}

#[test]
fn a_match_in_the_queue_is_inferred_until_the_queue_has_been_seen_empty() {
    let script = "110 7 enqueue Mm; 119 8 name Mm; 120 8 enter 1 op operator; 130 8 return 1";
    assert_eq!(
        one_step(script, ""),
        "110..110 Mm; 120..130 Mm from 110 [link inferred]"
    );
}

#[test]
fn calls_that_an_exception_passed_end_when_their_thread_is_next_seen() {
    let script = "110 8 enter 1 outer; 111 8 enter 2 thrower; 120 8 return 1; 130 8 enter 1 again; 140 8 enter 1 next; 150 8 return 1";
    assert_eq!(
        one_step(script, ""),
        "110..120 outer; 111..120 thrower [end inferred]; 130..140 again [end inferred]; 140..150 next"
    );
}

#[test]
fn a_tail_call_ends_where_its_target_returns_if_that_is_seen() {
    let script = "110 8 enter 1 seen; 111 8 jump 1; 120 8 return 1; 130 8 enter 1 unseen; 131 8 jump 1";
    assert_eq!(
        one_step(script, ""),
        "110..120 seen; 130..131 unseen [end inferred]"
    );
}

#[test]
fn pairing_by_order_recovers_from_a_lost_kernel() {
    let text = one_step_with(
        Assembler::pair_by_order,
        "110 7 task a; 111 7 task b; 112 7 task c",
        "140 9 kernel 0 a; 160 9 kernel 0 c",
    );
    assert!(text.contains("111..111 no device record for 1 launch"), "{text}");
    assert!(
        text.ends_with("140..145 a from 110 [link inferred]; 160..165 c from 112 [link inferred]"),
        "{text}"
    );
}

/// The start and the end of the first two steps of a script, in microseconds.
fn two_steps_of(script: &str) -> Vec<[Time; 2]> {
    let steps = replay_with(2, |_| {}, script);
    let bounds = |step: &StepData| [step.start, step.end].map(|time| time / MICROSECOND);
    steps.iter().map(bounds).collect()
}

#[test]
fn gradients_that_are_thrown_away_before_the_first_optimizer_is_seen_end_no_step() {
    let step = |n: u32| {
        format!(
            "{n}10 7 backward; {n}20 7 open Optimizer.zero_grad#SGD; {n}30 7 close;
             {n}40 7 backward; {n}80 7 open Optimizer.step#SGD; {n}90 7 close;"
        )
    };
    assert_eq!(
        two_steps_of(&[1, 2, 3].map(step).concat()),
        [[190, 290], [290, 390]]
    );
}

#[test]
fn without_an_optimizer_range_the_first_zero_grad_ends_a_step_too() {
    let step = |n: u32| format!("{n}10 7 backward; {n}20 7 open Optimizer.zero_grad#SGD; {n}30 7 close;");
    assert_eq!(
        two_steps_of(&[1, 2, 3].map(step).concat()),
        [[130, 230], [230, 330]]
    );
}
