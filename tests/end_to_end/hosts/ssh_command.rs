//! `--hosts` and `--ssh`, with a script in the place of ssh.

use std::fs;

use harness::{Outcome, Tracer, require, settings};

/// The script's start, which sets `host` and notes the attempt.
const LOG: &str = r#"for word; do host=$last; last=$word; done; echo "$host" >>attempts"#;
/// Becomes a shell on a host of that name, which has npu-trace installed and this machine's processes.
const LOG_IN: &str = r#"PATH="$BINARIES:$PATH" exec unshare --uts sh -c "hostname $host; exec sh""#;

/// A command of npu-trace that runs `script` in the place of ssh.
fn over_script(command: &str, script: &str) -> Tracer {
    let tracer = Tracer::new(command)
        .arg("--ssh")
        .arg("sh ssh")
        .with_file("ssh", &format!("{LOG}\n{script}"));
    tracer.env("BINARIES", settings::tracer().parent().unwrap())
}

/// The host of each attempt to connect, sorted.
fn attempts(outcome: &Outcome) -> Vec<String> {
    let text = fs::read_to_string(outcome.directory().join("attempts")).unwrap_or_default();
    let mut hosts: Vec<String> = text.lines().map(Into::into).collect();
    hosts.sort();
    hosts
}

#[test]
fn quoted_words_of_the_command_stay_whole() {
    let list = |command: &str| Tracer::new("list --hosts node1 --ssh").arg(command);
    let tracer = list(r#"sh 'my ssh' -o "ProxyCommand=ssh jump -W %h:%p""#);
    let outcome = tracer
        .with_file("my ssh", r#"echo "[$2]" >&2"#)
        .run()
        .expect_status(1);
    outcome
        .expect_message("[ProxyCommand=ssh jump -W %h:%p]")
        .expect_message("`sh 'my ssh' -o 'ProxyCommand=ssh jump -W %h:%p' node1 true`");
    list("ssh -o 'User=a")
        .run()
        .expect_status(2)
        .expect_message("a quote that is not closed");
}

#[test]
fn a_dropped_connection_is_made_again_and_a_refused_key_is_not_offered_again() {
    require!(Root);
    let script = format!(
        r#"[ $host = busy ] && [ $(grep -c busy attempts) = 3 ] && {LOG_IN}
        [ $host = locked ] && echo 'me@jump: Permission denied (publickey).' >&2
        echo 'kex_exchange_identification: Connection closed by remote host' >&2
        echo 'Connection closed by UNKNOWN port 65535' >&2
        exit 255"#
    );
    let outcome = over_script("list --hosts busy,locked", &script)
        .run()
        .expect_status(3);
    assert_eq!(attempts(&outcome), ["busy", "busy", "busy", "locked"]);
    assert!(!outcome.stderr.contains("busy: failed"), "{}", outcome.stderr);
    outcome.expect_message("Permission denied");

    let outcome = over_script("list --hosts full --connect-timeout 2s", &script)
        .run()
        .expect_status(1);
    outcome.expect_message("lower --parallel");
}

#[test]
fn only_the_hosts_of_a_table_are_called_and_a_missing_file_is_no_host() {
    let tracer = || over_script("list --hosts hosts.csv", "exit 1");
    let outcome = tracer()
        .with_file("hosts.csv", "host,slots\r\nnode01,8\r\nnode02,8\r\n")
        .run();
    assert_eq!(attempts(&outcome), ["node01", "node02"]);

    let outcome = tracer()
        .run()
        .expect_status(2)
        .expect_message("hosts.csv: there is no such file");
    assert!(attempts(&outcome).is_empty());
}

#[test]
fn more_hosts_are_reached_than_one_table_of_open_files_could_hold() {
    require!(Root);
    let list = |hosts: u32, limit: u32| {
        let wrapper = ["sh", "-c", &format!(r#"ulimit -n {limit}; exec "$@""#), "sh"];
        over_script(&format!("list --hosts node[1-{hosts}] --parallel 2"), LOG_IN)
            .under(&wrapper)
            .run()
    };
    list(44, 128).expect_status(0);
    list(16, 32).expect_status(3).expect_message("ulimit -Hn");
}

#[test]
#[ignore = "slow tier"]
fn four_hundred_hosts_are_reached_under_the_usual_limits() {
    require!(Root);
    let tracer = over_script("list --hosts node[1-400] --parallel 2", LOG_IN);
    let outcome = tracer
        .under(&["sh", "-c", r#"ulimit -n 1024; exec "$@""#, "sh"])
        .run()
        .expect_status(0);

    assert_eq!(attempts(&outcome).len(), 400);
}
