//! `--lang zh`: the answers are in Chinese, and what programs read stays as it is.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use harness::{Job, Outcome, Tracer, require, settings};
use serde_json::Value;

/// Words that an English sentence has, and that no name, flag or path has between spaces.
const ENGLISH_WORDS: [&str; 10] = [
    "the", "of", "is", "are", "and", "its", "with", "that", "for", "than",
];

#[track_caller]
fn assert_chinese(text: &str) {
    assert!(text.contains('。'), "{text}");
    for line in text.lines() {
        let english = line
            .split(' ')
            .find(|word| ENGLISH_WORDS.contains(&&*word.to_lowercase()));
        assert_eq!(english, None, "in: {line}");
        assert!(!line.contains("%{"), "in: {line}");
    }
}

fn on_real(arguments: &str, names: &[&str]) -> Outcome {
    let paths = names.iter().map(|name| settings::real_data().unwrap().join(name));
    paths.fold(Tracer::new(arguments), Tracer::arg).run()
}

#[test]
fn reports_on_real_captures_are_in_chinese_and_their_json_is_unchanged() {
    require!(RealData);
    for name in [
        "alexnet-text-level1",
        "pipeline-llm",
        "cluster-16-ranks",
        "stage-imbalance",
        "graph-mode",
    ] {
        assert_chinese(&on_real("report --lang zh", &[name]).stdout);
    }
    let sides = ["alexnet-text-level1", "alexnet-db-level1"];
    assert_chinese(&on_real("compare --lang zh", &sides).stdout);

    let both = on_real("report --lang zh_CN.UTF-8 --json --html page.html", &sides[..1]);
    assert_eq!(both.stdout, on_real("report --json", &sides[..1]).stdout);
    let page = fs::read_to_string(both.directory().join("page.html")).unwrap();
    assert!(page.contains(r#"<html lang="zh-CN">"#) && page.contains("建议："));
    on_real("report --lang fr", &sides[..1])
        .expect_status(2)
        .expect_message("en or zh");
}

#[test]
fn the_verdict_on_a_dead_job_is_in_chinese_and_the_ticket_keeps_its_json() {
    require!(RealData);
    for name in ["job-a", "job-b", "job-c", "job-d", "job-e"] {
        let logs = format!("dead-jobs/{name}");
        let outcome = on_real("diagnose --lang zh -o ticket", &[&logs]);
        // The lines of evidence are quoted from the logs.
        let verdict = outcome.stdout.lines().take_while(|line| !line.starts_with(' '));
        assert_chinese(&verdict.collect::<Vec<_>>().join("\n"));

        let stored = fs::read(outcome.directory().join("ticket/diagnosis.json")).unwrap();
        let stored: Value = serde_json::from_slice(&stored).unwrap();
        assert_eq!(stored, on_real("diagnose --json -o ticket", &[&logs]).json());
    }
}

#[test]
fn a_live_jobs_verdict_is_in_chinese_and_its_trace_is_not() {
    require!(Root);
    let job = Job::trainer("--ranks 4 --slow-rank 2 --slow-cause device").start();
    let outcome = Tracer::attach(&job, "--iterations 2")
        .env("NPU_TRACE_LANG", "zh")
        .run()
        .expect_status(0);
    let hang = Tracer::on(job.pid(), "hang", "--lang zh").run().expect_status(0);
    job.finish();

    assert_chinese(&outcome.stdout);
    assert!(outcome.stdout.contains("rank 2 是慢卡。"), "{}", outcome.stdout);
    assert_chinese(&hang.stdout);
    let trace = format!("{:?}", outcome.trace().overlay);
    assert!(trace.contains("holds the others up") && !trace.contains("拖慢"));
}

/// The text of all source files below a directory, with the continued lines of string literals joined.
fn source_below(directory: &Path) -> String {
    let mut source = String::new();
    for path in fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        if path.is_dir() {
            source += &source_below(&path);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(path).unwrap();
            source.extend(text.split("\\\n").map(str::trim_start));
        }
    }
    source
}

fn literal_at(source: &str) -> Option<String> {
    serde_json::Deserializer::from_str(source)
        .into_iter()
        .next()?
        .ok()
}

/// The literals that follow `call`, directly or as the value of a constant.
fn arguments_of(call: &str, source: &str) -> Vec<String> {
    let mut literals = Vec::new();
    let starts = source.match_indices(call).map(|(start, _)| start);
    for start in starts.filter(|start| !source[..*start].ends_with(char::is_alphabetic)) {
        let argument = &source[start + call.len()..];
        let name = argument
            .split([')', ','])
            .next()
            .unwrap()
            .rsplit("::")
            .next()
            .unwrap();
        let constant = source.split_once(&format!("const {name}: &str ="));
        literals.extend(literal_at(constant.map_or(argument, |(_, value)| value)));
    }
    literals
}

fn placeholders(text: &str) -> BTreeSet<&str> {
    text.split('{')
        .skip(1)
        .filter_map(|rest| Some(rest.split_once('}')?.0))
        .collect()
}

#[test]
fn every_text_has_its_translation_and_every_translation_has_its_text() {
    let repository = settings::repository();
    let source =
        source_below(&repository.join("tracer-analysis/src")) + &source_below(&repository.join("tracer/src"));
    let catalogue = fs::read_to_string(repository.join("tracer-analysis/locales/zh-CN.yml")).unwrap();
    let entries: Vec<&str> = catalogue.lines().filter(|line| line.starts_with('"')).collect();
    let entries: serde_json::Map<String, Value> =
        serde_json::from_str(&format!("{{{}}}", entries.join(","))).unwrap();

    let texts = [arguments_of("tr!(", &source), arguments_of("phrase(", &source)].concat();
    assert!(texts.len() > 1000);
    let untranslated: Vec<&String> = texts.iter().filter(|text| !entries.contains_key(*text)).collect();
    assert!(untranslated.is_empty(), "{untranslated:#?}");
    for (english, chinese) in &entries {
        let chinese = chinese.as_str().unwrap();
        assert!(
            placeholders(chinese).is_subset(&placeholders(english)),
            "{english}"
        );
        assert_eq!(
            chinese.matches('{').count(),
            chinese.matches("%{").count(),
            "{english}"
        );
        // A counted noun stands alone in the source, and a state is the name of a variant.
        let in_source = |text: &str| source.contains(&Value::from(text).to_string());
        let variant = format!(
            "    {}{},",
            english.chars().next().unwrap().to_uppercase(),
            &english[1..]
        );
        assert!(
            in_source(english)
                || in_source(english.trim_start_matches("{count} "))
                || source.contains(&variant),
            "nothing says {english:?}"
        );
    }
}
