//! What commands do to the files that are there, and what they make of the files that people have.

mod folders;
mod outputs;
mod replacing;
mod resaved;

use std::fs;
use std::path::{Path, PathBuf};

use harness::{Outcome, Tracer, scratch_directory, settings};
use serde_json::Value;
use tempfile::TempDir;

const TABLE: &str = "Step Id,Name,Accelerator Core,Start Time(us),Duration(us)
7,Add,AI_CORE,1736413972354621.125\t,10.5
7,hcom_allReduce__086_1_1,HCCL,1736413972354640.250\t,300.25
7,Mul,AI_CORE,1736413972354700.500\t,20.125
";

/// A directory in which several commands run.
struct Workspace {
    directory: TempDir,
}

impl Workspace {
    fn new() -> Self {
        Self {
            directory: scratch_directory(),
        }
    }

    /// A workspace that has `TABLE` as `t.csv`.
    fn with_table() -> Self {
        let workspace = Self::new();
        workspace.write("t.csv", TABLE);
        workspace
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    #[track_caller]
    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// Makes the command run in this directory.
    fn enter(&self, tracer: Tracer) -> Tracer {
        tracer.under(&[Path::new("env"), Path::new("-C"), self.directory.path()])
    }

    #[track_caller]
    fn run(&self, arguments: &str) -> Outcome {
        self.enter(Tracer::new(arguments)).run()
    }

    #[track_caller]
    fn report(&self, path: &str, status: i32) -> Value {
        self.run(&format!("report --json {path}"))
            .expect_status(status)
            .json()
    }

    /// Asserts that the command is refused as wrong usage, and leaves the file as it was.
    #[track_caller]
    fn assert_spares(&self, name: &str, arguments: &str, message: &str) {
        let before = self.read(name);
        self.run(arguments)
            .expect_status(2)
            .expect_message(name)
            .expect_message(message);
        assert!(self.read(name) == before, "{arguments} changed {name}");
    }
}

/// A capture in the first version of the format, which does not name the command that wrote it.
fn unsigned_capture() -> Vec<u8> {
    fs::read(settings::repository().join("tests/formats/1.pftrace")).unwrap()
}
