//! Collects packets into chunks, and writes each chunk compressed.
//!
//! Every chunk is complete in itself, so whatever was flushed can be opened even if the writer is killed.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use serde::Serialize;

use super::event::{EventEncoder, EventHeader};
use super::proto::{self, TracePacket, TrackDescriptor};

/// Perfetto wants a compressed packet to stay under 512 KB.
const CHUNK_BYTES: usize = 448 << 10;
/// The packet sequence of the metadata. Each rank has a sequence of its own after it.
pub const METADATA_SEQUENCE: u32 = 1;

/// The file that all packet sequences share, and the ids that must be unique in it.
pub struct PacketWriter<W> {
    out: W,
    /// Steps are waiting to be written, so speed matters more than size.
    pub is_behind: bool,
    bytes_written: u64,
    chunk: Vec<u8>,
    last_track_uuid: u64,
    last_flow_id: u64,
}

impl<W: Write> PacketWriter<W> {
    pub fn new(out: W) -> Self {
        Self {
            out,
            is_behind: false,
            bytes_written: 0,
            chunk: Vec::new(),
            last_track_uuid: 0,
            last_flow_id: 0,
        }
    }

    pub fn bytes_written(&self) -> u64 {
        self.bytes_written
    }

    pub fn next_flow_id(&mut self) -> u64 {
        self.last_flow_id += 1;
        self.last_flow_id
    }

    pub fn write_packet(&mut self, packet: &TracePacket) -> io::Result<()> {
        prost::encoding::message::encode(proto::PACKET_FIELD, packet, &mut self.chunk);
        self.flush_if_full()
    }

    #[inline]
    pub fn write_event(&mut self, event: &mut EventEncoder, header: EventHeader) -> io::Result<()> {
        event.finish(&mut self.chunk, header);
        self.flush_if_full()
    }

    /// Writes an entry of Perfetto's `metadata` table, with its value as JSON.
    pub fn write_metadata(&mut self, name: &str, value: &impl Serialize) -> io::Result<()> {
        let entry = proto::Metadata {
            name: Some(name.into()),
            value: Some(serde_json::to_string(value)?),
        };
        self.write_packet(&TracePacket {
            sequence_id: Some(METADATA_SEQUENCE),
            chrome_events: Some(proto::MetadataBundle {
                metadata: vec![entry],
            }),
            ..TracePacket::default()
        })
    }

    /// Describes a new track, and returns its uuid.
    pub fn add_track(&mut self, sequence_id: u32, mut track: TrackDescriptor) -> io::Result<u64> {
        self.last_track_uuid += 1;
        track.uuid = Some(self.last_track_uuid);
        self.write_packet(&TracePacket {
            sequence_id: Some(sequence_id),
            track_descriptor: Some(Box::new(track)),
            ..TracePacket::default()
        })?;
        Ok(self.last_track_uuid)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        if self.chunk.is_empty() {
            return Ok(());
        }
        let mut encoder = ZlibEncoder::new(Vec::new(), self.compression());
        encoder.write_all(&self.chunk)?;
        self.chunk.clear();
        let packet = TracePacket {
            compressed_packets: Some(encoder.finish()?),
            ..TracePacket::default()
        };
        let mut bytes = Vec::new();
        prost::encoding::message::encode(proto::PACKET_FIELD, &packet, &mut bytes);
        self.out.write_all(&bytes)?;
        self.bytes_written += bytes.len() as u64;
        self.out.flush()
    }

    fn flush_if_full(&mut self) -> io::Result<()> {
        if self.chunk.len() >= CHUNK_BYTES {
            self.flush()?;
        }
        Ok(())
    }

    fn compression(&self) -> Compression {
        if self.is_behind {
            Compression::fast()
        } else if self.chunk.len() >= CHUNK_BYTES {
            // A full chunk means a busy job, and then keeping up matters more than a tenth of the size.
            Compression::new(2)
        } else {
            Compression::default()
        }
    }
}
