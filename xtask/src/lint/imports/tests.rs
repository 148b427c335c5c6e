use super::find_faults;
use super::parse::SourceFile;

/// Checks a crate that has these files, and an empty `lib.rs` or `mod.rs` wherever none is given.
fn faults(crate_folder: &str, sources: &[(&str, &str)]) -> String {
    let mut files = vec![file("lib.rs", "")];
    for (name, text) in sources {
        for (slash, _) in name.match_indices('/') {
            files.push(file(&format!("{}/mod.rs", &name[..slash]), ""));
        }
        files.push(file(name, text));
    }
    find_faults(crate_folder, &files).unwrap().join("\n")
}

fn file(name: &str, text: &str) -> SourceFile {
    SourceFile {
        name: name.into(),
        text: text.into(),
    }
}

fn circles(sources: &[(&str, &str)]) -> String {
    faults("xtask/src", sources)
}

/// Checks one file of the crate `tracer`, beside files that it may try to import.
fn tracer_faults(name: &str, text: &str) -> String {
    let sources = [
        ("os/clock.rs", ""),
        ("target/mod.rs", "pub use self::discovery::{Trainer, find};"),
        ("target/discovery.rs", ""),
        ("capture/mod.rs", ""),
        (
            "worker/mod.rs",
            "pub use self::request::Request; pub use self::hang::Hang;",
        ),
        ("worker/request.rs", ""),
        ("worker/hang.rs", ""),
        (name, text),
    ];
    faults("tracer/src", &sources)
}

#[test]
fn a_folder_imports_only_earlier_folders() {
    assert_eq!(tracer_faults("plan/a.rs", "use crate::os::clock;"), "");
    assert_eq!(
        tracer_faults("plan/a.rs", "fn f() { crate::capture::start() }"),
        "plan/a.rs imports capture/mod.rs: `plan` comes before `capture` in the order of folders"
    );
}

#[test]
fn a_new_folder_needs_a_place_in_the_order() {
    assert!(tracer_faults("new/a.rs", "use crate::os::clock;").contains("needs a place"));
}

#[test]
fn sources_import_neither_formats_nor_analysis() {
    assert_eq!(
        tracer_faults("sources/a.rs", "use tracer_analysis::model::Step;"),
        ""
    );
    for text in [
        "use tracer_analysis::{model, formats};",
        "type A = tracer_analysis::analysis::B;",
    ] {
        assert!(tracer_faults("sources/a.rs", text).contains("neither"), "{text}");
    }
}

#[test]
fn exporters_import_only_os() {
    assert_eq!(tracer_faults("exporters/a.rs", "use crate::os::clock::now;"), "");
    assert!(tracer_faults("exporters/a.rs", "use crate::target::Trainer;").contains("only `os`"));
}

#[test]
fn hosts_import_only_the_workers_interface_and_the_targets_types() {
    assert_eq!(
        tracer_faults("hosts/a.rs", "use crate::{target::Trainer, worker::Request};"),
        ""
    );
    for path in ["worker::Hang", "target::find", "capture::Capture"] {
        let faults = tracer_faults("hosts/a.rs", &format!("use crate::{path};"));
        assert!(faults.contains("`hosts` imports only"), "{path}");
    }
}

#[test]
fn the_portable_crate_imports_no_other_crate_of_ours() {
    let faults = faults(
        "tracer-analysis/src",
        &[("model/a.rs", "use tracer_common::ring;")],
    );
    assert!(faults.contains("no other crate of ours"));
}

#[test]
fn a_circle_is_reported_once_with_its_steps() {
    let sources = [
        ("x/a.rs", "use super::b::B;"),
        ("x/b.rs", "use crate::x::c::C;"),
        ("x/c.rs", "use super::{a::A, d::D};"),
        ("x/d.rs", ""),
    ];
    assert_eq!(
        circles(&sources),
        "x/ has a circle of imports:\n    a.rs -> b.rs (B)\n    b.rs -> c.rs (C)\n    c.rs -> a.rs (A)"
    );
}

#[test]
fn every_way_to_write_an_import_counts() {
    for text in [
        "fn f() { crate::a::f() }",
        "use crate::a as other; fn f(_: Vec<other::A>) {}",
        "use crate::a::{self}; fn f() { println!(\"{}\", (1, a::f())) }",
        "use crate::a::*;",
        "#[command(about = crate::a::ABOUT)] struct B;",
        "mod inner { use super::super::a::A; }",
        "#[cfg(test)] fn only_for_tests() {} use crate::a::A;",
    ] {
        assert_ne!(
            circles(&[("a.rs", "use crate::b::B;"), ("b.rs", text)]),
            "",
            "{text}"
        );
    }
}

#[test]
fn a_subfolder_counts_as_a_whole() {
    let sources = [
        ("a.rs", "use crate::x::b::B;"),
        ("x/b.rs", ""),
        ("x/c.rs", "use crate::a::A;"),
    ];
    assert!(circles(&sources).contains("x -> a.rs"));
}

#[test]
fn a_re_export_leads_to_the_file_that_defines_the_item() {
    let parent = ("x/mod.rs", "pub use self::a::A; pub use b::b;");
    let child = ("x/a.rs", "use super::b;");
    assert_eq!(circles(&[parent, child, ("x/b.rs", "")]), "");
    assert!(circles(&[parent, child, ("x/b.rs", "use super::A;")]).contains("b.rs -> a.rs"));
}

#[test]
fn a_parent_may_not_use_a_child_that_uses_its_items() {
    let child = ("x/a.rs", "use super::Shared;");
    let offers = "pub use self::a::A; pub struct Shared; fn f(a: u8) -> u8 { a }";
    assert_eq!(circles(&[("x/mod.rs", offers), child]), "");
    let uses = "pub use self::a::A; pub struct Shared(A);";
    assert!(circles(&[("x/mod.rs", uses), child]).contains("mod.rs -> a.rs"));
}

#[test]
fn test_code_may_form_circles() {
    for text in [
        "#[cfg(test)] mod tests { use crate::a::A; }",
        "#[cfg(test)] use crate::a::A;",
        "impl B { #[cfg(all(test, unix))] fn f(_: crate::a::A) {} }",
    ] {
        assert_eq!(
            circles(&[("a.rs", "use crate::b::B;"), ("b.rs", text)]),
            "",
            "{text}"
        );
    }
}

#[test]
fn only_a_whole_test_file_may_break_the_order() {
    let import = "use crate::render::Table;";
    let render = ("render/mod.rs", "");
    let whole_file = [
        render,
        ("model/mod.rs", "#[cfg(test)] mod tests;"),
        ("model/tests.rs", import),
    ];
    assert_eq!(faults("tracer-analysis/src", &whole_file), "");
    let inline = format!("#[cfg(test)] mod tests {{ {import} }}");
    assert_ne!(
        faults("tracer-analysis/src", &[render, ("model/mod.rs", &inline)]),
        ""
    );
}

#[test]
fn a_module_whose_file_depends_on_the_system_is_no_item_of_its_parent() {
    let parent = (
        "x/mod.rs",
        "#[cfg_attr(unix, path = \"unix.rs\")] mod system; use self::a::A;",
    );
    let child = ("x/a.rs", "fn f() { super::system::f() }");
    assert_eq!(circles(&[parent, child, ("x/unix.rs", "")]), "");
    assert!(circles(&[parent, child, ("x/unix.rs", "use super::A;")]).contains("a.rs -> unix.rs"));
}

#[test]
fn items_inside_a_macro_count() {
    let text = "cfg_if! { if #[cfg(unix)] { use crate::{a::A}; } }";
    assert_ne!(circles(&[("a.rs", "use crate::b::B;"), ("b.rs", text)]), "");
}
