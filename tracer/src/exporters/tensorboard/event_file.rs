//! The format of TensorBoard's event files: protobuf messages, each framed as a TFRecord.

use std::fs::File;
use std::io::Write;

use anyhow::Result;
use prost::Message;
use tracer_analysis::model::Time;

use crate::exporters::directory::Directory;

const FILE_NAME: &str = "tfevents.pb";
const FILE_VERSION: &str = "brain.Event:2";
/// TFRecord masks a checksum by rotating it and adding this.
const CHECKSUM_MASK: u32 = 0xa282_ead8;

/// The file to which one run's events are appended.
pub(super) struct EventFile {
    file: File,
    /// The number of summaries that have been added.
    points: i64,
}

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<SummaryValue>,
}

/// A scalar or a histogram, with the tag under which TensorBoard shows it.
#[derive(Message)]
pub(super) struct SummaryValue {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
    #[prost(message, optional, tag = "5")]
    histogram: Option<Histogram>,
}

#[derive(Message)]
struct Histogram {
    #[prost(double, tag = "1")]
    min: f64,
    #[prost(double, tag = "2")]
    max: f64,
    #[prost(double, tag = "3")]
    count: f64,
    /// The upper limit of each bucket.
    #[prost(double, repeated, tag = "6")]
    limits: Vec<f64>,
    #[prost(double, repeated, tag = "7")]
    buckets: Vec<f64>,
}

impl SummaryValue {
    pub fn scalar(tag: impl Into<String>, value: f64) -> Self {
        Self {
            tag: tag.into(),
            simple_value: Some(value as f32),
            histogram: None,
        }
    }

    /// The buckets divide the range from -1 to 1 evenly.
    pub fn histogram(tag: String, buckets: &[f64]) -> Self {
        let upper_limit = |bucket: usize| 2.0 * bucket as f64 / buckets.len() as f64 - 1.0;
        let histogram = Histogram {
            min: -1.0,
            max: 1.0,
            count: buckets.iter().sum(),
            limits: (1..=buckets.len()).map(upper_limit).collect(),
            buckets: buckets.to_vec(),
        };
        Self {
            tag,
            simple_value: None,
            histogram: Some(histogram),
        }
    }
}

impl EventFile {
    /// Starts a new file in a run's directory.
    pub fn create(directory: &Directory, time: Time) -> Result<Self> {
        // TensorBoard reads a run's files in the order of their names.
        let name = if directory.pinned(FILE_NAME).exists() {
            format!("{FILE_NAME}.{time}")
        } else {
            FILE_NAME.into()
        };
        Self::begin(directory.append_to(&name)?, time)
    }

    /// Starts the events in a file that is open for appending.
    pub fn begin(file: File, time: Time) -> Result<Self> {
        let mut created = Self { file, points: 0 };
        created.write(&Event {
            wall_time: time as f64 / 1e9,
            file_version: Some(FILE_VERSION.into()),
            ..Event::default()
        })?;
        Ok(created)
    }

    /// With no `step`, the summaries of the file are numbered from 0.
    pub fn add_summary(&mut self, time: Time, step: Option<i64>, values: Vec<SummaryValue>) -> Result<()> {
        let event = Event {
            wall_time: time as f64 / 1e9,
            step: step.unwrap_or(self.points),
            file_version: None,
            summary: Some(Summary { values }),
        };
        self.points += 1;
        self.write(&event)
    }

    fn write(&mut self, event: &Event) -> Result<()> {
        let payload = event.encode_to_vec();
        let length = (payload.len() as u64).to_le_bytes();
        let record = [&length[..], &checksum(&length), &payload, &checksum(&payload)].concat();
        let length_before = self.file.metadata()?.len();
        if let Err(error) = self.file.write_all(&record) {
            // TensorBoard would stop reading at a record that was only partly written.
            let _ = self.file.set_len(length_before);
            return Err(error.into());
        }
        Ok(())
    }
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes)
        .rotate_right(15)
        .wrapping_add(CHECKSUM_MASK)
        .to_le_bytes()
}
