//! Checks the catalogue against the vendors' own libraries and headers, for both architectures. Nothing of them is run.
//!
//! `cargo xtask setup` unpacks them from wheels. No wheel has CANN's own libraries, or the headers of its lower layers:
//! those rows are checked where `NPU_TRACE_TEST_CANN` names an installation, or a folder of its sources.

mod declarations;

use std::collections::BTreeSet;
use std::env;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use self::declarations::{Headers, Parameter, check_arguments, demangled_parameters};
use super::catalogue::{self, CatalogueRow, End};
use super::code::{aarch64, x86_64};
use crate::target::elf::Elf;

const ARCHITECTURES: [&str; 2] = ["aarch64", "x86_64"];
const WORK: &str = "_ZN8c10d_npu16ProcessGroupHCCL8WorkHCCLC1ERKSt6vector*";
const RUN_V2: &str = "_ZN6at_npu6native9OpCommand10RunOpApiV2E*";
const RUN_V3: &str = "_ZN6at_npu6native9OpCommand10RunOpApiV3E*";

/// A folder of what `cargo xtask setup` has installed. Its absence is a failure under `CI=true`.
fn tool(name: &str) -> Option<PathBuf> {
    let tools = env::var_os("NPU_TRACE_TOOLS")
        .filter(|path| !path.is_empty())
        .unwrap_or("target/tools".into());
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("..")
        .join(tools)
        .join(name);
    if !path.exists() {
        assert!(
            env::var_os("CI").is_none_or(|value| value != "true"),
            "{name} is missing: run `cargo xtask setup`"
        );
        // Unlike `eprintln!`, this is not swallowed when the test passes.
        let _ = writeln!(io::stderr(), "SKIPPED a check of the catalogue: it needs {name}");
    }
    Some(path).filter(|path| path.exists())
}

/// Links to folders are not followed.
fn files_under(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        if entry.file_type().unwrap().is_dir() {
            files.extend(files_under(&entry.path()));
        } else {
            files.push(entry.path());
        }
    }
    files
}

/// Checks the rows of every catalogued library under `folder`. Returns the symbols of those rows that none defines.
fn check_libraries(folder: &Path, architecture: &str) -> BTreeSet<String> {
    let rows = catalogue::built_in().unwrap();
    let mut wanted = BTreeSet::new();
    let mut found = BTreeSet::new();
    for path in files_under(folder) {
        let is_named = |row: &&CatalogueRow| row.libraries.iter().any(|library| path.ends_with(library));
        for row in rows.iter().filter(is_named) {
            let elf = Elf::read_for(File::open(&path).unwrap(), architecture).unwrap();
            for pattern in &row.symbols {
                wanted.insert(pattern.clone());
                for function in elf.functions(&[pattern]).unwrap().concat() {
                    let function_label = format!("{} in {}", function.name, path.display());
                    check_sites(row, &elf.code(&function).unwrap(), architecture, &function_label);
                    if let Some(parameters) = demangled_parameters(&function.name, architecture) {
                        check_arguments(row, &parameters, architecture, &function_label);
                    }
                    found.insert(pattern.clone());
                }
            }
        }
    }
    assert!(
        !found.is_empty(),
        "{} has no catalogued function",
        folder.display()
    );
    &wanted - &found
}

fn check_sites(row: &CatalogueRow, code: &[u8], architecture: &str, function_label: &str) {
    let choose_sites = if architecture == "aarch64" {
        aarch64::choose_sites
    } else {
        x86_64::choose_sites
    };
    let sites = choose_sites(code, true).unwrap_or_else(|reason| panic!("{function_label}: {reason}"));
    if row.end == End::None {
        return;
    }
    assert!(
        !sites.has_jump_table,
        "{function_label} may have exits behind a jump table"
    );
    let has_exit = !(sites.returns.is_empty() && sites.branches.is_empty() && sites.jumps.is_empty());
    let has_exact_end =
        !row.continues_in.is_empty() || (has_exit && (sites.jumps.is_empty() || row.ends_at_jump));
    assert!(
        has_exact_end,
        "the end of {function_label} is not seen: {sites:?}"
    );
}

fn check_wheel(name: &str, architecture: &str, absent: &[&str]) {
    if let Some(folder) = tool(&format!("wheels/{name}-{architecture}")) {
        let absent = absent.iter().map(ToString::to_string).collect();
        assert_eq!(
            check_libraries(&folder, architecture),
            absent,
            "{name} for {architecture}"
        );
    }
}

/// A catalogued function that no header declares.
#[derive(Debug)]
struct Undeclared {
    library: String,
    symbol: String,
}

/// Checks the rows of C functions against the headers under `folder`.
fn check_headers(folder: &Path) -> Vec<Undeclared> {
    let headers = Headers::read(&files_under(folder));
    let mut undeclared = Vec::new();
    for row in catalogue::built_in().unwrap() {
        for symbol in row.symbols.iter().filter(|symbol| !symbol.starts_with("_Z")) {
            let declarations: Vec<Vec<Parameter>> = headers.declarations_of(symbol);
            if declarations.is_empty() {
                undeclared.push(Undeclared {
                    library: row.libraries[0].clone(),
                    symbol: symbol.clone(),
                });
            }
            for parameters in &declarations {
                for architecture in ARCHITECTURES {
                    check_arguments(&row, parameters, architecture, symbol);
                }
            }
        }
    }
    undeclared
}

#[test]
fn the_newest_and_an_old_torch_npu_have_their_functions_with_exact_ends() {
    for architecture in ARCHITECTURES {
        check_wheel("torch-npu-2.14.0", architecture, &[]);
        check_wheel("torch-npu-2.5.1", architecture, &[WORK, RUN_V2, RUN_V3]);
    }
}

#[test]
fn the_arguments_of_acl_and_hccl_are_where_their_headers_put_them() {
    let Some(folder) = tool("wheels/torch-npu-2.14.0-aarch64") else {
        return;
    };
    let in_no_wheel = [
        "libruntime.so",
        "libnnopbase.so",
        "libmspti.so",
        "libms_tools_ext.so",
    ];
    let mut undeclared = check_headers(&folder);
    undeclared.retain(|function| !in_no_wheel.contains(&function.library.as_str()));
    let unreleased = [
        "aclrtLaunchSIMTKernelWithHostArgs",
        "aclrtLaunchSIMTKernelWithArgsArray",
    ];
    assert_eq!(
        undeclared
            .iter()
            .map(|function| &function.symbol)
            .collect::<Vec<_>>(),
        unreleased
    );
}

#[test]
fn the_tests_own_torch_has_its_functions_with_exact_ends() {
    if let Some(folder) = tool("torch/lib") {
        assert_eq!(check_libraries(&folder, env::consts::ARCH), BTreeSet::new());
    }
}

#[test]
#[ignore = "slow tier"]
fn further_releases_and_frameworks_have_their_functions_with_exact_ends() {
    for architecture in ARCHITECTURES {
        check_wheel("torch-npu-2.7.1", architecture, &[RUN_V3]);
        check_wheel("torch-npu-2.10.0", architecture, &[]);
    }
    check_wheel("torch-2.7.1", "aarch64", &[]);
    check_wheel("mindspore-2.10.0", "aarch64", &[]);
    if let Some(folder) = tool("mindspore/lib") {
        assert_eq!(check_libraries(&folder, env::consts::ARCH), BTreeSet::new());
    }
}

/// Releases differ in the functions that they have, so those that are absent are only shown.
#[test]
#[ignore = "slow tier"]
fn the_rows_agree_with_the_cann_that_is_named() {
    let Some(folder) = env::var_os("NPU_TRACE_TEST_CANN").map(PathBuf::from) else {
        let _ = writeln!(
            io::stderr(),
            "SKIPPED a check of the catalogue: it needs NPU_TRACE_TEST_CANN"
        );
        return;
    };
    let undeclared = check_headers(&folder);
    assert!(
        undeclared.iter().all(|function| function.symbol != "aclrtMemcpy"),
        "it has none of CANN's headers"
    );
    println!("No header declares {undeclared:?}");
    if files_under(&folder)
        .iter()
        .any(|path| path.ends_with("libruntime.so"))
    {
        println!(
            "No library defines {:?}",
            check_libraries(&folder, env::consts::ARCH)
        );
    }
}
