//! The interface of an exporter.

use anyhow::Result;
use tracer_analysis::model::metrics::MonitorMessage;

/// One output, such as a file or a server. It runs on a thread of its own, so its methods may block.
///
/// After an error, the exporter is called again for the next message.
pub trait Exporter: Send {
    /// Writes a message, or buffers it until the next flush.
    fn export(&mut self, message: &MonitorMessage) -> Result<()>;

    /// Writes what is buffered. It is called after each interval, and within a second of any other message.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    /// The number of items that are buffered. An item is a record, a tensor's row, or any other message.
    ///
    /// Items that leave the buffer during a call that fails are counted as lost.
    fn buffered_items(&self) -> u64 {
        0
    }

    /// Whether the exporter gets [`MonitorMessage::Records`]. They are made only if some exporter wants them.
    fn wants_records(&self) -> bool {
        false
    }
}

/// The number of items in a message. Losses are counted in items.
pub(super) fn item_count(message: &MonitorMessage) -> u64 {
    match message {
        MonitorMessage::Records(_, records) => records.len() as u64,
        MonitorMessage::Tensors { rows, .. } => rows.len() as u64,
        _ => 1,
    }
}
