//! msprobe Monitor's JSON file.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::settings::{Measures, OPS, Rule, Settings, bare};

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub settings: Settings,
    /// msprobe's switch for a job that runs. Only a change of it means anything.
    pub is_on: bool,
    pub is_for_tensorboard: bool,
    pub digits: Option<u8>,
    pub steps_a_file: Option<u64>,
    /// Keys, each with the reason.
    pub ignored: Vec<String>,
}

/// An object whose members are taken out as they are understood.
struct Keys {
    path: String,
    members: Map<String, Value>,
}

impl Keys {
    fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.members.remove(key).filter(|it| !it.is_null());
        value
            .map(serde_json::from_value)
            .transpose()
            .with_context(|| format!("{}{key} is wrong", self.path))
    }

    fn or_default<T: DeserializeOwned + Default>(&mut self, key: &str) -> Result<T> {
        Ok(self.take(key)?.unwrap_or_default())
    }

    fn inner(&mut self, key: &str) -> Result<Self> {
        Ok(Self {
            members: self.or_default(key)?,
            path: format!("{}{key}.", self.path),
        })
    }

    /// What is switched off or empty asks for nothing.
    fn rest(&self) -> impl Iterator<Item = String> {
        let asks = |it: &Value| !matches!(it.to_string().as_str(), "false" | "null" | "[]" | "{}" | "\"\"");
        let reason = |key: &str| match key {
            "cc_log_only" => "it would end the job",
            "append_output" => "each run has folders of its own",
            _ => "it is not known",
        };
        self.members
            .iter()
            .filter(move |it| asks(it.1))
            .map(move |(key, _)| format!("{}{key}: {}", self.path, reason(key)))
    }
}

fn rule(value: &Value) -> Result<Option<Rule>> {
    let threshold = &value["args"]["threshold"];
    let number = || {
        threshold
            .as_f64()
            .filter(|it| *it >= 0.0)
            .context("a rule's args.threshold must be a number, 0 or more")
    };
    Ok(match value["rule_name"].as_str() {
        Some("AnomalyNan") if threshold.is_null() => None,
        Some("AnomalyNan") => Some(Rule::Limit(number()?)),
        Some("AnomalyTurbulence") => Some(Rule::Turbulence(number()?)),
        _ => bail!("a rule's rule_name must be AnomalyNan or AnomalyTurbulence"),
    })
}

impl Config {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let mut keys = Keys {
            path: String::new(),
            members: serde_json::from_str(&text).context("it is no JSON object")?,
        };
        let [mut collectives, mut layers, mut alert] = [
            keys.inner("cc_distribution")?,
            keys.inner("l2_targets")?,
            keys.inner("alert")?,
        ];
        let mut ignored = Vec::new();

        let targets: BTreeMap<String, Value> = keys.or_default("targets")?;
        if targets
            .values()
            .any(|it| it.as_object().is_some_and(|it| !it.is_empty()))
        {
            ignored.push("the choices within targets: all of a module's inputs and outputs are taken".into());
        }
        let (mut ops, usual): (Vec<String>, _) = (keys.or_default("ops")?, Measures::default());
        let unknown = ops
            .extract_if(.., |it| !OPS.contains(&&**it))
            .filter(|it| it != "shape" && it != "dtype");
        ignored.extend(unknown.map(|it| format!("ops.{it}: it is not known")));
        let [activations, everywhere, forward_only, backward_only, features] = [
            "xy_distribution",
            "all_xy",
            "forward_only",
            "backward_only",
            "recording_l2_features",
        ]
        .map(|key| keys.or_default::<bool>(key));
        let (activations, forward_only, backward_only, features) =
            (activations?, forward_only?, backward_only?, features?);
        ensure!(
            !(forward_only && backward_only),
            "forward_only and backward_only together leave nothing"
        );
        let [is_enabled, has_inputs] = [
            collectives.or_default("enable")?,
            collectives.or_default("cc_pre_hook")?,
        ];
        let names = |list: Vec<String>| list.iter().map(|it| bare(it)).collect::<Vec<_>>();
        let mut targets = names(targets.into_keys().collect());
        if targets.iter().any(String::is_empty) {
            targets.clear();
        }
        let measures = Measures {
            save_inputs: false,
            ops: if ops.is_empty() { usual.ops } else { ops },
            eps: keys.take("eps")?.unwrap_or(usual.eps),
            targets,
            every_module: everywhere?,
            squash: keys.or_default("squash_name")?,
            weights: keys.or_default("param_distribution")?,
            grads: keys.or_default("wg_distribution")?,
            micro_batches: keys.or_default("monitor_mbs_grad")?,
            forward: activations && !backward_only,
            backward: activations && !forward_only,
            moments: keys.or_default("mv_distribution")?,
            updates: keys.or_default("ur_distribution")?,
            direction: keys.or_default("mg_direction")?,
            collectives: [("cc_post", is_enabled), ("cc_pre", is_enabled && has_inputs)]
                .iter()
                .filter(|it| it.1)
                .map(|it| it.0)
                .collect(),
            collective_lines: collectives.or_default("cc_codeline")?,
            attention: names(
                layers
                    .take("attention_hook")?
                    .filter(|_| features)
                    .unwrap_or_default(),
            ),
            attention_order: keys
                .take::<String>("sa_order")?
                .unwrap_or(usual.attention_order)
                .replace(' ', ""),
            linear: layers.take("linear_hook")?.filter(|_| features).map(names),
            structure: keys.or_default("print_struct")?,
            stacks: keys.or_default("stack_info")?,
        };
        ensure!(
            ["s,b,h,d", "b,s,h,d"].contains(&&*measures.attention_order),
            "sa_order must be s,b,h,d or b,s,h,d"
        );

        let rules: Vec<Value> = alert.or_default("rules")?;
        // Anomalies are always written.
        alert.or_default::<bool>("dump")?;
        let settings = Settings {
            measures,
            rules: rules
                .iter()
                .filter_map(|it| rule(it).transpose())
                .collect::<Result<_>>()?,
            interval: keys.take("step_interval")?.unwrap_or(1),
            count: keys.take("collect_times")?,
            not_before: keys.or_default("start_step")?,
            ranks: keys.or_default("module_ranks")?,
        };
        let (format, steps_a_file): (Option<String>, Option<u64>) =
            (keys.take("format")?, keys.take("step_count_per_record")?);
        ensure!(
            settings.interval > 0 && steps_a_file != Some(0),
            "step_interval and step_count_per_record must be 1 or more"
        );
        ignored.extend(
            format
                .iter()
                .filter(|it| *it != "csv" && *it != "tensorboard")
                .map(|it| format!("format {it}: CSV is written")),
        );
        let (is_on, digits) = (keys.or_default("dynamic_on")?, keys.take("ndigits")?);
        ignored.extend(
            [&keys, &collectives, &layers, &alert]
                .into_iter()
                .flat_map(Keys::rest),
        );
        Ok(Self {
            settings,
            is_on,
            is_for_tensorboard: format.as_deref() == Some("tensorboard"),
            digits,
            steps_a_file,
            ignored,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_not_honoured_is_named_and_what_is_wrong_is_refused_by_its_key() {
        let text = r#"{"targets": {"0:module.a": {"input": "tensor"}}, "ops": ["max", "id"], "wg_distribution": true, "format": "api",
            "cc_distribution": {"enable": true, "cc_log_only": true}, "append_output": [], "colour": 1,
            "alert": {"rules": [{"rule_name": "AnomalyTurbulence", "args": {"threshold": 0.5}}], "dump": true}}"#;
        let Config {
            settings, ignored, ..
        } = Config::parse(format!("\u{feff}{text}").as_bytes()).unwrap();
        assert_eq!(
            (&settings.measures.targets[..], &settings.rules[..]),
            (&["0:a".into()][..], &[Rule::Turbulence(0.5)][..])
        );
        let keys: Vec<&str> = ignored.iter().map(|it| it.split(':').next().unwrap()).collect();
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

        for (wrong, key) in [
            (r#"{"ops": "norm"}"#, "ops"),
            (r#"{"step_interval": 0}"#, "step_interval"),
            ("[]", "JSON object"),
        ] {
            assert!(
                Config::parse(wrong.as_bytes())
                    .unwrap_err()
                    .to_string()
                    .contains(key),
                "{wrong}"
            );
        }
    }
}
