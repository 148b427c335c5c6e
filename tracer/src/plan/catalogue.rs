//! The probe catalogue: the built-in files of `symbols/`, and the user's. docs/probes.md describes the format.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use tracer_analysis::model::event::ProbeRole;
use tracer_analysis::model::{Category, Diagnostic};
use tracer_common::probe::MAX_ARGS;

use super::arguments::{Argument, Position};
use crate::os::read_toml_text;

const BUILT_IN: [(&str, &str); 8] = [
    ("torch.toml", include_str!("../../../symbols/torch.toml")),
    ("torch_npu.toml", include_str!("../../../symbols/torch_npu.toml")),
    ("mindspore.toml", include_str!("../../../symbols/mindspore.toml")),
    ("acl.toml", include_str!("../../../symbols/acl.toml")),
    ("runtime.toml", include_str!("../../../symbols/runtime.toml")),
    ("operators.toml", include_str!("../../../symbols/operators.toml")),
    ("hccl.toml", include_str!("../../../symbols/hccl.toml")),
    ("mspti.toml", include_str!("../../../symbols/mspti.toml")),
];
/// The highest level of detail that a row can have.
pub const MAX_LEVEL: u8 = 2;
/// Argument names that the trace uses for its own purposes.
const RESERVED_ARGUMENT_NAMES: [&str; 3] = ["step", "inferred", "shifted_ns"];

/// One `[[probe]]` table of the catalogue, with its file's defaults filled in.
#[derive(Clone, Debug, Default)]
pub struct CatalogueRow {
    pub libraries: Vec<String>,
    pub symbols: Vec<String>,
    pub name: Option<String>,
    pub level: u8,
    /// The level from which it is probed when MSPTI is not running.
    pub level_without_mspti: u8,
    pub category: Option<Category>,
    pub role: ProbeRole,
    pub end: End,
    pub continues_in: Vec<Continuation>,
    /// The function that it jumps to at its end only cleans up, so the jump counts as a return.
    pub ends_at_jump: bool,
    pub returns_status: bool,
    pub text: Option<TextArgument>,
    pub args: Vec<Argument>,
    /// The row is from the user's file, so a notice is given if it cannot be probed.
    pub is_users: bool,
}

/// How a call's end is seen.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum End {
    /// By plain probes on its return instructions, which leave the stack alone.
    #[default]
    Exits,
    /// By a return probe, which is cheaper, but ends the job if a C++ exception passes through the function.
    Return,
    /// The end is not seen, so the call is an instant.
    None,
}

/// A function that a probed function may jump to. Its exits then count as exits of the probed function.
/// It has either a suffix or a symbol.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Continuation {
    pub library: OneOrMany,
    suffix: Option<String>,
    symbol: Option<String>,
}

impl Continuation {
    /// The continuation's name or prefix, given the name of the function that jumps to it.
    pub fn pattern(&self, from: &str) -> String {
        self.symbol
            .clone()
            .unwrap_or_else(|| format!("{from}{}", self.suffix.as_deref().unwrap_or_default()))
    }
}

/// The argument that names the slice.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TextArgument {
    pub at: Position,
    #[serde(rename = "as", default)]
    pub kind: TextKind,
}

/// How the argument that names the slice is stored.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum TextKind {
    #[default]
    CString,
    StdString,
    /// Not text, but the runtime's announcement of a task.
    TaskTrack,
}

/// A TOML value that may be written alone or as a list.
#[derive(Clone, Debug, Deserialize)]
#[serde(
    untagged,
    expecting = "expected a name or a list of names; for continues_in, { library, suffix } or { library, symbol }, or a list of those"
)]
pub enum OneOrMany<T = String> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    pub fn as_slice(&self) -> &[T] {
        match self {
            Self::One(one) => std::slice::from_ref(one),
            Self::Many(many) => many,
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CatalogueFile {
    #[serde(default)]
    defaults: RowFields,
    #[serde(default)]
    probe: Vec<toml::Spanned<RowFields>>,
}

/// A `[[probe]]` or `[defaults]` table as it is written.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct RowFields {
    library: Option<OneOrMany>,
    symbol: Option<OneOrMany>,
    name: Option<String>,
    level: Option<u8>,
    level_without_mspti: Option<u8>,
    category: Option<Category>,
    role: Option<ProbeRole>,
    end: Option<End>,
    continues_in: Option<OneOrMany<Continuation>>,
    ends_at_jump: Option<bool>,
    returns_status: Option<bool>,
    text: Option<TextArgument>,
    args: Option<Vec<Argument>>,
}

/// The rows of the files in `symbols/`.
pub fn built_in() -> Result<Vec<CatalogueRow>> {
    let files = BUILT_IN
        .iter()
        .map(|(name, text)| parse(text, false).with_context(|| format!("built-in {name}")));
    Ok(files.collect::<Result<Vec<_>>>()?.concat())
}

/// Returns the text of a user's file, once it is known to be a list of probes.
pub fn load(path: &Path) -> Result<String> {
    read_checked(path).with_context(|| format!("cannot use {}", path.display()))
}

fn read_checked(path: &Path) -> Result<String> {
    let text = read_toml_text(path, "a list of probes")?;
    let rows = parse(&text, true)?;
    ensure!(
        !rows.is_empty(),
        Diagnostic::new("it lists no probe")
            .with_advice("Add a [[probe]] table with a library and a symbol.")
    );
    Ok(text)
}

/// The rows of the user's files, whose texts [`load`] has returned.
pub fn parse_user_files(texts: &[String]) -> Result<Vec<CatalogueRow>> {
    let mut rows = Vec::new();
    for text in texts {
        rows.extend(parse(text, true)?);
    }
    Ok(rows)
}

fn parse(text: &str, is_users: bool) -> Result<Vec<CatalogueRow>> {
    let CatalogueFile { defaults, probe } = toml::from_str(text)?;
    let mut rows = Vec::new();
    for fields in probe {
        let line = text[..fields.span().start].matches('\n').count() + 1;
        let row = fill_in_defaults(fields.into_inner(), defaults.clone(), is_users);
        check_row(&row).with_context(|| format!("the probe at line {line}"))?;
        rows.push(row);
    }
    Ok(rows)
}

fn fill_in_defaults(own: RowFields, defaults: RowFields, is_users: bool) -> CatalogueRow {
    fn list<T: Clone>(field: Option<OneOrMany<T>>) -> Vec<T> {
        field.map(|values| values.as_slice().to_vec()).unwrap_or_default()
    }
    let level = own.level.or(defaults.level).unwrap_or(0);
    CatalogueRow {
        libraries: list(own.library.or(defaults.library)),
        symbols: list(own.symbol.or(defaults.symbol)),
        name: own.name.or(defaults.name),
        level,
        level_without_mspti: own
            .level_without_mspti
            .or(defaults.level_without_mspti)
            .unwrap_or(level),
        category: own.category.or(defaults.category),
        role: own.role.or(defaults.role).unwrap_or_default(),
        end: own.end.or(defaults.end).unwrap_or_default(),
        continues_in: list(own.continues_in.or(defaults.continues_in)),
        ends_at_jump: own.ends_at_jump.or(defaults.ends_at_jump).unwrap_or(false),
        returns_status: own.returns_status.or(defaults.returns_status).unwrap_or(false),
        text: own.text.or(defaults.text),
        args: own.args.or(defaults.args).unwrap_or_default(),
        is_users,
    }
}

fn check_row(row: &CatalogueRow) -> Result<()> {
    for (field, patterns) in [("library", &row.libraries), ("symbol", &row.symbols)] {
        ensure!(
            !patterns.is_empty(),
            Diagnostic::new(format!("it has no {field}"))
                .with_advice(format!("Add a line such as: {field} = \"NAME\""))
        );
        for pattern in patterns {
            check_pattern(field, pattern)?;
        }
    }
    for continuation in &row.continues_in {
        ensure!(
            continuation.suffix.is_some() != continuation.symbol.is_some(),
            "each entry of continues_in takes either a suffix or a symbol"
        );
    }
    for symbol in row
        .continues_in
        .iter()
        .filter_map(|continuation| continuation.symbol.as_deref())
    {
        check_pattern("the symbol of continues_in", symbol)?;
    }
    ensure!(
        !(row.ends_at_jump && row.returns_status),
        Diagnostic::new("a function that ends at a jump has no status yet")
            .with_advice("Drop ends_at_jump or returns_status.")
    );
    ensure!(
        row.level.max(row.level_without_mspti) <= MAX_LEVEL,
        "its level must be 0, 1 or 2"
    );
    let mut positions = row
        .args
        .iter()
        .map(|argument| argument.at)
        .chain(row.text.map(|text| text.at));
    ensure!(
        positions.all(Position::is_valid),
        "an argument's `at` must be from 1 to {MAX_ARGS}"
    );
    if let Some(argument) = row
        .args
        .iter()
        .find(|argument| RESERVED_ARGUMENT_NAMES.contains(&&*argument.name))
    {
        bail!(
            Diagnostic::new(format!(
                "the trace uses the argument name {:?} itself",
                argument.name
            ))
            .with_advice("Choose another.")
        );
    }
    Ok(())
}

fn check_pattern(field: &str, pattern: &str) -> Result<()> {
    let stem = pattern.strip_suffix('*').unwrap_or(pattern);
    let is_plain = !stem.is_empty() && !stem.contains('*') && stem.trim() == stem;
    ensure!(
        is_plain,
        "{field} {pattern:?} is neither a name nor a prefix followed by *"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(text: &str) -> String {
        format!("{:#}", parse(text, true).unwrap_err())
    }

    #[test]
    fn no_built_in_row_puts_a_return_probe_where_an_exception_can_pass() {
        let never_throws = ["libascendcl.so", "libacl_rt.so", "libruntime.so"];
        let rows = built_in().unwrap();
        let returning: Vec<&CatalogueRow> = rows.iter().filter(|row| row.end == End::Return).collect();
        assert!(!returning.is_empty());
        for row in returning {
            assert!(
                row.libraries
                    .iter()
                    .all(|name| never_throws.contains(&name.as_str())),
                "{row:?}"
            );
        }
    }

    #[test]
    fn a_row_takes_what_it_omits_from_the_defaults_and_ends_by_exits() {
        let rows = parse(
            "[defaults]\nlibrary = 'a.so'\nlevel = 1\n[[probe]]\nsymbol = ['f', 'g*']",
            true,
        )
        .unwrap();
        assert_eq!(
            (&rows[0].libraries[..], rows[0].level, rows[0].end),
            (&["a.so".to_string()][..], 1, End::Exits)
        );
    }

    #[test]
    fn mistakes_are_named_with_their_line() {
        assert!(error("\n[[probe]]\nsymbol = 'f'").starts_with("the probe at line 2: it has no library"));
        let row = |rest: &str| error(&format!("[[probe]]\nlibrary = 'a'\nsymbol = 'f'\n{rest}"));
        assert!(row("continues_in = { library = 'b' }").contains("either a suffix or a symbol"));
        assert!(row("continues_in = [{ library = 'b', symbol = '*' }]").contains("neither a name"));
        assert!(row("ends_at_jump = true\nreturns_status = true").contains("has no status yet"));
        assert!(error("[[probe]]\nlibary = 'a'").contains("unknown field `libary`"));
        assert!(error("[[probe]]\nlibrary = 'a'\nsymbol = '*'").contains("neither a name nor a prefix"));
        assert!(
            error("[[probe]]\nlibrary = 'a'\nsymbol = 'f'\nargs = [{ name = 'n', at = 0 }]")
                .contains("from 1 to 10")
        );
    }
}
