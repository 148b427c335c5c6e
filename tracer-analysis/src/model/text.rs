//! Prepares text from a job or a file for a terminal, a shell or a spreadsheet.
//!
//! Widths are in terminal columns, of which a Chinese character takes two.

use std::borrow::Cow;
use std::ops::Range;

use textwrap::core::Word;
use textwrap::{Options, WordSeparator, WordSplitter, WrapAlgorithm};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::language::{Language, replace_patterns, translation};

/// Escapes the characters with which text from a job or a file could control a terminal.
pub fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        let changes_direction = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || changes_direction {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Quotes one word of a command that the user may paste into a shell.
///
/// A word that would look like an option gets `./` in front.
pub fn quoted(word: &str) -> String {
    let word = if word.starts_with('-') {
        format!("./{word}")
    } else {
        word.into()
    };
    let is_plain = word
        .chars()
        .all(|character| character.is_ascii_alphanumeric() || "/._-:".contains(character));
    if is_plain {
        word
    } else {
        format!("'{}'", printable(&word).replace('\'', r"'\''"))
    }
}

/// A number with its noun, such as `1 step`, `2 steps` or `2 anomalies`.
pub fn counted(count: usize, noun: &str) -> String {
    if let Some(pattern) = translation(&format!("{{count}} {noun}")) {
        return replace_patterns(pattern, &["count"], &[count.to_string()]);
    }
    if count == 1 {
        return format!("1 {noun}");
    }
    match noun.strip_suffix('y') {
        Some(stem) => format!("{count} {stem}ies"),
        None => format!("{count} {noun}s"),
    }
}

/// Appends spaces until the text is `width` columns wide.
pub fn padded(text: &str, width: usize) -> String {
    format!("{text}{}", " ".repeat(width.saturating_sub(text.width())))
}

/// Shortens a line to `width` columns by removing its middle, where kernel names are most alike.
///
/// In the name of a module, the number of the layer is kept.
pub fn shorten(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.into();
    }
    let head_width = width / 2;
    let tail_width = width.saturating_sub(head_width + 1);
    if let Some(layer) = find_layer(text)
        && layer.start > 1
        && text[..layer.end].width() > head_width
    {
        return shorten(&format!("…{}", &text[layer.start..]), width);
    }

    let boundaries = || text.char_indices().map(|(offset, _)| offset);
    let head_end = boundaries()
        .take_while(|offset| text[..*offset].width() <= head_width)
        .last()
        .unwrap_or(0);
    let tail_start = boundaries()
        .rev()
        .take_while(|offset| text[*offset..].width() <= tail_width)
        .last()
        .unwrap_or(text.len());
    format!("{}…{}", &text[..head_end], &text[tail_start..])
}

/// Finds the first numbered part of a module's name, such as `layers.7`.
fn find_layer(name: &str) -> Option<Range<usize>> {
    if name.contains([' ', '…']) {
        return None;
    }
    let mut previous_start = None;
    let mut start = 0;
    for part in name.split('.') {
        if !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit()) {
            return Some(previous_start?..start + part.len());
        }
        previous_start = Some(start);
        start += part.len() + 1;
    }
    None
}

/// Chinese has no spaces, so a line may also end after any wide character, unless punctuation forbids that.
fn chinese_words(line: &str) -> Box<dyn Iterator<Item = Word<'_>> + '_> {
    let mut words = Vec::new();
    let mut start = 0;
    for ((_, previous), (offset, next)) in line.char_indices().zip(line.char_indices().skip(1)) {
        let is_after_wide = previous.width() == Some(2) && !"（“".contains(previous);
        if (previous == ' ' || is_after_wide) && !" ，。；：、）”".contains(next) {
            words.push(Word::from(&line[start..offset]));
            start = offset;
        }
    }
    words.push(Word::from(&line[start..]));
    Box::new(words.into_iter())
}

/// Makes text [`printable`], and breaks its lines at spaces so that they fit into `width` columns.
///
/// The caller has already filled the first line up to `column`. Every later line is indented by `indent`. Empty
/// lines are dropped. A long word is never broken, so that a path or a command can still be copied.
pub fn wrap(text: &str, column: usize, indent: usize, width: usize) -> String {
    let filled = " ".repeat(column);
    let indent = " ".repeat(indent);
    let options = Options::new(width)
        .subsequent_indent(&indent)
        .break_words(false)
        .word_separator(match Language::current() {
            Language::English => WordSeparator::AsciiSpace,
            Language::Chinese => WordSeparator::Custom(chinese_words),
        })
        .word_splitter(WordSplitter::NoHyphenation)
        .wrap_algorithm(WrapAlgorithm::FirstFit);

    let mut lines = text.lines().map(printable);
    let first_line = lines.next().unwrap_or_default();
    let mut wrapped = textwrap::fill(&first_line, options.clone().initial_indent(&filled));
    wrapped.drain(..column.min(wrapped.len()));
    for line in lines.filter(|line| !line.is_empty()) {
        wrapped.push('\n');
        wrapped += &textwrap::fill(&line, options.clone().initial_indent(&indent));
    }
    wrapped
}

/// Puts a quote before a name that starts like a formula, which a spreadsheet would otherwise run.
pub fn escape_formula(name: &str) -> Cow<'_, str> {
    if is_like_a_formula(name) {
        format!("'{name}").into()
    } else {
        name.into()
    }
}

/// Removes the quote that was put before a name that starts like a formula.
pub(crate) fn unescape_formula(cell: &str) -> &str {
    cell.strip_prefix('\'')
        .filter(|name| is_like_a_formula(name))
        .unwrap_or(cell)
}

/// A name that has quotes of its own before the sign counts too, so that it can be read back unchanged.
fn is_like_a_formula(name: &str) -> bool {
    name.trim_start_matches('\'')
        .starts_with(['=', '+', '-', '@', '\t', '\r'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shortening_keeps_the_number_of_a_layer() {
        let name = "base_model.model.model.layers.17.self_attn.v_proj.lora_B.default.weight";
        assert_eq!(
            shorten(name, 59),
            "…layers.17.self_attn.v_proj.lora_B.default.weight"
        );
        assert_eq!(shorten(name, 26), "…layers.17.se…fault.weight");
    }

    #[test]
    fn a_name_cannot_control_the_terminal() {
        assert_eq!(
            printable("a\x1b[2J\r\n\u{9b}\u{202e}é"),
            "a\\u{1b}[2J\\r\\n\\u{9b}\\u{202e}é"
        );
    }

    #[test]
    fn wrapping_starts_at_the_column_and_never_breaks_a_word() {
        assert_eq!(
            wrap("one two --a-long-option\n\nthree four five", 7, 2, 12),
            "one\n  two\n  --a-long-option\n  three four\n  five"
        );
        assert_eq!(wrap("", 7, 2, 12), "");
        assert_eq!(wrap("a b\n", 7, 2, usize::MAX), "a b");
    }

    #[test]
    fn a_chinese_character_takes_two_columns() {
        assert_eq!(padded("节点", 6), "节点  ");
        assert_eq!(shorten("数据加载与预处理", 9), "数据…处理");
        assert_eq!(wrap("数据 加载 很慢", 0, 0, 9), "数据 加载\n很慢");
    }
}
