//! Outputs are what their names say, and one that is lost is a failure.

use std::time::Duration;

use harness::{require, wait_until};

use super::*;
use crate::support::light_trainer;

/// `"$@"` in the script is the command.
fn in_shell(workspace: &Workspace, script: &str, arguments: &str) -> Outcome {
    workspace
        .enter(Tracer::new(arguments).under(&["bash", "-c", script, "bash"]))
        .run()
}

#[test]
fn a_result_that_cannot_be_written_is_a_failure_unless_its_reader_has_gone() {
    let workspace = Workspace::with_table();
    for arguments in [
        "report t.csv --json",
        "compare t.csv t.csv",
        "manifest",
        "completions bash",
        "--help",
    ] {
        in_shell(&workspace, r#""$@" > /dev/full"#, arguments)
            .expect_status(1)
            .expect_message("standard output");
        let unread = in_shell(&workspace, r#"exec > >(true); wait $!; "$@""#, arguments).expect_status(0);
        assert!(!unread.stderr.contains("error"), "{}", unread.stderr);
    }
    let limited = in_shell(&workspace, r#"ulimit -f 1; "$@""#, "report t.csv --html a.html");
    limited.expect_status(1).expect_message("cannot write a.html");
    assert!(!workspace.path("a.html.partial").exists());
}

#[test]
fn a_name_gives_its_format_or_is_refused() {
    let workspace = Workspace::with_table();
    for (arguments, message) in [
        ("convert t.csv -o x.json.gz", "compress it afterwards"),
        ("convert t.csv -o x.csv", "--to text"),
        ("convert t.csv -o x.db", "--to db"),
        ("convert t.csv -o -", "standard output"),
        ("report t.csv --html -", "standard output"),
        ("attach --all -o x.json", ".pftrace"),
    ] {
        workspace.run(arguments).expect_status(2).expect_message(message);
    }
    assert_eq!(fs::read_dir(workspace.path("")).unwrap().count(), 1);
    workspace.run("convert t.csv -o X.JSON").expect_status(0);
    assert!(workspace.read("X.JSON").starts_with(b"{\"traceEvents\""));
}

#[test]
fn a_hang_up_does_not_end_a_capture_under_nohup() {
    require!(Root);
    let job = light_trainer("").start();
    let tracer = Tracer::attach(&job, "--start-step 20").under(&["nohup"]).start();
    tracer.wait_for("waiting");
    tracer.signal(libc::SIGHUP);
    assert_eq!(tracer.wait().expect_status(0).trace().whole_steps().len(), 1);
    job.finish();
}

#[test]
fn the_folder_of_a_run_that_was_killed_goes_when_its_job_has_ended() {
    require!(Root);
    let workspace = Workspace::new();
    workspace.write(
        "job.sh",
        "echo \"$LD_PRELOAD\" > a; mv a library; while [ -e library ]; do sleep 0.05; done",
    );
    let tracer = workspace.enter(Tracer::new("run -- sh job.sh")).start();
    let library = wait_until("the job runs", || {
        fs::read_to_string(workspace.path("library")).ok()
    });
    let library = Path::new(library.trim().split(':').next().unwrap());
    tracer.signal(libc::SIGKILL);

    std::thread::sleep(Duration::from_secs(1));
    assert!(library.exists(), "the job still needs it");
    fs::remove_file(workspace.path("library")).unwrap();
    wait_until("the folder has gone", || {
        (!library.parent().unwrap().exists()).then_some(())
    });
}
