//! Tests of what exporters lose, and of how that is counted and reported.

use std::fs;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::json;
use tracer_analysis::model::metrics::{ActivityRecord, ActivityTrack, MonitorMessage, RankLabel};
use tracer_analysis::model::{ActivityKind, Diagnostic, NoticeKind};

use super::queue::ExporterQueue;
use super::*;

/// An exporter that calls a function for each message.
struct Scripted<F>(F);

impl<F: FnMut() -> Result<()> + Send> Exporter for Scripted<F> {
    fn export(&mut self, _: &MonitorMessage) -> Result<()> {
        self.0()
    }

    fn wants_records(&self) -> bool {
        true
    }
}

/// An exporter that never returns, until the sender is dropped.
fn stalled() -> (impl Exporter, Sender<()>) {
    let (sender, receiver): (Sender<()>, Receiver<()>) = mpsc::channel();
    (Scripted(move || Ok(receiver.recv()?)), sender)
}

fn label() -> RankLabel {
    RankLabel {
        job: "job".into(),
        rank: 0,
        host: "node".into(),
        pid: 100,
        device: Some(0),
    }
}

fn kernels(count: usize) -> MonitorMessage {
    let kernel = ActivityRecord {
        kind: ActivityKind::Kernel,
        name: "MatMul".into(),
        start: 1,
        end: 2,
        place: ActivityTrack::Stream { device: 0, id: 1 },
        id: Some(7),
        class: "AI_CORE".into(),
        transfer: None,
    };
    MonitorMessage::Records(label(), vec![kernel; count])
}

/// Sends the messages, and returns once the exporter's thread has ended.
fn export_all(exporter: impl Exporter + 'static, messages: Vec<MonitorMessage>) -> ExporterQueue {
    let mut queue = ExporterQueue::start("out".into(), exporter).unwrap();
    for message in messages {
        queue.send(&message.into());
    }
    queue.close();
    while queue.is_running() {
        std::thread::yield_now();
    }
    queue
}

#[test]
fn a_failed_flush_counts_every_buffered_line() {
    let full_disk = Jsonl::open("/dev/full".as_ref(), Rotation::default()).unwrap();
    let queue = export_all(full_disk, vec![kernels(30), kernels(12)]);
    assert_eq!(queue.health().lost, 42);
}

#[test]
fn a_rollback_counts_every_uncommitted_record() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.db");
    let database = Sqlite::open(&path).unwrap();
    let other_program = rusqlite::Connection::open(&path).unwrap();
    other_program.execute_batch("DROP TABLE NPU_INFO").unwrap();

    let queue = export_all(
        database,
        vec![kernels(40), MonitorMessage::Joined(label()), kernels(5)],
    );

    let written: i64 = other_program
        .query_row("SELECT count(*) FROM TASK", [], |row| row.get(0))
        .unwrap();
    assert!(written >= 5);
    assert_eq!(queue.health().lost as i64, 40 + 1 + 5 - written);
}

#[test]
fn an_abandoned_queue_counts_all_that_it_holds() {
    let (exporter, _release) = stalled();
    let mut exporters = Exporters::default();
    exporters.add("out".into(), exporter).unwrap();
    exporters.send(kernels(1000));
    exporters.send(kernels(234));

    let notices = exporters.finish_within(Duration::ZERO);

    assert_eq!(notices[0].diagnostic.text, "out is losing data: it is too slow");
    let advice = notices[0].diagnostic.advice.as_deref().unwrap();
    assert!(advice.ends_with("lost in all: 1234."), "{advice}");
}

#[test]
fn a_full_queue_drops_records_before_other_messages_and_is_reported_once() {
    let (exporter, _release) = stalled();
    let mut exporters = Exporters::default();
    exporters.add("out".into(), exporter).unwrap();
    exporters.send(kernels(300_000));
    assert!(exporters.new_failures().is_empty());

    exporters.send(kernels(17));
    exporters.send(MonitorMessage::Left(label()));

    assert_eq!(exporters.health()[0].lost, 17);
    assert_eq!(exporters.new_failures().len(), 1);
    assert!(exporters.new_failures().is_empty());
}

#[test]
fn a_panic_in_an_exporter_is_reported_and_loses_all_its_messages() {
    let mut queue = export_all(Scripted(|| panic!("a bug")), vec![kernels(3), kernels(4)]);

    assert_eq!(queue.health().lost, 7);
    let notice = queue.new_failure().unwrap();
    assert_eq!(notice.kind, NoticeKind::SinkFailed);
    assert_eq!(
        notice.diagnostic.text,
        "out is losing data: internal error: a bug"
    );
    assert_eq!(queue.last_failure(), Some(notice));
}

#[test]
fn the_advice_of_an_error_reaches_the_status_and_the_notice() {
    let failing = Scripted(|| bail!(Diagnostic::new("it is a link").with_advice("Name the file itself.")));
    let mut queue = export_all(failing, vec![kernels(2)]);

    let status = json!(queue.health());
    assert_eq!(
        status,
        json!({ "name": "out", "lost": 2, "error": "it is a link\nName the file itself." })
    );
    let read_back: ExporterHealth = serde_json::from_value(status).unwrap();
    assert_eq!(read_back.error, queue.health().error);

    let diagnostic = queue.new_failure().unwrap().diagnostic;
    assert_eq!(diagnostic.text, "out is losing data: it is a link");
    assert_eq!(
        diagnostic.advice.unwrap(),
        "Name the file itself.\nThe job and the other outputs go on, and it is tried again."
    );
}

#[test]
fn rotation_keeps_the_newest_files_and_those_of_other_programs() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("a.1.jsonl"), "not ours\n").unwrap();
    let rotation = Rotation {
        max_lines: Some(2),
        max_files: Some(2),
    };
    let file = Jsonl::open(&folder.path().join("a.jsonl"), rotation).unwrap();

    assert_eq!(export_all(file, vec![kernels(7)]).health().lost, 0);

    let entries = fs::read_dir(folder.path()).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    assert_eq!(names, ["a.1.jsonl", "a.4.jsonl", "a.jsonl"]);
}

#[test]
fn the_buffers_of_all_processes_are_counted_until_they_are_written() {
    let folder = tempfile::tempdir().unwrap();
    let mut files = PerProcess::open(folder.path(), FileFormat::Jsonl(Rotation::default())).unwrap();
    files.export(&kernels(3)).unwrap();
    files.export(&kernels(4)).unwrap();
    // The file begins with the line of its rank.
    assert_eq!(files.buffered_items(), 1 + 3 + 4);
    files.flush().unwrap();
    assert_eq!(files.buffered_items(), 0);

    files.export(&kernels(2)).unwrap();
    files.export(&MonitorMessage::Left(label())).unwrap();
    assert_eq!(files.buffered_items(), 0);
}
