//! Parses msprobe Monitor's JSON file.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::row_kind;
use super::settings::{
    ATTENTION_ORDERS, AlertRule, Measurements, STATISTICS, TensorSettings, without_wrappers,
};

/// Every row has these two, so they need not be asked for.
const IMPLIED_OPS: [&str; 2] = ["shape", "dtype"];

/// The content of msprobe Monitor's file.
#[derive(Clone, Debug, PartialEq)]
pub struct MonitorConfig {
    pub settings: TensorSettings,
    /// msprobe's switch for a running job. Only a change of it has an effect.
    pub dynamic_on: bool,
    pub output_format: OutputFormat,
    /// The keys that we do not honour, each with the reason.
    pub ignored: Vec<String>,
}

/// How the file wants the statistics to be written.
#[derive(Clone, Debug, PartialEq)]
pub struct OutputFormat {
    /// TensorBoard's files are written beside the CSV files.
    pub is_tensorboard: bool,
    /// The number of decimals.
    pub digits: Option<u8>,
    pub steps_per_file: Option<u64>,
}

/// A JSON object whose keys are removed as they are understood. Those that are left are not honoured.
struct Section {
    /// What goes before a key in messages, such as `alert.`.
    prefix: String,
    entries: Map<String, Value>,
}

/// The file's objects, while they are read.
struct ConfigParser {
    top: Section,
    collectives: Section,
    layers: Section,
    alert: Section,
    ignored: Vec<String>,
}

impl MonitorConfig {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let mut parser = ConfigParser::new(bytes)?;
        let settings = parser.take_settings()?;
        let output_format = parser.take_output_format()?;
        ensure!(
            settings.interval > 0 && output_format.steps_per_file != Some(0),
            "step_interval and step_count_per_record must be 1 or more"
        );
        Ok(Self {
            settings,
            dynamic_on: parser.top.take_or_default("dynamic_on")?,
            output_format,
            ignored: parser.into_ignored(),
        })
    }
}

impl ConfigParser {
    fn new(bytes: &[u8]) -> Result<Self> {
        // This also removes a byte order mark.
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let mut top = Section {
            prefix: String::new(),
            entries: serde_json::from_str(&text).context("it is no JSON object")?,
        };
        Ok(Self {
            collectives: top.take_section("cc_distribution")?,
            layers: top.take_section("l2_targets")?,
            alert: top.take_section("alert")?,
            top,
            ignored: Vec::new(),
        })
    }

    fn take_settings(&mut self) -> Result<TensorSettings> {
        Ok(TensorSettings {
            measurements: self.take_measurements()?,
            rules: self.take_rules()?,
            interval: self.top.take("step_interval")?.unwrap_or(1),
            step_count: self.top.take("collect_times")?,
            not_before: self.top.take_or_default("start_step")?,
            ranks: self.top.take_or_default("module_ranks")?,
        })
    }

    fn take_measurements(&mut self) -> Result<Measurements> {
        let defaults = Measurements::default();
        let targets = self.take_targets()?;
        let ops = self.take_ops()?;

        let activations: bool = self.top.take_or_default("xy_distribution")?;
        let forward_only: bool = self.top.take_or_default("forward_only")?;
        let backward_only: bool = self.top.take_or_default("backward_only")?;
        ensure!(
            !(forward_only && backward_only),
            "forward_only and backward_only together leave nothing"
        );

        let has_layer_features: bool = self.top.take_or_default("recording_l2_features")?;
        let attention = self.take_layers("attention_hook")?.filter(|_| has_layer_features);
        let linear = self.take_layers("linear_hook")?.filter(|_| has_layer_features);
        let attention_order: Option<String> = self.top.take("sa_order")?;
        let attention_order = attention_order
            .unwrap_or(defaults.attention_order)
            .replace(' ', "");
        ensure!(
            ATTENTION_ORDERS.contains(&attention_order.as_str()),
            "sa_order must be s,b,h,d or b,s,h,d"
        );

        Ok(Measurements {
            ops: if ops.is_empty() { defaults.ops } else { ops },
            eps: self.top.take("eps")?.unwrap_or(defaults.eps),
            targets,
            every_module: self.top.take_or_default("all_xy")?,
            squash: self.top.take_or_default("squash_name")?,
            weights: self.top.take_or_default("param_distribution")?,
            grads: self.top.take_or_default("wg_distribution")?,
            micro_batches: self.top.take_or_default("monitor_mbs_grad")?,
            forward: activations && !backward_only,
            backward: activations && !forward_only,
            moments: self.top.take_or_default("mv_distribution")?,
            updates: self.top.take_or_default("ur_distribution")?,
            direction: self.top.take_or_default("mg_direction")?,
            collectives: self.take_collective_kinds()?,
            collective_lines: self.collectives.take_or_default("cc_codeline")?,
            attention: attention.unwrap_or_default(),
            attention_order,
            linear,
            structure: self.top.take_or_default("print_struct")?,
            stacks: self.top.take_or_default("stack_info")?,
            save_inputs: false,
        })
    }

    fn take_targets(&mut self) -> Result<Vec<String>> {
        let targets: BTreeMap<String, Value> = self.top.take_or_default("targets")?;
        let mut choices = targets.values().filter_map(Value::as_object);
        if choices.any(|choice| !choice.is_empty()) {
            self.ignored
                .push("the choices within targets: all of a module's inputs and outputs are taken".into());
        }
        let names: Vec<String> = targets.keys().map(|name| without_wrappers(name)).collect();
        let has_whole_model = names.iter().any(String::is_empty);
        Ok(if has_whole_model { Vec::new() } else { names })
    }

    fn take_ops(&mut self) -> Result<Vec<String>> {
        let mut known = Vec::new();
        for op in self.top.take_or_default::<Vec<String>>("ops")? {
            if STATISTICS.contains(&op.as_str()) {
                known.push(op);
            } else if !IMPLIED_OPS.contains(&op.as_str()) {
                self.ignored.push(format!("ops.{op}: it is not known"));
            }
        }
        Ok(known)
    }

    fn take_layers(&mut self, key: &str) -> Result<Option<Vec<String>>> {
        let names: Option<Vec<String>> = self.layers.take(key)?;
        Ok(names.map(|names| names.iter().map(|name| without_wrappers(name)).collect()))
    }

    fn take_collective_kinds(&mut self) -> Result<Vec<&'static str>> {
        let is_enabled: bool = self.collectives.take_or_default("enable")?;
        let wants_inputs: bool = self.collectives.take_or_default("cc_pre_hook")?;
        let mut kinds = Vec::new();
        if is_enabled {
            kinds.push(row_kind::COLLECTIVE_OUTPUT);
        }
        if is_enabled && wants_inputs {
            kinds.push(row_kind::COLLECTIVE_INPUT);
        }
        Ok(kinds)
    }

    fn take_rules(&mut self) -> Result<Vec<AlertRule>> {
        let entries: Vec<Value> = self.alert.take_or_default("rules")?;
        // Anomalies are always written, so this switch is only checked.
        self.alert.take::<bool>("dump")?;
        let mut rules = Vec::new();
        for entry in &entries {
            rules.extend(parse_rule(entry)?);
        }
        Ok(rules)
    }

    fn take_output_format(&mut self) -> Result<OutputFormat> {
        let format: Option<String> = self.top.take("format")?;
        let is_tensorboard = match format.as_deref() {
            Some("tensorboard") => true,
            Some("csv") | None => false,
            Some(other) => {
                self.ignored.push(format!("format {other}: CSV is written"));
                false
            }
        };
        Ok(OutputFormat {
            is_tensorboard,
            steps_per_file: self.top.take("step_count_per_record")?,
            digits: self.top.take("ndigits")?,
        })
    }

    fn into_ignored(mut self) -> Vec<String> {
        for section in [self.top, self.collectives, self.layers, self.alert] {
            for (key, value) in &section.entries {
                if !is_switched_off(value) {
                    self.ignored
                        .push(format!("{}{key}: {}", section.prefix, why_ignored(key)));
                }
            }
        }
        self.ignored
    }
}

impl Section {
    /// A key whose value is `null` counts as absent.
    fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.entries.remove(key).unwrap_or(Value::Null);
        serde_json::from_value(value).with_context(|| format!("{}{key} is wrong", self.prefix))
    }

    fn take_or_default<T: DeserializeOwned + Default>(&mut self, key: &str) -> Result<T> {
        Ok(self.take(key)?.unwrap_or_default())
    }

    fn take_section(&mut self, key: &str) -> Result<Self> {
        Ok(Self {
            prefix: format!("{}{key}.", self.prefix),
            entries: self.take_or_default(key)?,
        })
    }
}

/// Returns `None` for AnomalyNan without a threshold, because NaN is always looked for.
fn parse_rule(entry: &Value) -> Result<Option<AlertRule>> {
    let threshold = &entry["args"]["threshold"];
    let number = threshold
        .as_f64()
        .filter(|number| *number >= 0.0)
        .context("a rule's args.threshold must be a number, 0 or more");
    match entry["rule_name"].as_str() {
        Some("AnomalyNan") if threshold.is_null() => Ok(None),
        Some("AnomalyNan") => Ok(Some(AlertRule::Limit(number?))),
        Some("AnomalyTurbulence") => Ok(Some(AlertRule::Turbulence(number?))),
        _ => bail!("a rule's rule_name must be AnomalyNan or AnomalyTurbulence"),
    }
}

/// A key that is false or empty asks for nothing, so nothing is lost by ignoring it.
fn is_switched_off(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(is_on) => !is_on,
        Value::Number(_) => false,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
    }
}

fn why_ignored(key: &str) -> &'static str {
    match key {
        "cc_log_only" => "it would end the job",
        "append_output" => "each run has folders of its own",
        _ => "it is not known",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_keys_that_are_not_honoured_are_named() {
        let text = r#"{
            "targets": {"0:module.a": {"input": "tensor"}}, "ops": ["max", "id"], "wg_distribution": true,
            "format": "api", "cc_distribution": {"enable": true, "cc_log_only": true}, "append_output": [], "colour": 1,
            "alert": {"rules": [{"rule_name": "AnomalyTurbulence", "args": {"threshold": 0.5}}], "dump": true}
        }"#;
        let with_byte_order_mark = format!("\u{feff}{text}");

        let config = MonitorConfig::parse(with_byte_order_mark.as_bytes()).unwrap();

        assert_eq!(config.settings.measurements.targets, ["0:a"]);
        assert_eq!(config.settings.rules, [AlertRule::Turbulence(0.5)]);
        let keys: Vec<&str> = config
            .ignored
            .iter()
            .map(|line| line.split(':').next().unwrap())
            .collect();
        assert_eq!(
            keys,
            [
                "the choices within targets",
                "ops.id",
                "format api",
                "colour",
                "cc_distribution.cc_log_only"
            ]
        );
    }

    #[test]
    fn a_wrong_value_is_refused_with_its_key() {
        for (text, expected) in [
            (r#"{"ops": "norm"}"#, "ops"),
            (r#"{"step_interval": 0}"#, "step_interval"),
            ("[]", "JSON object"),
        ] {
            let error = MonitorConfig::parse(text.as_bytes()).unwrap_err();
            assert!(error.to_string().contains(expected), "{text}");
        }
    }
}
