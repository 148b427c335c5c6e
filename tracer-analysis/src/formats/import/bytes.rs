//! A file's content, gzipped or not, within the limits on size.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use encoding_rs::{Encoding, UTF_8};
use flate2::read::MultiGzDecoder;

use crate::formats::fs::open_regular;
use crate::model::Diagnostic;

const MAX_BYTES: u64 = 4 << 30;
/// Traces shrink 10 to 40 times. A file is given up on as soon as what has been read of it grows far more.
const MAX_GROWTH: u64 = 100;
const ALWAYS_ALLOWED_BYTES: u64 = 64 << 20;
const PIECE_BYTES: u64 = 16 << 20;

pub struct Content {
    pub file: File,
    pub is_gzipped: bool,
    size: u64,
}

impl Content {
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = open_regular(path)?;
        let metadata = file.metadata()?;
        let mut magic = [0; 2];
        let is_gzipped = file.read_exact(&mut magic).is_ok() && magic == [0x1f, 0x8b];
        file.rewind()?;
        Ok(Self {
            file,
            is_gzipped,
            size: metadata.len(),
        })
    }

    /// Enough for a table's titles and header.
    pub fn head(&self) -> Result<Vec<u8>> {
        let mut head = Vec::new();
        self.reader()?
            .take(4096)
            .read_to_end(&mut head)
            .map_err(|error| self.explain(error))?;
        Ok(head)
    }

    /// UTF-8, or what a byte order mark says.
    pub fn text(&self) -> Result<String> {
        self.check_size(self.size)?;
        let mut bytes = Vec::with_capacity(self.size as usize);
        self.copy_to(&mut bytes)?;
        let decoded = |bytes: &[u8]| UTF_8.decode(bytes).0.into_owned();
        Ok(match Encoding::for_bom(&bytes) {
            Some(_) => decoded(&bytes),
            None => String::from_utf8(bytes).unwrap_or_else(|error| decoded(error.as_bytes())),
        })
    }

    pub fn copy_to(&self, out: &mut impl Write) -> Result<()> {
        let (mut reader, mut size) = (self.reader()?, 0);
        loop {
            let copied =
                io::copy(&mut reader.by_ref().take(PIECE_BYTES), out).map_err(|error| self.explain(error))?;
            if copied == 0 {
                return Ok(());
            }
            size += copied;
            self.check_size(size)?;
            ensure!(
                size <= ALWAYS_ALLOWED_BYTES.max((&self.file).stream_position()?.saturating_mul(MAX_GROWTH)),
                Diagnostic::new(format!(
                    "it unpacks to over {MAX_GROWTH} times its size, which is the limit"
                ))
                .with_advice("If it is a real capture, unpack it first.")
            );
        }
    }

    fn check_size(&self, size: u64) -> Result<()> {
        ensure!(
            size <= MAX_BYTES,
            Diagnostic::new(format!(
                "it holds more than {} GiB, which is the limit",
                MAX_BYTES >> 30
            ))
            .with_advice("Capture fewer steps.")
        );
        Ok(())
    }

    fn reader(&self) -> io::Result<Box<dyn Read + '_>> {
        (&self.file).rewind()?;
        Ok(if self.is_gzipped {
            Box::new(MultiGzDecoder::new(&self.file))
        } else {
            Box::new(&self.file)
        })
    }

    fn explain(&self, error: io::Error) -> anyhow::Error {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => anyhow!(Diagnostic::new("it is cut off").with_advice(COPY_AGAIN)),
            io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData if self.is_gzipped => {
                anyhow!(Diagnostic::new("its gzip data is damaged").with_advice(COPY_AGAIN))
            }
            _ => error.into(),
        }
    }
}

pub const COPY_AGAIN: &str =
    "Copy it again from where it was made, once the profiler has finished writing it.";

pub fn text_of(path: &Path) -> Result<String> {
    let text = Content::open(path)?.text()?;
    ensure!(
        !text.trim_ascii().is_empty(),
        Diagnostic::new("it is empty").with_advice(COPY_AGAIN)
    );
    Ok(text)
}

/// Of a small file. serde_json refuses more than 128 levels.
pub fn json_of(path: &Path) -> Result<serde_json::Value> {
    serde_json::from_str(&text_of(path)?).map_err(explain_json)
}

pub fn explain_json(error: serde_json::Error) -> anyhow::Error {
    match error.classify() {
        serde_json::error::Category::Eof => anyhow!(Diagnostic::new("it is cut off").with_advice(COPY_AGAIN)),
        serde_json::error::Category::Data => anyhow!("{error}"),
        _ => anyhow!(Diagnostic::new(format!("it is not valid JSON: {error}")).with_advice(COPY_AGAIN)),
    }
}
