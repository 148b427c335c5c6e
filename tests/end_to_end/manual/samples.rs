//! Compares each sample of output in the manual with what its command really prints.
//!
//! Empty lines and lines of `...` divide a sample into passages. Each passage must equal some whole lines of the
//! output, and the passages must come in order. Numbers, their units and the places of spaces and line breaks are
//! ignored, because they change from run to run.

use std::fs;
use std::process::Command;

use harness::{Job, Process, Stream, require, settings, wait_until};

use super::pages::{Example, examples};
use super::terminal::{Terminal, wait_until_working};
use crate::support::light_trainer;

const UNITS: [&str; 8] = ["ns", "us", "ms", "s", "B", "KiB", "MiB", "GiB"];

/// These commands print only help, or a script for a shell to read.
const WITHOUT_SAMPLE: [&str; 2] = ["help", "completions"];

/// The samples of this page are of a server.
const ENGINES_PAGE: &str = "engines";

// The commands whose samples each test checks.
const ON_ONE_TRAINER: &[&str] = &["attach", "doctor", "run", "manifest"];
const ON_SEVERAL_RANKS: &[&str] = &["list", "monitor"];
const ON_SLOW_JOB: &[&str] = &["diagnose"];
const ON_CAPTURES: &[&str] = &["report", "open", "compare", "convert"];
const ON_HUNG_JOB: &[&str] = &["hang"];
const ON_DEAD_JOB: &[&str] = &["postmortem"];
const ON_DIVERGING_JOB: &[&str] = &["tensors"];

/// Replaces each number by `#`, drops the unit after a number, and puts one space between words.
fn mask(text: &str) -> String {
    let mut masked = String::new();
    for word in text.split_whitespace() {
        let without_punctuation = word.trim_end_matches(|character: char| character.is_ascii_punctuation());
        if masked.ends_with('#') && UNITS.contains(&without_punctuation) {
            masked.push_str(&word[without_punctuation.len()..]);
            continue;
        }
        if !masked.is_empty() {
            masked.push(' ');
        }
        for character in word.chars() {
            if !character.is_ascii_digit() {
                masked.push(character);
            } else if masked.ends_with("#.") {
                // This digit follows a decimal point, which belongs to the number.
                masked.pop();
            } else if !masked.ends_with('#') {
                masked.push('#');
            }
        }
    }
    masked
}

/// Finds the first run of lines that equals the passage, and returns the lines after that run.
fn lines_after<'a>(passage: &str, lines: &'a [&'a str]) -> Option<&'a [&'a str]> {
    let wanted = mask(passage);
    for start in 0..lines.len() {
        for end in start + 1..=lines.len() {
            let candidate = mask(&lines[start..end].join("\n"));
            if candidate == wanted {
                return Some(&lines[end..]);
            }
            if !wanted.starts_with(&candidate) {
                break;
            }
        }
    }
    None
}

/// Returns the first passage of the sample that the output lacks.
fn missing_passage(sample: &str, output: &str) -> Option<String> {
    let sample_lines: Vec<&str> = sample.lines().collect();
    let output_lines: Vec<&str> = output.lines().collect();
    let mut remaining = &output_lines[..];
    let passages = sample_lines.split(|line| matches!(line.trim(), "" | "..."));
    for passage in passages.filter(|lines| !lines.is_empty()) {
        let passage = passage.join("\n");
        match lines_after(&passage, remaining) {
            Some(rest) => remaining = rest,
            None => return Some(passage),
        }
    }
    None
}

fn examples_with_sample(subcommands: &[&str]) -> Vec<Example> {
    let mut examples = examples();
    examples.retain(|example| example.sample.is_some() && subcommands.contains(&example.subcommand()));
    examples.retain(|example| example.page != ENGINES_PAGE);
    examples
}

#[track_caller]
fn assert_prints_sample(process: &Process, example: &Example) {
    let Example {
        page,
        command,
        sample,
    } = example;
    let status = process.wait();
    assert!(
        matches!(status.code(), Some(0 | 3)),
        "{page}: `{command}` ended with {status}"
    );
    let output = process.text(Stream::Stdout);
    if let Some(passage) = missing_passage(sample.as_ref().unwrap(), &output) {
        panic!("{page}: `{command}` does not print\n{passage}\n\nIt prints\n{output}");
    }
}

#[track_caller]
fn assert_samples(terminal: &Terminal, job: &Job, subcommands: &[&str]) {
    for example in examples_with_sample(subcommands) {
        let process = terminal.start(&example, job);
        if example.subcommand() == "open" {
            wait_until_working(&process);
            process.signal_child(libc::SIGINT);
        }
        assert_prints_sample(&process, &example);
    }
}

#[test]
fn a_sample_may_differ_only_in_numbers_units_and_spaces() {
    let output = "rank 3 is slow.\nstep   10   1.5 ms\nIt waits for 12\nus, then ends.\n";
    let is_true = |sample| missing_passage(sample, output).is_none();

    assert!(is_true("rank 12 is slow.\n...\nIt waits for 3.25 ms, then ends."));
    assert!(is_true("step 7 900 us"));
    assert!(!is_true("rank 3 is fast."), "a word is wrong");
    assert!(!is_true("rank 3 is"), "a line is cut short");
    assert!(
        !is_true("step 10 1.5 ms\n...\nrank 3 is slow."),
        "the order is wrong"
    );
    assert!(
        !is_true("rank 3 is slow.\nIt waits for 12 us, then ends."),
        "a gap is not marked"
    );
}

#[test]
fn every_command_has_a_sample_that_a_test_checks() {
    let help = Process::output_of(Command::new(settings::tracer()).arg("--help"));
    let subcommands: Vec<&str> = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .take_while(|line| !line.is_empty())
        // A description that is wrapped continues with a deeper indent.
        .filter(|line| !line.starts_with("   "))
        .filter_map(|line| line.split_whitespace().next())
        .filter(|name| !WITHOUT_SAMPLE.contains(name))
        .collect();
    assert!(subcommands.contains(&"attach"), "{help}");

    let checked = [
        ON_ONE_TRAINER,
        ON_SEVERAL_RANKS,
        ON_SLOW_JOB,
        ON_CAPTURES,
        ON_HUNG_JOB,
        ON_DEAD_JOB,
        ON_DIVERGING_JOB,
    ]
    .concat();
    for subcommand in subcommands {
        assert!(
            !examples_with_sample(&[subcommand]).is_empty(),
            "the manual has no sample of `{subcommand}`"
        );
        assert!(
            checked.contains(&subcommand),
            "no test checks the sample of `{subcommand}`"
        );
    }
}

#[test]
fn the_samples_of_one_trainer_are_true() {
    require!(Root, Cluster);
    let terminal = Terminal::open();
    let job = light_trainer("").inside(&terminal.host).start();
    terminal.install_launchers(&job);
    assert_samples(&terminal, &job, ON_ONE_TRAINER);
    terminal.prepare_logs();
    assert_samples(&terminal, &job, ON_DEAD_JOB);
    job.stop();
}

#[test]
fn the_samples_of_several_ranks_are_true() {
    require!(Root, Cluster);
    // The steps are long, so that the planted delay is far larger than any delay of a busy machine.
    let arguments = "--ranks 4 --step-ms 200 --kernels 40";
    let terminal = Terminal::open();

    let healthy_job = Job::trainer(arguments).inside(&terminal.host).start();
    terminal.prepare_files("npu-trace attach --all --iterations 3 -o yesterday.pftrace");
    assert_samples(&terminal, &healthy_job, ON_SEVERAL_RANKS);
    healthy_job.stop();

    let slow_arguments = format!("{arguments} --slow-rank 2 --slow-cause loader");
    let slow_job = Job::trainer(&slow_arguments).inside(&terminal.host).start();
    terminal.prepare_files(
        "npu-trace attach --all --iterations 3 -o today.pftrace; cp today.pftrace job.pftrace",
    );
    assert_samples(&terminal, &slow_job, ON_SLOW_JOB);
    assert_samples(&terminal, &slow_job, ON_CAPTURES);
    slow_job.stop();
}

#[test]
fn the_sample_of_a_hung_job_is_true() {
    require!(Root, Cluster);
    let terminal = Terminal::open();
    let job = light_trainer("--ranks 4 --hang-rank 2 --hang-how lock")
        .inside(&terminal.host)
        .start();
    // Each of the four ranks finishes three steps before the job hangs.
    job.wait_until_steps(4 * 3);
    // The ranks still launch a part of the next step. If the example saw that progress, it would blame no rank yet.
    wait_until("the job is hung", || {
        let answer = terminal.host.run("/run/home/npu-trace hang --wait 1s");
        answer.starts_with("HUNG").then_some(())
    });
    assert_samples(&terminal, &job, ON_HUNG_JOB);
}

#[test]
fn the_sample_of_a_diverging_job_is_true() {
    require!(Root, Torch);
    for example in examples_with_sample(ON_DIVERGING_JOB) {
        let terminal = Terminal::open();
        let job = Job::tensors(1, "").inside(&terminal.host).start();
        let process = terminal.start(&example, &job);
        wait_until_working(&process);
        // This file makes the job compute a NaN.
        fs::write(job.directory().join("nan"), "").unwrap();
        assert_prints_sample(&process, &example);
    }
}

#[test]
fn the_samples_of_an_idle_server_are_true() {
    require!(Root, Torch, Setproctitle);
    let terminal = Terminal::open();
    let job = Job::titled("serving_tree.py", "").inside(&terminal.host).start();
    fs::write(job.directory().join("idle"), "").unwrap();
    for example in examples()
        .iter()
        .filter(|example| example.page == ENGINES_PAGE && example.sample.is_some())
    {
        assert_prints_sample(&terminal.start(example, &job), example);
    }
}
