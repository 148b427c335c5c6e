//! Commands on many hosts, whose workers are scripts in memory.

use std::sync::mpsc::Receiver;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracer_analysis::model::snapshot::{JobSnapshot, RankSnapshot, ThreadSnapshot};
use tracer_analysis::model::{NoticeKind, SECOND};

use super::hang;
use super::job::{self, JobFilter};
use crate::hosts::testing::{self, Script};
use crate::hosts::{HostEvent, Hosts};
use crate::os::Clock;
use crate::sources::bridge::{PythonEvent, TensorStep};
use crate::target::Scope;
use crate::worker::hang::Threads;
use crate::worker::tensors::{SampleTensors, TensorEvent};
use crate::worker::{ForRank, NoCommand, Replies, Request};

fn answers_snapshots(index: usize) -> Script {
    let rank = testing::trainer(index).rank;
    let rank = RankSnapshot {
        rank,
        threads: vec![ThreadSnapshot::default()],
        ..RankSnapshot::default()
    };
    Script::replying(&[JobSnapshot {
        ranks: vec![rank],
        ..JobSnapshot::default()
    }])
}

fn threads_named(name: &str) -> usize {
    let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("comm")).ok());
    names.filter(|own| own.trim() == name).count()
}

#[test]
fn a_thousand_hosts_are_one_job_and_share_one_thread() {
    let hosts = testing::hosts((0..1000).map(answers_snapshots).collect());
    let found = job::find(hosts, &JobFilter::default()).unwrap();

    let snapshot = hang::snapshot(&found.hosts, found.one_job().unwrap(), Threads::All);

    let ranks: Vec<u32> = snapshot.ranks.iter().map(|seen| seen.rank.rank).collect();
    assert_eq!(ranks, Vec::from_iter(0..1000));
    // A thread that the runtime started would inherit its name.
    assert_eq!(threads_named("network"), 1);
}

#[test]
fn a_silent_host_is_named_with_its_ranks_and_the_others_answer() {
    let hosts = testing::hosts(vec![
        answers_snapshots(0),
        Script {
            skew: 0,
            replies: None,
        },
        answers_snapshots(2),
    ]);

    let snapshot = hang::snapshot(&hosts, &hosts.trainers(), Threads::All);

    assert_eq!(snapshot.ranks.len(), 2);
    let [notice] = &snapshot.notices[..] else {
        panic!("{:?}", snapshot.notices)
    };
    assert_eq!(notice.kind, NoticeKind::HostFailed);
    assert_eq!(notice.diagnostic.text, "node1: no answer for 0.2 s");
    assert_eq!(notice.ranks, [1].into());
}

#[test]
fn only_the_hosts_of_the_chosen_ranks_are_asked() {
    let hosts = testing::hosts(vec![
        Script {
            skew: 0,
            replies: None,
        },
        answers_snapshots(1),
    ]);
    let filter = JobFilter {
        ranks: Some("1,5".parse().unwrap()),
        ..JobFilter::default()
    };
    let found = job::find(hosts, &filter).unwrap();

    let snapshot = hang::snapshot(&found.hosts, found.one_job().unwrap(), Threads::All);

    assert_eq!(snapshot.notices, []);
    assert_eq!(found.notices[0].diagnostic.text, "there is no rank 5 here");
}

#[test]
fn the_steps_of_tensors_arrive_on_our_clock_from_a_host_whose_clock_is_an_hour_ahead() {
    let now = Clock::start().now();
    let skew = 3600 * SECOND;
    let step = TensorStep {
        step: 0,
        time: (now + skew) as u64,
        has_ended: true,
        count: None,
        sequence: None,
        stage: None,
        pipeline_ranks: Vec::new(),
        world_size: 1,
        table: None,
    };
    let reply = ForRank {
        index: 0,
        value: TensorEvent::Python(PythonEvent::Step(step)),
    };
    let hosts = testing::hosts(vec![Script {
        skew,
        ..Script::replying(&[reply])
    }]);

    let mut session = hosts
        .start(&hosts.trainers(), |_, trainers| SampleTensors {
            trainers,
            marker: None,
        })
        .unwrap();

    let Some((_, HostEvent::Reply(reply))) = session.receive() else {
        panic!("no reply")
    };
    let TensorEvent::Python(PythonEvent::Step(step)) = reply.value else {
        panic!("no step")
    };
    assert!((step.time as i64 - now).abs() <= hosts.clock_error() + SECOND / 1000);
}

#[derive(Deserialize, Serialize)]
struct Panics;

impl Request for Panics {
    const NAME: &str = "panics";
    type Command = NoCommand;
    type Reply = ();

    fn run(self, _: Receiver<NoCommand>, _: Replies<()>) -> Result<()> {
        panic!("a fault in the worker")
    }
}

#[test]
fn a_worker_that_panics_fails_its_request_and_nothing_else() {
    let hosts = Hosts::local(Scope::Pods(Vec::new())).unwrap();

    let mut session = hosts.start_everywhere(&[], |_, _| Panics).unwrap();

    let Some((_, HostEvent::Failed(error))) = session.receive() else {
        panic!("it did not fail")
    };
    assert_eq!(error.text, "internal error: a fault in the worker");
    assert!(session.is_over());
}
