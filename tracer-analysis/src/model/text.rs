//! Text that comes from a job or a file, made fit for people to read.

use std::borrow::Cow;
use std::ops::Range;

use unicode_width::UnicodeWidthStr;

/// Makes text from a job or a file harmless to a terminal.
pub fn printable(text: &str) -> String {
    let reorders_text = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let escape = |c: char| {
        if c.is_control() || reorders_text(c) {
            c.escape_default().to_string()
        } else {
            c.into()
        }
    };
    text.chars().map(escape).collect()
}

/// A word of a command that the user may paste into a shell.
pub fn quoted(word: &str) -> String {
    let word = if word.starts_with('-') {
        format!("./{word}")
    } else {
        word.into()
    };
    let is_plain = word
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "/._-:".contains(c));
    if is_plain {
        word
    } else {
        format!("'{}'", printable(&word).replace('\'', r"'\''"))
    }
}

/// Such as `1 step`, `2 steps` or `2 anomalies`.
pub fn counted(count: usize, noun: &str) -> String {
    match noun.strip_suffix('y') {
        _ if count == 1 => format!("1 {noun}"),
        Some(stem) => format!("{count} {stem}ies"),
        None => format!("{count} {noun}s"),
    }
}

/// Fills it up to so many of a terminal's columns, of which a Chinese character takes two.
pub fn padded(text: &str, width: usize) -> String {
    format!("{text}{}", " ".repeat(width.saturating_sub(text.width())))
}

/// Shortens a line by its middle, where kernel names are most alike. A layer's number stays.
pub fn shorten(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.into();
    }
    let (head, tail) = (width / 2, width.saturating_sub(width / 2 + 1));
    match layer_in(text) {
        Some(layer) if layer.start > 1 && text[..layer.end].width() > head => {
            shorten(&format!("…{}", &text[layer.start..]), width)
        }
        _ => {
            let cuts = || text.char_indices().map(|(at, _)| at);
            let head_end = cuts()
                .take_while(|at| text[..*at].width() <= head)
                .last()
                .unwrap_or(0);
            let tail_start = cuts().rev().take_while(|at| text[*at..].width() <= tail).last();
            format!(
                "{}…{}",
                &text[..head_end],
                &text[tail_start.unwrap_or(text.len())..]
            )
        }
    }
}

/// Where a module's name has its first part such as `layers.7`.
fn layer_in(name: &str) -> Option<Range<usize>> {
    let (mut before, mut start) = (None, 0);
    for part in name.split('.').filter(|_| !name.contains([' ', '…'])) {
        if !part.is_empty() && part.bytes().all(|it| it.is_ascii_digit()) {
            return Some(before?..start + part.len());
        }
        (before, start) = (Some(start), start + part.len() + 1);
    }
    None
}

/// Makes text printable, from `column` on. Lines after the first are indented, and long ones broken between words.
pub fn wrap(text: &str, mut column: usize, indent: usize, width: usize) -> String {
    let mut out = String::new();
    for (index, line) in text.lines().map(printable).enumerate() {
        for (position, word) in line.split_inclusive(' ').enumerate() {
            if (index > 0 && position == 0) || (position > 0 && column + word.trim_end().width() > width) {
                out = format!("{}\n{:indent$}", out.trim_end(), "");
                column = indent;
            }
            out.push_str(word);
            column += word.width();
        }
    }
    out
}

/// A spreadsheet would run a name that starts like a formula.
pub fn inert(name: &str) -> Cow<'_, str> {
    if is_like_a_formula(name) {
        format!("'{name}").into()
    } else {
        name.into()
    }
}

/// Undoes [`inert`].
pub fn from_inert(cell: &str) -> &str {
    cell.strip_prefix('\'')
        .filter(|name| is_like_a_formula(name))
        .unwrap_or(cell)
}

/// A name that has quotes of its own before the sign gets one more too, so that it can be read back.
fn is_like_a_formula(name: &str) -> bool {
    name.trim_start_matches('\'')
        .starts_with(['=', '+', '-', '@', '\t', '\r'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layers_number_survives_shortening() {
        let name = "base_model.model.model.layers.17.self_attn.v_proj.lora_B.default.weight";
        assert_eq!(
            shorten(name, 59),
            "…layers.17.self_attn.v_proj.lora_B.default.weight"
        );
        assert_eq!(shorten(name, 26), "…layers.17.se…fault.weight");
    }

    #[test]
    fn a_name_cannot_steer_the_terminal() {
        assert_eq!(
            printable("a\x1b[2J\r\n\u{9b}\u{202e}é"),
            "a\\u{1b}[2J\\r\\n\\u{9b}\\u{202e}é"
        );
    }
}
