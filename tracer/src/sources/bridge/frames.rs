//! The frames that the job's Python sends. Each is a letter, a length and a payload.

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::events::PythonEvent;

pub const MAX_FRAME_BYTES: usize = 256 << 20;
const OPERATORS_LETTER: u8 = b'O';

/// The payload of one frame.
pub enum Frame<'a> {
    /// The records that the agent's operator callbacks wrote.
    Operators(&'a [u8]),
    Events(EventBatch),
}

/// The events of one frame of JSON.
#[derive(Deserialize)]
pub struct EventBatch {
    /// Everything that happened before this time has been sent.
    pub until: u64,
    /// How many events the job has had no room for, since the connection began.
    pub dropped: u64,
    pub events: Vec<PythonEvent>,
}

/// Takes the first frame off `bytes`. Returns `None` if it has not arrived in full.
pub fn take_frame<'a>(bytes: &mut &'a [u8]) -> Result<Option<Frame<'a>>> {
    let Some((&[letter, length @ ..], rest)) = bytes.split_first_chunk::<5>() else {
        return Ok(None);
    };
    let length = u32::from_le_bytes(length) as usize;
    ensure!(length <= MAX_FRAME_BYTES, "a frame is too long");
    let Some((payload, rest)) = rest.split_at_checked(length) else {
        return Ok(None);
    };
    *bytes = rest;
    if letter == OPERATORS_LETTER {
        return Ok(Some(Frame::Operators(payload)));
    }
    let batch = serde_json::from_str(&replace_lone_surrogates(payload))?;
    Ok(Some(Frame::Events(batch)))
}

/// In a file name that is not UTF-8, Python writes each bad byte as the low half of a surrogate pair. That is not JSON.
fn replace_lone_surrogates(payload: &[u8]) -> String {
    const LOW_SURROGATE: &str = "\\udc";
    let text = String::from_utf8_lossy(payload);
    let mut pieces = text.split(LOW_SURROGATE);
    let mut repaired = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let is_paired = ends_with_high_surrogate(&repaired);
        repaired.push_str(if is_paired { LOW_SURROGATE } else { "\\u00" });
        repaired.push_str(piece);
    }
    repaired
}

fn ends_with_high_surrogate(text: &str) -> bool {
    let escape_start = text.len().checked_sub("\\uXXXX".len());
    let prefix = escape_start.and_then(|start| text.get(start..start + "\\uXX".len()));
    matches!(prefix, Some("\\ud8" | "\\ud9" | "\\uda" | "\\udb"))
}

#[cfg(test)]
mod tests {
    use tracer_analysis::model::Diagnostic;

    use super::*;

    fn frame_of(event: &str) -> Vec<u8> {
        let payload = format!(r#"{{"until": 1, "dropped": 0, "events": [{event}]}}"#);
        let length = (payload.len() as u32).to_le_bytes();
        [b"J", &length[..], payload.as_bytes()].concat()
    }

    fn decode(event: &str) -> PythonEvent {
        let frame = frame_of(event);
        let Some(Frame::Events(mut batch)) = take_frame(&mut &frame[..]).unwrap() else {
            panic!("no events")
        };
        batch.events.remove(0)
    }

    #[test]
    fn a_frame_stays_unread_until_it_has_arrived_in_full() {
        let frame = frame_of(r#"{"kind": "exiting"}"#);
        let mut unread = &frame[..frame.len() - 1];

        assert!(take_frame(&mut unread).unwrap().is_none());
        assert_eq!(unread.len(), frame.len() - 1);
    }

    #[test]
    fn a_failure_has_its_advice_in_a_field_of_its_own() {
        let event = decode(r#"{"kind": "failed", "part": "count", "text": "no count", "advice": "Wait."}"#);

        let PythonEvent::Failed { text, .. } = event else {
            panic!("{event:?}")
        };
        assert_eq!(text, Diagnostic::new("no count").with_advice("Wait."));
    }

    #[test]
    fn a_file_name_that_is_not_utf8_is_read_and_a_real_surrogate_pair_is_kept() {
        let event = decode(r#"{"kind": "profiled", "directory": "\udce9\ud83d\udc4d"}"#);

        let PythonEvent::Profiled { directory } = event else {
            panic!("{event:?}")
        };
        assert_eq!(directory, "\u{e9}\u{1f44d}");
    }
}
