//! A function's parameters, from a C header or a mangled name, and whether a row reads the right ones.

use std::fs;
use std::path::PathBuf;

use crate::plan::arguments::{ArgumentKind, Position};
use crate::plan::catalogue::{CatalogueRow, TextKind};

/// What each of the catalogue's arguments is called in a declaration: in its type or its name, in lower case.
const MEANINGS: [(&str, &[&str]); 24] = [
    ("address", &["ptr", "handle"]),
    ("blocks", &["numblocks", "blockdim", "coredim"]),
    ("bytes", &[" count", " size", " cnt"]),
    ("communicator_handle", &["hcclcomm "]),
    ("copies", &["numbatches"]),
    ("count", &["count"]),
    ("data_type", &["hccldatatype"]),
    ("device", &[" dev"]),
    ("direction", &["memcpykind"]),
    ("event", &["aclrtevent ", "rtevent_t"]),
    ("graph", &["aclmdlri ", "rtmodel_t"]),
    ("items", &["itemnum"]),
    ("kind", &["kind"]),
    ("notify", &["aclrtnotify "]),
    ("peer", &["destrank", "srcrank"]),
    ("rank_in_group", &[" rank", "rankid"]),
    ("ranks", &["nranks", "ranknum"]),
    ("reduce_op", &["hcclreduceop"]),
    ("root", &[" root"]),
    ("row_bytes", &["width"]),
    ("rows", &["height"]),
    ("stream_handle", &["aclrtstream ", "rtstream_t"]),
    ("value", &[" value"]),
    ("workspace_bytes", &["workspace"]),
];

/// These functions take `this` first, which a mangled name does not tell.
const METHODS: [&str; 2] = ["WorkHCCL::WorkHCCL(", "OpCommand::Name("];
/// These functions return a C++ object, whose address x86-64 passes first.
const RETURN_OBJECTS: [&str; 1] = ["record_function_enter_new("];

/// One parameter of a declared function.
#[derive(Debug)]
pub struct Parameter {
    /// As it is declared, in lower case, and with a space on each side of every `*`.
    text: String,
    /// A mangled name has only types.
    is_named: bool,
}

/// The text of some C headers, without comments.
pub struct Headers(String);

impl Headers {
    pub fn read(files: &[PathBuf]) -> Self {
        let mut code = String::new();
        for path in files
            .iter()
            .filter(|path| path.extension().is_some_and(|extension| extension == "h"))
        {
            let text = format!("*/{}", String::from_utf8_lossy(&fs::read(path).unwrap()));
            for outside in text.split("/*").filter_map(|part| Some(part.split_once("*/")?.1)) {
                for line in outside.lines() {
                    code += line.split("//").next().unwrap_or_default();
                    code += " ";
                }
            }
        }
        Self(code)
    }

    /// A name is declared where it follows a type that CANN's functions return. Inline overloads for C++ do not count.
    pub fn declarations_of(&self, name: &str) -> Vec<Vec<Parameter>> {
        let results = [
            "aclError",
            "HcclResult",
            "rtError_t",
            "aclnnStatus",
            "msptiResult",
            "mstxRangeId",
            "int32_t",
            "void",
        ];
        let call = format!(" {name}(");
        let is_declaration = |(at, _): &(usize, _)| {
            let before = results
                .iter()
                .find_map(|result| self.0[..*at].trim_end().strip_suffix(result));
            before.is_some_and(|before| !before.ends_with("inline "))
        };
        let parameters = |(at, _)| parameters_in(&self.0[at + call.len()..], true);
        self.0
            .match_indices(&call)
            .filter(is_declaration)
            .map(parameters)
            .collect()
    }
}

/// `None` for a C function.
pub fn demangled_parameters(symbol: &str, architecture: &str) -> Option<Vec<Parameter>> {
    let name = cpp_demangle::Symbol::new(symbol).ok()?.demangle().ok()?;
    let mut parameters = parameters_in(name.split_once('(')?.1, false);
    let is_among = |functions: &[&str]| functions.iter().any(|function| name.contains(function));
    if is_among(&METHODS) || (architecture == "x86_64" && is_among(&RETURN_OBJECTS)) {
        parameters.insert(
            0,
            Parameter {
                text: "void * ".into(),
                is_named: false,
            },
        );
    }
    Some(parameters)
}

/// `text` begins just inside the opening parenthesis.
fn parameters_in(text: &str, is_named: bool) -> Vec<Parameter> {
    let mut texts = vec![String::new()];
    let mut depth = 0;
    for character in text.chars() {
        depth += i32::from("(<".contains(character)) - i32::from(")>".contains(character));
        match character {
            _ if depth < 0 => break,
            ',' if depth == 0 => texts.push(String::new()),
            _ => texts.last_mut().unwrap().push(character),
        }
    }
    let tidy = |text: &String| {
        text.to_lowercase()
            .replace('*', " * ")
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    };
    texts
        .iter()
        .map(|text| Parameter {
            text: tidy(text),
            is_named,
        })
        .collect()
}

impl Parameter {
    fn has(&self, words: &[&str]) -> bool {
        words.iter().any(|word| self.text.contains(word))
    }

    fn is_of(&self, kind: ArgumentKind) -> bool {
        let is_pointer = self.has(&["*", "&"]);
        match kind {
            ArgumentKind::Pointer => is_pointer || !self.has(&["int", "size_t", "long"]),
            _ if is_pointer => false,
            ArgumentKind::I64 | ArgumentKind::U64 => self.has(&["int64_t", "size_t", "long"]),
            ArgumentKind::I32 => self.text == "int" || (self.has(&["int32_t"]) && !self.has(&["uint32_t"])),
            ArgumentKind::U32 => self.has(&["uint32_t", "unsigned int", "kind "]),
            ArgumentKind::U8 => self.has(&["uint8_t", "unsigned char"]),
            ArgumentKind::AclCopyKind => self.has(&["aclrtmemcpykind"]),
            ArgumentKind::RuntimeCopyKind => self.has(&["rtmemcpykind_t"]),
            ArgumentKind::HcclDataType => self.has(&["hccldatatype"]),
            ArgumentKind::HcclReduceOp => self.has(&["hcclreduceop"]),
        }
    }
}

/// Asserts that the row reads each argument from the parameter that holds it.
pub fn check_arguments(
    row: &CatalogueRow,
    parameters: &[Parameter],
    architecture: &str,
    function_label: &str,
) {
    let parameter_at = |position: Position| {
        let number = match position {
            Position::Everywhere(number) => number,
            Position::ByArchitecture { aarch64, .. } if architecture == "aarch64" => aarch64,
            Position::ByArchitecture { x86_64, .. } => x86_64,
        };
        let leading = parameters
            .get(..number.into())
            .unwrap_or_else(|| panic!("{function_label} has no argument {number}"));
        let shifts_others =
            |earlier: &Parameter| earlier.has(&["dim3", "float", "double"]) && !earlier.has(&["*", "&"]);
        assert!(
            !leading.iter().any(shifts_others),
            "argument {number} of {function_label} has no fixed register"
        );
        leading.last().unwrap()
    };
    for argument in &row.args {
        let parameter = parameter_at(argument.at);
        let meaning = MEANINGS.iter().find(|(name, _)| *name == &*argument.name);
        let is_meant = !parameter.is_named || meaning.is_some_and(|(_, words)| parameter.has(words));
        assert!(
            parameter.is_of(argument.kind) && is_meant,
            "{function_label}: {argument:?} is declared as `{}`",
            parameter.text
        );
    }
    if let Some(text) = row.text {
        let parameter = parameter_at(text.at);
        let is_text = match text.kind {
            TextKind::CString => parameter.has(&["char"]) && parameter.has(&["*"]),
            TextKind::StdString => parameter.has(&["string"]) && parameter.text.ends_with('&'),
            TextKind::TaskTrack => parameter.has(&["*", "void_ptr"]),
        };
        assert!(
            is_text,
            "{function_label}: {text:?} is declared as `{}`",
            parameter.text
        );
    }
}
