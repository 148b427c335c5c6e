//! Reads the commands, and the samples of their output, from the manual.
//!
//! An example is a line of an `sh` block that runs npu-trace. A `text` block that follows an `sh` block under the same
//! heading is a sample of that block's output. Such an `sh` block must hold exactly one example.

use std::fs;

use harness::settings;

/// One npu-trace command that the manual shows.
pub struct Example {
    /// The name of the page's file, without `.md`.
    pub page: String,
    /// The command line, without `sudo`, a comment or the rest of a pipeline.
    pub command: String,
    /// What the page says that the command prints on standard output.
    pub sample: Option<String>,
}

impl Example {
    /// The word after `npu-trace`, such as `attach`.
    pub fn subcommand(&self) -> &str {
        self.command.split_whitespace().nth(1).unwrap()
    }

    pub fn contains_any(&self, texts: &[&str]) -> bool {
        texts.iter().any(|text| self.command.contains(text))
    }
}

/// The examples of all pages. Those of one page are in the page's order.
pub fn examples() -> Vec<Example> {
    let mut paths: Vec<_> = fs::read_dir(settings::repository().join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
        // A translated page has the same commands, as `translations` checks.
        .filter(|path| !path.to_string_lossy().ends_with(".zh-CN.md"))
        .collect();
    paths.push(settings::repository().join("README.md"));
    paths.sort();

    let mut examples = Vec::new();
    for path in paths {
        let page = path.file_stem().unwrap().to_string_lossy();
        examples.extend(examples_of_page(&page, &fs::read_to_string(&path).unwrap()));
    }
    examples
}

fn examples_of_page(page: &str, markdown: &str) -> Vec<Example> {
    let mut examples: Vec<Example> = Vec::new();
    // How many examples the last block held. A heading resets the count.
    let mut count_in_last_block = 0;
    let mut lines = markdown.lines();
    while let Some(line) = lines.next() {
        if line.starts_with('#') {
            count_in_last_block = 0;
        }
        let Some(language) = line.strip_prefix("```") else {
            continue;
        };
        let block: Vec<&str> = lines.by_ref().take_while(|line| *line != "```").collect();
        if language == "text" && count_in_last_block > 0 {
            assert_eq!(
                count_in_last_block, 1,
                "{page}: a sample must follow a block with one command"
            );
            examples.last_mut().unwrap().sample = Some(block.join("\n"));
        }
        count_in_last_block = 0;
        if language == "sh" {
            for command in block.into_iter().filter_map(npu_trace_command) {
                examples.push(Example {
                    page: page.into(),
                    command: command.into(),
                    sample: None,
                });
                count_in_last_block += 1;
            }
        }
    }
    examples
}

fn npu_trace_command(line: &str) -> Option<&str> {
    let command = line.trim_start_matches("sudo ").split(['#', '|']).next()?.trim();
    command.starts_with("npu-trace ").then_some(command)
}
