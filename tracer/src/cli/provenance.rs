//! Records the flags of a capture in its trace.

use tracer_analysis::model::Provenance;

/// The flags that were given, each under its long name with no dashes in front.
#[derive(Default)]
pub struct RecordedFlags {
    flags: Vec<(String, String)>,
}

impl RecordedFlags {
    /// Records a flag that has no value, if it is set.
    pub fn switch(&mut self, name: &str, is_set: bool) {
        self.value(name, is_set.then_some("true"));
    }

    /// Records a flag's value, if it has one.
    pub fn value(&mut self, name: &str, value: Option<impl ToString>) {
        if let Some(value) = value {
            self.flags.push((name.into(), value.to_string()));
        }
    }

    /// Records a flag's values, if it has any.
    pub fn list(&mut self, name: &str, values: impl IntoIterator<Item = impl ToString>) {
        let values: Vec<String> = values.into_iter().map(|value| value.to_string()).collect();
        self.value(name, (!values.is_empty()).then(|| values.join(", ")));
    }

    pub fn into_provenance(self) -> Provenance {
        Provenance {
            tool_version: env!("CARGO_PKG_VERSION").into(),
            options: self.flags.into_iter().collect(),
        }
    }
}

/// How the user spells one of the fixed values of a flag.
pub fn value_name(value: &impl clap::ValueEnum) -> String {
    value
        .to_possible_value()
        .map(|value| value.get_name().into())
        .unwrap_or_default()
}
