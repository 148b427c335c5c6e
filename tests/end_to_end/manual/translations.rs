//! Checks that the Chinese pages show the same commands and samples as the English ones.

use std::fs;

use harness::settings;

const TRANSLATED_PAGES: [&str; 2] = ["README", "docs/quick-start"];

/// The lines of the page's code blocks. A comment after a command is left out, because it is translated.
fn code_lines(markdown: &str) -> Vec<&str> {
    let blocks = markdown.split("```").skip(1).step_by(2);
    let lines = blocks.flat_map(str::lines);
    lines
        .map(|line| line.split(" # ").next().unwrap().trim_end())
        .collect()
}

/// The targets of the page's links, without `.zh-CN` and without the place within a page.
fn links(markdown: &str) -> Vec<String> {
    let targets = markdown
        .split("](")
        .skip(1)
        .map(|rest| rest.split([')', '#']).next().unwrap());
    let mut targets: Vec<String> = targets.map(|target| target.replace(".zh-CN", "")).collect();
    targets.sort();
    targets.dedup();
    targets
}

#[test]
fn a_chinese_page_has_the_commands_and_the_links_of_the_english_one() {
    for page in TRANSLATED_PAGES {
        let read =
            |ending| fs::read_to_string(settings::repository().join(format!("{page}{ending}"))).unwrap();
        let (english, chinese) = (read(".md"), read(".zh-CN.md"));

        assert!(code_lines(&english).len() > 10);
        assert_eq!(code_lines(&chinese), code_lines(&english), "{page}");
        assert_eq!(links(&chinese), links(&english), "{page}");
        let top: String = english.lines().take(4).collect();
        assert!(
            top.contains(".zh-CN.md)"),
            "{page} does not link its translation at the top"
        );
    }
}
