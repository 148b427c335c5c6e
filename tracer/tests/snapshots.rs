//! What users see of the commands that need no job: flags, exit statuses, text, JSON and files.
//!
//! The input is the committed trace of four ranks. After a change that is meant, run this test with
//! `INSTA_UPDATE=always`, and review the difference in `snapshots/`. `NPU_TRACE_BIN` names another binary to test.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;
use walkdir::WalkDir;

const COMMANDS: [&str; 15] = [
    "diagnose",
    "attach",
    "run",
    "list",
    "doctor",
    "hang",
    "postmortem",
    "monitor",
    "tensors",
    "report",
    "open",
    "compare",
    "convert",
    "manifest",
    "completions",
];

/// A working directory that holds `job.pftrace`.
struct Workspace(TempDir);

impl Workspace {
    fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let trace = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/formats/1.pftrace");
        fs::copy(trace, directory.path().join("job.pftrace")).unwrap();
        Self(directory)
    }

    /// Returns the command, its output and its exit status, as a terminal would show them.
    fn run(&self, arguments: &str) -> String {
        let binary = env::var_os("NPU_TRACE_BIN").filter(|path| !path.is_empty());
        let binary = binary.unwrap_or(env!("CARGO_BIN_EXE_npu-trace").into());
        let mut command = Command::new(binary);
        std::os::unix::process::CommandExt::arg0(&mut command, "npu-trace");
        command
            .args(arguments.split(' '))
            .current_dir(self.0.path())
            .env_clear()
            .env("TZ", "UTC");
        let output = command.output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        let stdout = String::from_utf8(output.stdout).unwrap();
        format!("$ npu-trace {arguments}\n{stderr}{stdout}[{}]\n", output.status)
    }

    /// Lists the files under a folder. A table is shown with its header and first row, a database with its tables.
    fn describe(&self, folder: &str) -> String {
        let mut text = String::new();
        for entry in WalkDir::new(self.0.path().join(folder)).sort_by_file_name() {
            let path = entry.unwrap().into_path();
            if path.is_dir() {
                continue;
            }
            writeln!(text, "{}", path.strip_prefix(self.0.path()).unwrap().display()).unwrap();
            let lines = match path.extension().and_then(|extension| extension.to_str()) {
                Some("csv") => fs::read_to_string(&path)
                    .unwrap()
                    .lines()
                    .take(2)
                    .map(String::from)
                    .collect(),
                Some("db") => tables_of(&path),
                _ => Vec::new(),
            };
            for line in lines {
                writeln!(text, "    {line}").unwrap();
            }
        }
        text
    }
}

fn tables_of(path: &Path) -> Vec<String> {
    let database = rusqlite::Connection::open(path).unwrap();
    let query = "SELECT m.name || ': ' || group_concat(c.name || ' ' || c.type, ', ')
                 FROM sqlite_master m, pragma_table_info(m.name) c WHERE m.type = 'table' GROUP BY m.name";
    let mut statement = database.prepare(query).unwrap();
    statement
        .query_map([], |row| row.get(0))
        .unwrap()
        .map(Result::unwrap)
        .collect()
}

#[test]
fn help() {
    let workspace = Workspace::new();
    insta::assert_snapshot!("help", workspace.run("--help"));
    for command in COMMANDS {
        insta::assert_snapshot!(
            format!("help_{command}"),
            workspace.run(&format!("{command} --help"))
        );
    }
}

#[test]
fn report() {
    let workspace = Workspace::new();
    insta::assert_snapshot!(
        "report",
        workspace.run("report job.pftrace --html page.html --fail-on-finding")
    );
    insta::assert_snapshot!(
        "report_one_rank",
        workspace.run("report job.pftrace --ranks 2 --top 2")
    );
    insta::assert_snapshot!(
        "report_json",
        workspace.run("report job.pftrace --ranks 1-2 --steps 2 --top 1 --json")
    );
    let page = fs::read_to_string(workspace.0.path().join("page.html")).unwrap();
    insta::assert_snapshot!("report_html", page.replace("><", ">\n<"));
}

#[test]
fn compare() {
    let workspace = Workspace::new();
    insta::assert_snapshot!(
        "compare",
        workspace.run("compare job.pftrace --rank-a 0 --rank-b 2")
    );
    let with_limit = "compare job.pftrace --step-a 2 --step-b 3 --fail-above 0.1% --top 1 --json";
    insta::assert_snapshot!("compare_json", workspace.run(with_limit));
}

#[test]
fn convert() {
    let workspace = Workspace::new();
    let mut settings = insta::Settings::clone_current();
    // The size of a trace depends on the compressor's version.
    settings.add_filter(r"\([\d.]+ KiB\)", "(SIZE)");
    let _settings = settings.bind_to_scope();
    insta::assert_snapshot!(
        "convert",
        workspace.run("convert job.pftrace --steps 2-3 -o part.pftrace")
    );
    for format in ["text", "db", "msprof"] {
        let output = workspace.run(&format!(
            "convert job.pftrace --ranks 2 --to {format} -o {format}/"
        ));
        insta::assert_snapshot!(format!("convert_{format}"), output + &workspace.describe(format));
    }
}

#[test]
fn errors() {
    let workspace = Workspace::new();
    fs::write(workspace.0.path().join("notes.txt"), "not a capture").unwrap();
    let mistakes = [
        "attach",
        "attach --pid 1 -o job.csv",
        "attach --pid 1 --data-simplification",
        "attach --hosts a,b --pid 1",
        "compare job.pftrace",
        "convert job.pftrace -o job.pftrace",
        "convert job.pftrace -o notes.txt",
        "convert job.pftrace -o all.pftrace.gz",
        "doctor --capture",
        "list --hosts hosts.csv",
        "list --hosts node[3-1]",
        "monitor",
        "monitor --update",
        "report absent.pftrace",
        "report job.pftrace --ranks 9",
        "report job.pftrace --ranks 2 --steps 1 --top 0 --html absent/page.html",
        "report notes.txt",
        "tensors",
        "tensors --pid 1 --config notes.txt",
    ];
    insta::assert_snapshot!(
        "errors",
        mistakes.map(|arguments| workspace.run(arguments)).join("\n")
    );
}
