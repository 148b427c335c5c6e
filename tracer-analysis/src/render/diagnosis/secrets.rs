//! Takes keys and passwords out of text that quotes a job.
//!
//! npu-trace stores none of a job's arguments, and only a few of its variables. But an exception or a launcher's message
//! can repeat them.

use std::sync::LazyLock;

use regex::Regex;

use super::examined::ExaminedJob;

/// In each pattern, the first group is what comes before the secret, and a second is what follows it.
const PATTERNS: [&str; 4] = [
    // `--api-key VALUE`, `'--token', 'VALUE'`, `HF_TOKEN=VALUE` and `"password": "VALUE"`. But not `max_tokens` or `KeyError`.
    r#"(?i-u)((?:--[\w-]*(?:token|key|secret|pass(?:w(?:or)?d)?|pwd|credentials?|auth)["']?,?[ =]+|(?:token|[_-]key|apikey|secret\w*|passw(?:or)?d|_pass|pwd|credentials?|_auth|_[as]k)\\?["']?\ ?[:=]\ ?)\\?["']?)(?u-i:[^\s"'\\&]+)"#,
    r"(?i-u)(\b(?:bearer|authorization: basic)\ )[\w.+/=-]{8,}",
    // The password in an address.
    r"(://[^\s/:@]*:)[^\s/@]+(@)",
    // Keys that show who issued them.
    r"(?-u)(\b(?:hf_|sk-|gh[opsu]_|glpat-|AKIA))[\w-]{16,}",
];

impl ExaminedJob {
    /// Cleans every text that quotes the job's logs or its code.
    pub fn remove_secrets(&mut self) {
        self.diagnosis
            .update(|diagnosis| diagnosis.text = without_secrets(&diagnosis.text));
        if let Some(run) = &mut self.run {
            run.update(|run| {
                run.postmortem.text = without_secrets(&run.postmortem.text);
                for line in &mut run.postmortem.evidence {
                    line.text = without_secrets(&line.text).into();
                }
            });
        }
        if let Some((snapshot, _)) = &mut self.hang {
            for rank in snapshot.ranks.iter_mut().chain(&mut snapshot.controllers) {
                for thread in rank.threads.iter_mut().chain(&mut rank.workers) {
                    thread.source = thread.source.as_deref().map(without_secrets);
                }
            }
        }
    }
}

/// The text with `***` in place of each value that looks like a secret.
fn without_secrets(text: &str) -> String {
    static SECRETS: LazyLock<[Regex; 4]> =
        LazyLock::new(|| PATTERNS.map(|pattern| Regex::new(pattern).expect("the pattern is valid")));
    let mut text = text.to_owned();
    for secret in SECRETS.iter() {
        text = secret.replace_all(&text, "${1}***${2}").into();
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_go_and_other_text_stays() {
        for text in [
            "['python', 'train.py', '--hf_token', 's3cr3t'] exits with return code = 1",
            "vllm serve --api-key s3cr3t --port 1",
            "--wandb-key=s3cr3t",
            "env HF_TOKEN=s3cr3t AWS_SECRET_ACCESS_KEY=s3cr3t/x OBS_SK=s3cr3t",
            r#"{"password": "s3cr3t", 'api_key': 's3cr3t'}"#,
            "cannot open https://me:s3cr3t@store/model?access_token=s3cr3t&x=1",
            "Authorization: Bearer s3cr3t.s3cr3t",
            "invalid: hf_s3cr3ts3cr3ts3cr3t",
        ] {
            assert!(
                !without_secrets(text).contains("s3cr3t"),
                "{}",
                without_secrets(text)
            );
        }
        let plain = "KeyError: 'label' at max_tokens=16, in tokenize (train.py:7), key: 3, http://host:80/a";
        assert_eq!(without_secrets(plain), plain);
    }
}
