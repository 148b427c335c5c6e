//! Reads a file's content, gzipped or not, within the limits on size.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{Encoding, UTF_8};
use flate2::read::MultiGzDecoder;
use serde_json::error::Category;

use super::fs::open_regular;
use crate::model::Diagnostic;

/// The limit on what is read into memory at once.
pub const MAX_BYTES: u64 = 4 << 30;
/// The limit on what a gzipped timeline is unpacked to, on disk.
const MAX_LARGE_BYTES: u64 = 256 << 30;
/// Traces shrink 10 to 40 times. Unpacking stops as soon as what has been read of a file grows far more.
const MAX_GROWTH: u64 = 100;
/// A file may unpack to this size however small it is.
const ALWAYS_ALLOWED_BYTES: u64 = 64 << 20;
/// The limits are checked each time that this much has been unpacked.
const CHECK_INTERVAL_BYTES: u64 = 16 << 20;
/// This is enough for a table's titles and header.
const HEAD_BYTES: u64 = 4096;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// An open file that is unpacked as it is read, if it is gzipped.
pub struct Content {
    file: File,
    pub is_gzipped: bool,
    /// The size on disk.
    pub file_bytes: u64,
}

/// The content of a text file.
pub struct FileText {
    pub text: String,
    /// The file is gzipped and ends early. The text is what comes before that.
    pub is_cut_off: bool,
}

/// Looks for some bytes in all that is written to it.
struct StreamSearch<'a> {
    wanted: &'a [u8],
    /// The end of what was written, in which a match may have begun.
    window: Vec<u8>,
    is_found: bool,
}

impl Write for StreamSearch<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.window.extend_from_slice(bytes);
        self.is_found = memchr::memmem::find(&self.window, self.wanted).is_some();
        self.window
            .drain(..self.window.len().saturating_sub(self.wanted.len()));
        Ok(if self.is_found { 0 } else { bytes.len() })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Content {
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = open_regular(path)?;
        let file_bytes = file.metadata()?.len();
        let mut magic = [0; 2];
        let is_gzipped = file.read_exact(&mut magic).is_ok() && magic == GZIP_MAGIC;
        Ok(Self {
            file,
            is_gzipped,
            file_bytes,
        })
    }

    /// The first bytes of the content, by which its format is recognised.
    pub fn head(&self) -> Result<Vec<u8>> {
        let mut head = Vec::new();
        match self.reader()?.take(HEAD_BYTES).read_to_end(&mut head) {
            // The reader of the format decides what a file that is cut off is good for.
            Err(error) if error.kind() != ErrorKind::UnexpectedEof || head.is_empty() => {
                Err(self.explain(error))
            }
            _ => Ok(head),
        }
    }

    /// A file that holds the unpacked content, positioned at its start.
    pub fn into_unpacked_file(self) -> Result<File> {
        let (file, is_cut_off) = self.unpack_up_to_cut(MAX_BYTES)?;
        ensure!(!is_cut_off, cut_off());
        Ok(file)
    }

    /// Like [`Self::into_unpacked_file`], for content that is read in parts. Also returns whether the gzip data ends early.
    pub fn into_large_unpacked_file(self) -> Result<(File, bool)> {
        self.unpack_up_to_cut(MAX_LARGE_BYTES)
    }

    fn unpack_up_to_cut(self, max_bytes: u64) -> Result<(File, bool)> {
        let mut is_cut_off = false;
        let mut file = if self.is_gzipped {
            let mut unpacked = tempfile::tempfile()?;
            is_cut_off = !self.copy_up_to_cut(&mut unpacked, max_bytes)?;
            unpacked
        } else {
            self.file
        };
        file.rewind()?;
        Ok((file, is_cut_off))
    }

    pub fn copy_to(&self, out: &mut impl Write) -> Result<()> {
        ensure!(self.copy_up_to_cut(out, MAX_BYTES)?, cut_off());
        Ok(())
    }

    /// Returns false if the gzip data ends early.
    fn copy_up_to_cut(&self, out: &mut impl Write, max_bytes: u64) -> Result<bool> {
        let mut reader = self.reader()?;
        let mut total_bytes = 0;
        loop {
            let mut portion = reader.by_ref().take(CHECK_INTERVAL_BYTES);
            let copied = match io::copy(&mut portion, out) {
                Ok(0) => return Ok(true),
                Ok(copied) => copied,
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(false),
                Err(error) => return Err(self.explain(error)),
            };
            total_bytes += copied;
            check_size_against(total_bytes, max_bytes)?;
            let packed_bytes = (&self.file).stream_position()?;
            ensure!(
                total_bytes <= ALWAYS_ALLOWED_BYTES.max(packed_bytes.saturating_mul(MAX_GROWTH)),
                Diagnostic::new(format!(
                    "it unpacks to over {MAX_GROWTH} times its size, which is the limit"
                ))
                .with_advice("If it is a real capture, unpack it first.")
            );
        }
    }

    /// Whether the content has these bytes anywhere before its end, or before it is damaged.
    pub fn contains(&self, wanted: &[u8]) -> bool {
        let mut search = StreamSearch {
            wanted,
            window: Vec::new(),
            is_found: false,
        };
        // The search ends the copy with an error as soon as it succeeds.
        let _ = self.copy_to(&mut search);
        search.is_found
    }

    /// Decodes the content as UTF-8, or as its byte order mark says.
    fn text(&self) -> Result<FileText> {
        check_size(self.file_bytes)?;
        let mut bytes = Vec::with_capacity(self.file_bytes as usize);
        let is_cut_off = !self.copy_up_to_cut(&mut bytes, MAX_BYTES)?;
        Ok(FileText {
            text: text_of(bytes),
            is_cut_off,
        })
    }

    fn reader(&self) -> io::Result<Box<dyn Read + '_>> {
        (&self.file).rewind()?;
        if self.is_gzipped {
            Ok(Box::new(MultiGzDecoder::new(&self.file)))
        } else {
            Ok(Box::new(&self.file))
        }
    }

    fn explain(&self, error: io::Error) -> anyhow::Error {
        match error.kind() {
            ErrorKind::UnexpectedEof => cut_off().into(),
            ErrorKind::InvalidInput | ErrorKind::InvalidData if self.is_gzipped => {
                bad_copy("its gzip data is damaged").into()
            }
            ErrorKind::StorageFull => Diagnostic::new("there is no room to unpack it")
                .with_advice("Set TMPDIR to a directory with room, or unpack it first.")
                .into(),
            _ => error.into(),
        }
    }
}

/// Fails if this is too much to read into memory.
pub fn check_size(bytes: u64) -> Result<()> {
    check_size_against(bytes, MAX_BYTES)
}

fn check_size_against(bytes: u64, max_bytes: u64) -> Result<()> {
    ensure!(
        bytes <= max_bytes,
        Diagnostic::new(format!(
            "it holds more than {} GiB, which is the limit",
            max_bytes >> 30
        ))
        .with_advice("Capture fewer steps.")
    );
    Ok(())
}

/// Decodes UTF-8, or what a byte order mark says. Invalid bytes are replaced.
pub fn decode(bytes: &[u8]) -> String {
    let (text, ..) = UTF_8.decode(bytes);
    text.into_owned()
}

/// Like [`decode`]. A timeline may have gigabytes, so valid UTF-8 is not copied.
pub fn text_of(bytes: Vec<u8>) -> String {
    if Encoding::for_bom(&bytes).is_some() {
        decode(&bytes)
    } else {
        String::from_utf8(bytes).unwrap_or_else(|error| decode(error.as_bytes()))
    }
}

/// Describes damage to a file that was probably copied badly, or too early.
pub fn bad_copy(text: impl Into<String>) -> Diagnostic {
    Diagnostic::new(text)
        .with_advice("Copy it again from where it was made, once the profiler has finished writing it.")
}

/// Describes a file that ends early.
pub fn cut_off() -> Diagnostic {
    bad_copy("it is cut off")
}

/// Reads a whole text file. An empty one is an error.
pub fn read_text(path: &Path) -> Result<String> {
    let FileText { text, is_cut_off } = read_text_up_to_cut(path)?;
    ensure!(!is_cut_off, cut_off());
    Ok(text)
}

/// Reads as much of a text file as can be unpacked. An empty one is an error.
pub fn read_text_up_to_cut(path: &Path) -> Result<FileText> {
    let content = Content::open(path)?.text()?;
    if content.text.trim_ascii().is_empty() {
        bail!(if content.is_cut_off {
            cut_off()
        } else {
            bad_copy("it is empty")
        });
    }
    Ok(content)
}

/// Reads a small JSON file. serde_json refuses more than 128 levels of nesting.
pub fn read_json(path: &Path) -> Result<serde_json::Value> {
    Ok(serde_json::from_str(&read_text(path)?).map_err(explain_json_error)?)
}

pub fn explain_json_error(error: serde_json::Error) -> Diagnostic {
    match error.classify() {
        Category::Eof => cut_off(),
        Category::Data => Diagnostic::new(error.to_string()),
        Category::Io | Category::Syntax => bad_copy(format!("it is not valid JSON: {error}")),
    }
}

/// The last part of a path, without `.gz`.
pub fn unpacked_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.trim_end_matches(".gz").into()
}

/// Names the file in the error of a result.
pub trait WhileReading<T> {
    /// Puts `cannot read PATH` before the error, if there is one.
    fn while_reading(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<anyhow::Error>> WhileReading<T> for Result<T, E> {
    fn while_reading(self, path: &Path) -> Result<T> {
        self.map_err(E::into)
            .with_context(|| format!("cannot read {}", path.display()))
    }
}
