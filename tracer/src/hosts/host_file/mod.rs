//! Host files: the lists of MPI and DeepSpeed, and tables as a spreadsheet saves them.
//!
//! Every word that comes out of here is given to ssh, so a line that could be read in two ways is refused.

mod list;
mod table;
mod words;

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use tracer_analysis::model::Diagnostic;

use self::table::Header;
use self::words::{Line, words};

const MAX_FILE_BYTES: u64 = 4 << 20;

/// The hosts that a file lists, with its patterns expanded.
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

    for (index, line) in lines.iter().enumerate() {
        if let Some(header) = Header::of(line.text) {
            return table::hosts(&lines, index, &header);
        }
    }
    list::hosts(&lines)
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
