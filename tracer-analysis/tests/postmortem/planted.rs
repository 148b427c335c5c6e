//! Simulated jobs with a planted fault, in the forms in which people collect logs.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tracer_analysis::analysis::postmortem::{Postmortem, Verdict};

use crate::simulation::{Fault, Files, Job, host_name};
use crate::{default_run, examine_bytes, examine_files};

fn jobs() -> impl Strategy<Value = Job> {
    use Fault::*;
    let faults = [
        Stall,
        StallBeforeLinks,
        Exception,
        DeviceMemoryFull,
        KilledForMemory,
        VectorCore,
        Ecc,
        SkippedCollective,
        OtherCollective,
        PortDown,
    ];
    let clock_steps = [0, -47, 2500, -8 * 3600];
    let choices = (
        3..6u32,
        0..12u32,
        prop::sample::select(faults.to_vec()),
        any::<[bool; 3]>(),
        prop::sample::select(clock_steps.to_vec()),
    );
    choices.prop_map(
        |(hosts, culprit, fault, [is_current_wording, names_peers, is_in_containers], clock_step)| Job {
            hosts,
            culprit,
            fault: Some(fault),
            is_current_wording,
            names_peers,
            is_in_containers,
            clock_step,
            start: 0,
        },
    )
}

fn files_of(job: &Job) -> Files {
    let mut files = Files::new();
    job.write(&mut files);
    files
}

fn check_rank(job: &Job, postmortem: &Postmortem) -> Result<(), TestCaseError> {
    let ranks: Vec<_> = postmortem.culprits.iter().map(|culprit| culprit.rank).collect();
    prop_assert_eq!(ranks, [Some(job.culprit)], "{:#?}", postmortem);
    Ok(())
}

fn check(job: &Job, postmortem: &Postmortem) -> Result<(), TestCaseError> {
    check_rank(job, postmortem)?;
    let expected = job.identity(job.culprit);
    let culprit = &postmortem.culprits[0];
    prop_assert_eq!(postmortem.cause, job.fault.map(Fault::cause), "{:#?}", postmortem);
    prop_assert_eq!(culprit.host.clone(), Some(host_name(expected.host)));
    prop_assert_eq!(
        (culprit.device, culprit.pid),
        (Some(expected.device), Some(expected.pid))
    );
    Ok(())
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn tar(members: impl IntoIterator<Item = (String, Vec<u8>)>) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, bytes) in members {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        archive.append_data(&mut header, path, &bytes[..]).unwrap();
    }
    archive.into_inner().unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 80, rng_seed: RngSeed::Fixed(18), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_planted_rank_and_cause_are_found_whatever_the_clocks_say(job in jobs()) {
        let files = files_of(&job);
        let runs = examine_files(&files);

        prop_assert_eq!(runs.len(), 1);
        check(&job, default_run(&runs))?;
        for line in &default_run(&runs).evidence {
            let (_, text) = files.iter().find(|(path, _)| line.file.ends_with(*path)).unwrap();
            prop_assert_eq!(text.lines().nth(line.line as usize - 1).unwrap().trim_end(), line.text.as_str());
        }
    }

    #[test]
    fn the_logs_of_a_victims_host_or_its_console_alone_blame_nobody(job in jobs(), only_console: bool) {
        let victim = host_name((job.identity(job.culprit).host + 1) % job.hosts);
        let mut files = files_of(&job);
        files.retain(|path, _| path.starts_with(&victim) && (!only_console || path.contains("console")));

        let runs = examine_files(&files);

        prop_assert_eq!(default_run(&runs).verdict, Verdict::Undecided, "{:#?}", default_run(&runs));
    }

    #[test]
    fn cann_logs_alone_never_blame_a_victim(job in jobs()) {
        let mut files = files_of(&job);
        files.retain(|path, _| path.contains("plog"));

        let runs = examine_files(&files);

        let postmortem = default_run(&runs);
        let is_silent_host = matches!(job.fault, Some(Fault::Exception | Fault::KilledForMemory));
        if is_silent_host {
            prop_assert_eq!(postmortem.verdict, Verdict::Undecided, "{:#?}", postmortem);
            prop_assert!(postmortem.suspects.iter().any(|suspect| suspect.rank == Some(job.culprit)));
        } else {
            check(&job, postmortem)?;
        }
    }

    #[test]
    fn the_last_run_that_failed_is_the_default(job in jobs(), earlier in jobs(), pause in 10_000..90_000i64) {
        let same_site = |other: Job| Job { clock_step: job.clock_step, is_in_containers: job.is_in_containers, ..other };
        let mut files = files_of(&same_site(Job { start: -pause, hosts: job.hosts, ..earlier }));
        job.write(&mut files);
        Job { start: pause + 1, fault: None, ..job.clone() }.write(&mut files);

        let runs = examine_files(&files);

        check(&job, default_run(&runs))?;
        prop_assert_eq!(runs.iter().filter(|run| run.postmortem.verdict == Verdict::Found).count(), 2);
    }

    #[test]
    fn archives_line_ends_and_colours_change_nothing(job in jobs()) {
        let files = files_of(&job);
        let resave = |text: &str| {
            let coloured = text.replace("[ERROR]", "[\x1b[1;31mERROR\x1b[0m]").replace('\n', "\r\n");
            [b"\xb4\xed\xce\xf3\r\n", coloured.as_bytes(), b"[INFO] HCCL(1"].concat()
        };
        let of_host = |host: u32| {
            let prefix = host_name(host) + "/";
            let members = files.iter().filter_map(|(path, text)| Some((format!("{}.gz", path.strip_prefix(&prefix)?), gzip(&resave(text)))));
            (format!("logs/{}.tar.gz", host_name(host)), gzip(&tar(members)))
        };

        let runs = examine_bytes("all.tar", &tar((0..job.hosts).map(of_host)));

        check(&job, default_run(&runs))?;
    }

    #[test]
    fn one_file_of_everything_names_the_same_rank(job in jobs(), form in 0..3) {
        let mixed: String = files_of(&job).iter().map(|(path, text)| match form {
            0 => text.clone(),
            1 => format!("==> {path} <==\n{text}\n"),
            _ => text.lines().map(|line| format!("{}: {line}\n", path.split('/').next().unwrap())).collect(),
        }).collect();

        let runs = examine_bytes("all.log", mixed.as_bytes());

        check_rank(&job, default_run(&runs))?;
    }

    #[test]
    fn a_healthy_job_with_its_usual_errors_has_no_failure(job in jobs()) {
        let runs = examine_files(&files_of(&Job { fault: None, ..job }));

        prop_assert_eq!(default_run(&runs).verdict, Verdict::NoFailure, "{:#?}", default_run(&runs));
    }

    #[test]
    fn damaged_logs_cause_no_panic(job in jobs(), edits in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 300)) {
        let mut bytes: Vec<u8> = files_of(&job).into_values().collect::<String>().into_bytes();
        for (place, byte) in edits {
            let place = place.index(bytes.len());
            if byte < 128 && bytes[place].is_ascii_digit() {
                bytes.splice(place..place, *b"99999999999");
            } else {
                bytes[place] = byte;
            }
        }

        prop_assert!(!examine_bytes("all.log", &bytes).is_empty());
    }
}
