//! Makes valid JSON of a file of trace events as profilers leave it: with spare commas, left open, or cut off.

/// Valid JSON with all the whole events of a file.
#[derive(Debug, PartialEq)]
pub struct RepairedJson {
    pub text: String,
    /// The file ended early. The format lets a bare list stay open after a whole event, so that does not count.
    pub is_cut_off: bool,
}

/// The end of the last value that is whole and is not a part of an event.
struct WholeEnd {
    length: usize,
    /// The brackets that close what is open there, innermost last.
    closers: Vec<u8>,
}

/// Removes the commas that no value follows, and closes the text after its last whole event.
///
/// Returns `None` if the text ends before any value is whole. Other damage is left for the parser to name.
pub fn repair(text: String) -> Option<RepairedJson> {
    let mut bytes = text.into_bytes();
    let is_bare_list = bytes.trim_ascii_start().starts_with(b"[");
    let depth_of_events = if is_bare_list { 1 } else { 2 };
    let mut closers = Vec::new();
    let mut whole_end = None;
    let mut pending_comma = None;
    let mut index = 0;
    while let Some(&byte) = bytes.get(index) {
        if !byte.is_ascii_whitespace()
            && let Some(comma) = pending_comma.take()
            && matches!(byte, b',' | b']' | b'}')
        {
            bytes[comma] = b' ';
        }
        match byte {
            b'"' => index = end_of_string(&bytes, index),
            b',' => pending_comma = Some(index),
            b'[' => closers.push(b']'),
            b'{' => closers.push(b'}'),
            b']' | b'}' => {
                closers.pop();
                if closers.len() <= depth_of_events {
                    whole_end = Some(WholeEnd {
                        length: index + 1,
                        closers: closers.clone(),
                    });
                }
            }
            _ => {}
        }
        index += 1;
    }

    let mut is_cut_off = false;
    if !closers.is_empty() {
        let WholeEnd { length, closers } = whole_end.filter(|end| !end.closers.is_empty())?;
        let is_separator = |byte: &u8| *byte == b',' || byte.is_ascii_whitespace();
        is_cut_off = !is_bare_list || !bytes[length..].iter().all(is_separator);
        bytes.truncate(length);
        bytes.extend(closers.iter().rev());
    }
    Some(RepairedJson {
        text: String::from_utf8(bytes).ok()?,
        is_cut_off,
    })
}

/// The index of the quote that closes the string at `start`, or the length of the text if none does.
fn end_of_string(bytes: &[u8], start: usize) -> usize {
    let mut index = start + 1;
    while let Some(offset) = bytes
        .get(index..)
        .and_then(|rest| memchr::memchr2(b'"', b'\\', rest))
    {
        if bytes[index + offset] == b'"' {
            return index + offset;
        }
        index += offset + 2;
    }
    bytes.len()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn repaired(text: &str) -> Option<(Value, bool)> {
        let RepairedJson { text, is_cut_off } = repair(text.into())?;
        Some((serde_json::from_str(&text).unwrap(), is_cut_off))
    }

    #[test]
    fn spare_commas_and_an_open_list_are_no_cut() {
        let events = json!([{"name": "a,]\\\",}", "args": {"n": 1}}]);
        let event = r#"{"name": "a,]\\\",}", "args": {"n": 1,},}"#;
        for ending in [",]", ",,\n]\n", "", ",", ",\r\n"] {
            assert_eq!(
                repaired(&format!("[{event}{ending}")),
                Some((events.clone(), false))
            );
        }
        let object = format!(r#"{{"traceEvents": [{event},],}}"#);
        assert_eq!(repaired(&object), Some((json!({"traceEvents": events}), false)));
    }

    #[test]
    fn a_cut_at_any_character_keeps_exactly_the_whole_events() {
        let start = r#"{"info": {"ranks": [0]}, "traceEvents": ["#;
        let event = r#"{"name": "算\"}\\", "args": {"dims": [[1], {}]}},"#;
        let text = format!("{start}{}", event.repeat(3));
        for (length, _) in text.char_indices().skip(start.len()) {
            let (json, is_cut_off) = repaired(&text[..length]).unwrap();
            let whole_count = (length + 1 - start.len()) / event.len();
            assert_eq!(json["traceEvents"].as_array().map_or(0, Vec::len), whole_count);
            assert!(is_cut_off);
        }
        assert_eq!(repaired(r#"[{"a": 1}, {"b"#), Some((json!([{"a": 1}]), true)));
        assert_eq!(repaired("[{\"a\": 1},\0\0"), Some((json!([{"a": 1}]), true)));
        assert_eq!(repaired(r#"[{"a": {}"#), None);
    }
}
