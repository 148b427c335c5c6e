//! Walks through JSON, and says where each key and value is. It decodes nothing, so the text need not be valid UTF-8.

use std::ops::Range;

use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, LinePosition, Peek};
use serde::de::IgnoredAny;

/// How deep the lists and objects in one value may nest.
const MAX_DEPTH: usize = 64;

/// A position in a text of JSON.
pub struct JsonCursor<'a> {
    text: &'a [u8],
    parser: Jiter<'a>,
    /// Where in `text` the parser's own text starts.
    parser_start: usize,
}

/// Why a text cannot be read. The messages end with the line and the column.
#[derive(Debug, thiserror::Error)]
pub enum JsonFault {
    #[error("it ends too early")]
    EndsEarly,
    #[error("{0}")]
    Invalid(String),
    /// It is JSON, but not of the form that is wanted.
    #[error("{0}")]
    Unexpected(String),
    #[error("a value is nested more than {MAX_DEPTH} deep, which is the limit, at {0}")]
    TooDeep(LinePosition),
}

pub type JsonResult<T> = Result<T, JsonFault>;

impl<'a> JsonCursor<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self {
            text,
            parser: Jiter::new(text),
            parser_start: 0,
        }
    }

    /// How much of the text has been passed.
    pub fn offset(&self) -> usize {
        self.parser_start + self.parser.current_index()
    }

    /// The kind of the next value.
    #[inline]
    pub fn peek(&mut self) -> JsonResult<Peek> {
        self.parser.peek().map_err(|error| self.fault(&error))
    }

    /// Passes the next value, and returns where it is.
    #[inline]
    pub fn pass_value(&mut self) -> JsonResult<Range<usize>> {
        let kind = self.peek()?;
        let start = self.offset();
        let passed = match kind {
            Peek::String => self.parser.known_bytes().map(drop),
            _ => self.parser.known_skip(kind),
        };
        if let Err(error) = passed {
            self.pass_despite_surrogate(start, &error)?;
        }
        Ok(start..self.offset())
    }

    /// Like [`Self::pass_value`], but refuses a value that is nested too deep to be parsed later.
    #[inline]
    pub fn pass_shallow_value(&mut self) -> JsonResult<Range<usize>> {
        let place = self.pass_value()?;
        let value = &self.text[place.clone()];
        if matches!(value.first(), Some(b'[' | b'{')) && is_nested_too_deep(value) {
            return Err(self.too_deep(place.start));
        }
        Ok(place)
    }

    /// Python writes a byte of a path that is not UTF-8 as half a surrogate pair. JSON allows that, but jiter does not.
    #[cold]
    fn pass_despite_surrogate(&mut self, start: usize, error: &JiterError) -> JsonResult<()> {
        use JsonErrorType::{
            InvalidUnicodeCodePoint, LoneLeadingSurrogateInHexEscape, UnexpectedEndOfHexEscape,
        };
        let JiterErrorType::JsonError(
            InvalidUnicodeCodePoint | LoneLeadingSurrogateInHexEscape | UnexpectedEndOfHexEscape,
        ) = error.error_type
        else {
            return Err(self.fault(error));
        };
        let mut values = serde_json::Deserializer::from_slice(&self.text[start..]).into_iter::<IgnoredAny>();
        match values.next() {
            Some(Err(damage)) if damage.is_eof() => Err(JsonFault::EndsEarly),
            Some(Err(_)) | None => Err(self.fault(error)),
            Some(Ok(_)) => {
                self.parser_start = start + values.byte_offset();
                self.parser = Jiter::new(&self.text[self.parser_start..]);
                Ok(())
            }
        }
    }

    /// Passes an object, and gives `take` the place of each key, without its quotes. `take` must pass the value.
    #[inline]
    pub fn for_each_member(
        &mut self,
        mut take: impl FnMut(&mut Self, Range<usize>) -> JsonResult<()>,
    ) -> JsonResult<()> {
        let text_address = self.text.as_ptr().addr();
        let place_of = |key: &[u8]| {
            let start = key.as_ptr().addr() - text_address;
            start..start + key.len()
        };
        let mut next = self.parser.next_object_bytes().map(|key| key.map(place_of));
        while let Some(key) = next.map_err(|error| self.fault(&error))? {
            take(self, key)?;
            next = self.parser.next_key_bytes().map(|key| key.map(place_of));
        }
        Ok(())
    }

    /// Passes a list, and calls `take` at each element. `take` must pass the element.
    pub fn for_each_element(&mut self, mut take: impl FnMut(&mut Self) -> JsonResult<()>) -> JsonResult<()> {
        let mut next = self.parser.next_array();
        while next.map_err(|error| self.fault(&error))?.is_some() {
            take(self)?;
            next = self.parser.array_step();
        }
        Ok(())
    }

    /// Fails unless only white space is left.
    pub fn finish(&mut self) -> JsonResult<()> {
        self.parser.finish().map_err(|error| self.fault(&error))
    }

    #[cold]
    fn fault(&self, error: &JiterError) -> JsonFault {
        use JsonErrorType::{
            EofWhileParsingList, EofWhileParsingObject, EofWhileParsingString, EofWhileParsingValue,
            RecursionLimitExceeded,
        };
        let offset = self.parser_start + error.index;
        let description = || {
            format!(
                "{} at {}",
                error.error_type,
                LinePosition::find(self.text, offset)
            )
        };
        match error.error_type {
            JiterErrorType::JsonError(
                EofWhileParsingList | EofWhileParsingObject | EofWhileParsingString | EofWhileParsingValue,
            ) => JsonFault::EndsEarly,
            JiterErrorType::JsonError(RecursionLimitExceeded) => self.too_deep(offset),
            JiterErrorType::JsonError(_) => JsonFault::Invalid(description()),
            JiterErrorType::WrongType { .. } => JsonFault::Unexpected(description()),
        }
    }

    fn too_deep(&self, offset: usize) -> JsonFault {
        JsonFault::TooDeep(LinePosition::find(self.text, offset))
    }
}

fn is_nested_too_deep(json: &[u8]) -> bool {
    if json.len() <= 2 * MAX_DEPTH {
        return false;
    }
    let mut depth = 0;
    let mut in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => {
                bytes.next();
            }
            b'"' => in_string = !in_string,
            b'[' | b'{' if !in_string && depth == MAX_DEPTH => return true,
            b'[' | b'{' if !in_string => depth += 1,
            b']' | b'}' if !in_string => depth -= 1,
            _ => {}
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(text: &str) -> JsonResult<Vec<&str>> {
        let mut values = Vec::new();
        JsonCursor::new(text.as_bytes()).for_each_member(|json, _| {
            values.push(&text[json.pass_value()?]);
            Ok(())
        })?;
        Ok(values)
    }

    #[test]
    fn half_a_surrogate_pair_is_passed_and_later_damage_keeps_its_place() {
        let written = [
            r#""/home/\udcd5\udcc5""#,
            r#""\ud83d x""#,
            r#"["\ud83d\u0041", {}]"#,
            "1",
        ];
        let members: Vec<String> = written.iter().map(|value| format!("\"key\": {value}")).collect();
        let members = members.join(",\n");

        assert_eq!(values(&format!("{{{members}}}")).unwrap(), written);
        let fault = values(&format!("{{{members} x}}")).unwrap_err().to_string();
        assert!(fault.ends_with("at line 4 column 10"), "{fault}");
    }
}
