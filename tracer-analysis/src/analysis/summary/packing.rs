//! Turns a summary into the bytes in which it goes to another host, and back.
//!
//! Both hosts run the same build, so the format has no version. It is never stored.

use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::read::DeflateDecoder;
use flate2::write::DeflateEncoder;

use super::rank_summary::Summary;

impl Summary {
    /// All that the analysis reads of the summary, compressed.
    pub fn pack(&self) -> io::Result<Vec<u8>> {
        let mut encoder = DeflateEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(&borsh::to_vec(self)?)?;
        encoder.finish()
    }

    /// The summary that [`Self::pack`] was given. No step may be added to it.
    pub fn unpack(packed: &[u8]) -> io::Result<Self> {
        let mut bytes = Vec::new();
        DeflateDecoder::new(packed).read_to_end(&mut bytes)?;
        borsh::from_slice(&bytes)
    }
}
