//! Host files: the lists of MPI and DeepSpeed, and tables as a spreadsheet saves them.
//!
//! Every word that comes out of here is given to ssh, so a line that could be read in two ways is refused.

use std::collections::HashSet;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tracer_analysis::model::Diagnostic;

use super::host_list::{expand_for_ssh, is_number};

const MAX_FILE_BYTES: u64 = 4 << 20;
const DELIMITERS: [u8; 4] = *b"\t;,|";
/// Besides white space, these part the words of a list.
const SEPARATORS: &str = ",;|\"'，；、";
/// Titles of the column of hosts, the best first, with only their letters and in lower case.
const TITLES: [&str; 19] = [
    "host",
    "hosts",
    "hostname",
    "hostnames",
    "nodename",
    "nodes",
    "nodelist",
    "主机",
    "主机名",
    "节点",
    "节点名",
    "ip",
    "ipaddress",
    "hostip",
    "ip地址",
    "address",
    "node",
    "server",
    "machine",
];
/// These are titles only beside others, as a host could have such a name.
const LIKELY_NAMES: [&str; 3] = ["node", "server", "machine"];
const TOTALS: [&str; 6] = ["total", "totals", "grandtotal", "sum", "合计", "总计"];
const USE_A_HEADER: &str =
    "Put one host on each line, or add a header that calls the hosts' column \"host\".";

struct Line<'a> {
    number: usize,
    text: &'a str,
}

struct Header {
    /// `None` for white space.
    delimiter: Option<u8>,
    column: usize,
    columns: usize,
}

pub fn read(path: &Path) -> Result<Vec<String>> {
    let file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!(
                Diagnostic::new("there is no such file")
                    .with_advice("Check the directory. For a host of that name, write USER@NAME.")
            )
        }
        file => file?,
    };
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "it is too large to be a list of hosts"
    );
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(
        !text.contains('\0'),
        Diagnostic::new("it is not UTF-8 text")
            .with_advice("Save it as text or CSV in UTF-8, with a host on each line.")
    );
    let hosts = parse(&text)?;
    ensure!(
        !hosts.is_empty(),
        Diagnostic::new("it lists no host").with_advice("Put a host on each line.")
    );
    Ok(hosts)
}

fn parse(text: &str) -> Result<Vec<String>> {
    let text = text.replace("\r\n", "\n");
    let mut lines = Vec::new();
    for (line, number) in text.split(['\n', '\r']).zip(1..) {
        let text = line.split('#').next().unwrap_or_default();
        // Excel may name its delimiter in a line of its own.
        if !words(text).is_empty() && !text.starts_with("sep=") {
            lines.push(Line { number, text });
        }
    }

    let found = lines
        .iter()
        .enumerate()
        .find_map(|(at, line)| Some((at, Header::of(line.text)?)));
    let mut hosts = Vec::new();
    if let Some((at, header)) = found {
        let is_title = |line: &&Line| {
            header
                .cells(line.text)
                .iter()
                .filter(|cell| !cell.is_empty())
                .count()
                == 1
        };
        if let Some(line) = lines[..at]
            .iter()
            .find(|line| header.columns == 1 || !is_title(line))
        {
            bail!(
                Diagnostic::new(format!(
                    "line {} comes before the header in line {}",
                    line.number, lines[at].number
                ))
                .with_advice("Remove it, or begin it with #.")
            );
        }
        // Tables that were joined have their header again.
        for line in lines[at + 1..].iter().filter(|line| line.text != lines[at].text) {
            hosts.extend(
                header
                    .hosts_in(line.text)
                    .with_context(|| format!("line {}", line.number))?,
            );
        }
    } else {
        refuse_unknown_header(&lines)?;
        let is_table = is_table(&lines);
        for line in &lines {
            hosts
                .extend(hosts_in_list(line.text, is_table).with_context(|| format!("line {}", line.number))?);
        }
    }
    Ok(hosts)
}

/// A comma inside a pattern's brackets parts nothing.
fn words(line: &str) -> Vec<&str> {
    let mut is_in_brackets = false;
    let is_separator = |c: char| {
        is_in_brackets = c == '[' || (is_in_brackets && c != ']');
        !is_in_brackets && (c.is_whitespace() || SEPARATORS.contains(c))
    };
    line.split(is_separator).filter(|word| !word.is_empty()).collect()
}

fn letters(cell: &str) -> String {
    cell.to_lowercase()
        .chars()
        .filter(|c| c.is_alphanumeric())
        .collect()
}

/// A line's bare numbers, and its other words. Settings such as `slots=8` say nothing to us.
fn counts_and_names(line: &str) -> (Vec<&str>, Vec<&str>) {
    let words = words(line);
    let is_setting =
        |at: &usize| words[*at].contains('=') || words.get(at + 1).is_some_and(|next| next.starts_with('='));
    let before_settings = &words[..(1..words.len()).find(is_setting).unwrap_or(words.len())];
    before_settings.iter().partition(|word| is_number(word))
}

/// In a table, only one word of a row is a host.
fn hosts_in_list(line: &str, is_table: bool) -> Result<Vec<String>> {
    let (counts, names) = counts_and_names(line);
    match names[..] {
        [] => expand_for_ssh(&counts.join(",")),
        [name] if !counts.is_empty() && TOTALS.contains(&&*letters(name)) => Ok(Vec::new()),
        [first, second, ..] if is_table || !counts.is_empty() => {
            bail!(
                Diagnostic::new(format!(
                    "it is a row of a table, in which {first:?} or {second:?} could be the host"
                ))
                .with_advice(USE_A_HEADER)
            )
        }
        _ => expand_for_ssh(&names.join(",")),
    }
}

/// A table shows itself by a column of counts, or by a word that comes again beside other hosts.
fn is_table(lines: &[Line]) -> bool {
    let mut later_words = HashSet::new();
    lines.iter().any(|line| {
        let (counts, names) = counts_and_names(line.text);
        let has_columns = line.text.bytes().any(|byte| DELIMITERS.contains(&byte));
        (has_columns && !counts.is_empty()) || names.into_iter().skip(1).any(|word| !later_words.insert(word))
    })
}

/// Words with no digit, above lines that all have a count, are titles.
fn refuse_unknown_header(lines: &[Line]) -> Result<()> {
    let [first, rest @ ..] = lines else { return Ok(()) };
    let has_count = |line: &Line| line.text.contains('=') || words(line.text).into_iter().any(is_number);
    let has_titles = words(first.text).len() > 1 && !first.text.contains(|c: char| c.is_ascii_digit());
    ensure!(
        !(has_titles && !rest.is_empty() && rest.iter().all(has_count)),
        Diagnostic::new(format!(
            "line {} looks like a title or a header, and names no column of hosts",
            first.number
        ))
        .with_advice(USE_A_HEADER)
    );
    Ok(())
}

impl Header {
    fn of(line: &str) -> Option<Self> {
        let delimiter = DELIMITERS
            .into_iter()
            .find(|delimiter| line.as_bytes().contains(delimiter));
        let mut header = Self {
            delimiter,
            column: 0,
            columns: 0,
        };
        let cells = header.cells(line);
        if line.contains('=') || cells.iter().any(|cell| is_number(cell)) {
            return None;
        }
        let titles: Vec<String> = cells.iter().map(|cell| letters(cell)).collect();
        let is_among_hosts = titles.iter().filter(|it| !it.is_empty()).count() == 1
            || line.contains(|c: char| c.is_ascii_digit());
        let mut known = TITLES
            .iter()
            .filter(|title| !(is_among_hosts && LIKELY_NAMES.contains(title)));
        header.column = known.find_map(|known| titles.iter().position(|title| title == known))?;
        header.columns = cells.len();
        Some(header)
    }

    fn cells(&self, line: &str) -> Vec<String> {
        let Some(delimiter) = self.delimiter else {
            return words(line).into_iter().map(String::from).collect();
        };
        let mut reader = csv::ReaderBuilder::new()
            .has_headers(false)
            .delimiter(delimiter)
            .from_reader(line.as_bytes());
        let record = reader.records().next().and_then(Result::ok).unwrap_or_default();
        record.iter().map(|cell| cell.trim().into()).collect()
    }

    fn hosts_in(&self, line: &str) -> Result<Vec<String>> {
        let cells = self.cells(line);
        let is_total = cells
            .iter()
            .find(|cell| !cell.is_empty())
            .is_some_and(|cell| TOTALS.contains(&&*letters(cell)));
        if is_total {
            return Ok(Vec::new());
        }
        if self.columns == 1 {
            return hosts_in_list(line, false);
        }
        // A title or a cell of several words would shift the columns after it.
        ensure!(
            self.delimiter.is_some() || self.column == 0 || cells.len() == self.columns,
            Diagnostic::new("it has not as many words as the header")
                .with_advice("Part the columns with commas.")
        );
        match words(cells.get(self.column).map_or("", String::as_str))[..] {
            [host] => expand_for_ssh(host),
            _ => bail!(
                Diagnostic::new(format!(
                    "column {} does not hold one host or pattern",
                    self.column + 1
                ))
                .with_advice("Mend that line, or begin it with #.")
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(bytes: impl AsRef<[u8]>) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read(file.path())
            .map(|hosts| hosts.join(" "))
            .map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn lists_are_read_as_people_write_them() {
        let text = "\u{feff}# GPUs\r\na slots=8 max_slots=8\r\n\r\n  b:8 # spare\nc\tslots = 4\nd 8\nfe80::1\ne[1,2] f";
        assert_eq!(hosts(text).unwrap(), "a b c d fe80::1 e1 e2 f");
        assert_eq!(
            hosts("server\nnode\n10.0.0.1; 10.0.0.2，b").unwrap(),
            "server node 10.0.0.1 10.0.0.2 b"
        );
    }

    #[test]
    fn a_table_gives_only_its_hosts() {
        let tables = [
            "host,slots\nn1,8\nn2,8\n",
            "n1,1.6E+01\nn2,8.0,,\n,,\n",
            "1|n1|8\n2|n2|8",
            "\"n1\";\"8\"\n\"n2\";slots=8",
            "Hostname\nn1\nn2",
            "HOST  SLOTS\nn1    8\nn2    8",
            "sep=;\nOur cluster;;\n\nSlots;Host name;Note\n8;n1;\"new; fast\"\n8;n2;\nTotal;;16",
            "ip\thost\tchip\n10.0.0.1\tn1\t910B\nip\thost\tchip\n10.0.0.2\tn2\t910B",
            "node,npus\n\"n[1,2]\",8",
            "主机名,卡数\nn1,8\nn2,8\n合计,16",
        ];
        for table in tables {
            assert_eq!(hosts(table).as_deref(), Ok("n1 n2"), "{table}");
            let utf16: Vec<u8> = format!("\u{feff}{table}")
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect();
            assert_eq!(hosts(utf16).as_deref(), Ok("n1 n2"), "{table}");
        }
    }

    #[test]
    fn what_could_be_read_in_two_ways_is_refused_with_its_line() {
        let cases = [
            ("a\nslots=8", "line 2"),
            ("a\n8", "line 2: 8 is a number"),
            ("n1,8\nn2,NaN", "line 2: it is a row of a table"),
            ("n1,910B\nn2,910B", "line 1: it is a row of a table"),
            (
                "IP address  Host  Chip\n10.0.0.1  n1  910B",
                "line 2: it has not as many words",
            ),
            ("n1,910B,8", "line 1: it is a row of a table"),
            ("worker,cards\nn1,8", "line 1 looks like a title or a header"),
            ("n1\nhost\nn2", "line 1 comes before the header"),
            ("host,slots\nn1,8\n,8", "line 3: column 1"),
            ("host,slots\nn1,8\nExported by the admin", "line 3: column 1"),
            ("host,slots\n", "it lists no host"),
        ];
        for (text, message) in cases {
            assert!(
                hosts(text).is_err_and(|error| error.starts_with(message)),
                "{text}: {:?}",
                hosts(text)
            );
        }
    }
}
