//! The loss in the consoles of the usual trainers.

use std::io::Cursor;

use tracer_analysis::analysis::diagnosis::Diagnosis;
use tracer_analysis::formats::logs::read_losses;
use tracer_analysis::model::loss::LossState;

/// A line of each trainer, with `STEP` and `LOSS` in place of its values.
const FORMS: [&str; 10] = [
    " [2026-05-28 10:00:00] iteration     STEP/    9000 | consumed samples: 831488 | learning rate: 2.9E-04 | lm loss: LOSS | load_balancing_loss: 1.0E+00 | loss scale: 1.0 | grad norm: 0.412 | number of nan iterations:   0 |\n",
    "{'loss': LOSS, 'grad_norm': 0.41, 'learning_rate': 2e-05, 'epoch': 0.1}\n",
    "{'loss': 'LOSS', 'grad_norm': '0.41', 'epoch': '0.1'}\r\n",
    " 37%|###      | STEP/9000 [01:10<11:49, loss=LOSS, best_loss=inf]\r",
    "[titan] 2026-05-28 10:00:00,000 - root - INFO - \x1b[31mstep: STEP  \x1b[32mloss:  LOSS  \x1b[33mmemory: 9GiB\x1b[39m\n",
    "2026-05-28 10:00:00,000 - mindformers[callback.py:310] - INFO - { Epoch:[  1/  2], step:[ STEP/ 9000], loss: LOSS, overflow cond: False, loss_scale: 65536.0\n",
    "iter STEP: loss LOSS, time 120.5ms\nstep 0: val loss nan\n",
    "Step STEP Loss: tensor(LOSS, device='npu:0') image_loss: nan\n",
    "{\"log\":\"{\\\"step\\\": STEP, \\\"train/loss\\\": LOSS}\\n\",\"stream\":\"stdout\"}\n",
    "\x1b[36m(TaskRunner pid=7)\x1b[0m step:STEP - train/loss:LOSS - train/lr:0.0001\n",
];

fn diagnose(console: &str) -> Option<Diagnosis> {
    let series = read_losses("train.log".as_ref(), Cursor::new(console)).unwrap();
    assert!(!series.is_empty(), "no loss was found in {console:.200}");
    Diagnosis::of_losses(&series.into_iter().map(LossState::of).collect::<Vec<_>>())
}

fn cause(console: &str) -> Option<String> {
    diagnose(console)?.cause
}

fn console(form: &str, losses: impl IntoIterator<Item = f64>) -> String {
    let line = |(step, loss): (u32, f64)| {
        form.replace("STEP", &step.to_string())
            .replace("LOSS", &format!("{loss:.4}").to_lowercase())
    };
    (1..).zip(losses).map(line).collect()
}

/// Noise that is the same in every run, from 0 to 1.
fn noise(step: u32) -> f64 {
    (f64::from(step) * 12.9898).sin().abs() * 43758.5453 % 1.0
}

fn falling(steps: u32) -> impl Iterator<Item = f64> + Clone {
    (0..steps).map(|step| 2.0 + 8.0 * (-f64::from(step) / 20.0).exp() + 0.2 * noise(step))
}

#[test]
fn a_nan_and_a_spike_are_found_in_the_lines_of_each_trainer() {
    for form in FORMS {
        let with = |end: &[f64]| cause(&console(form, falling(150).chain(end.iter().copied())));
        assert_eq!(with(&[]), None, "{form}");
        assert_eq!(with(&[f64::NAN; 3]).as_deref(), Some("not_finite"), "{form}");
        assert_eq!(with(&[f64::INFINITY]).as_deref(), Some("not_finite"), "{form}");
        assert_eq!(with(&[6.0, 7.5, 7.0]).as_deref(), Some("loss_spike"), "{form}");
        assert_eq!(with(&[6.0, 7.5, 7.0, 2.3, 2.1]), None, "it has recovered: {form}");
        assert_eq!(with(&[f64::NAN, 2.1, 2.0]), None, "it has recovered: {form}");
    }
}

#[test]
fn a_noisy_loss_a_small_one_and_a_restart_are_no_spike() {
    for length in 25..300 {
        let noisy = (0..length).map(|step| 0.3 + 2.0 * noise(step));
        let small = (0..length).map(|step| 0.3 * noise(step).powi(8));
        assert_eq!(cause(&console(FORMS[0], noisy)), None, "{length}");
        assert_eq!(cause(&console(FORMS[1], small)), None, "{length}");
    }
    assert_eq!(
        cause(&(console(FORMS[0], falling(150)) + &console(FORMS[0], falling(5)))),
        None
    );
}

#[test]
fn a_nan_that_the_trainer_hides_is_found_and_an_overflow_is_no_fault() {
    let with_norms = |norms: &[&str]| {
        let lines = norms
            .iter()
            .enumerate()
            .map(|(step, norm)| format!("{{'loss': 0.0, 'grad_norm': {norm}, 'step': {step}}}\n"));
        cause(&lines.collect::<String>())
    };
    assert_eq!(
        with_norms(&["1.0", "nan", "nan", "nan", "nan"]).as_deref(),
        Some("not_finite")
    );
    assert_eq!(with_norms(&["1.0", "inf", "nan"]), None);
    assert_eq!(with_norms(&["nan"; 16]), None);

    let counted = "iteration 151/ 9000 | loss scale: 1.0 | number of skipped iterations:   1 | number of nan iterations:   1 |\n";
    assert_eq!(
        cause(&(console(FORMS[0], falling(150)) + counted)).as_deref(),
        Some("not_finite")
    );
}

#[test]
fn a_rank_is_blamed_only_if_another_was_good_in_the_same_step() {
    let culprits = |first_nan: [u32; 2], last_step: [u32; 2]| {
        let mut text = String::new();
        for step in 0..20 {
            for rank in (0..2).filter(|rank| step <= last_step[*rank]) {
                let loss = if step >= first_nan[rank] { "nan" } else { "2.0" };
                text += &format!("step {step} rank {rank} loss {loss}\n");
            }
        }
        diagnose(&text).unwrap().culprits
    };
    assert_eq!(culprits([11, 10], [19, 19]), [1]);
    assert_eq!(culprits([99, 10], [19, 19]), [1]);
    assert_eq!(culprits([10, 10], [19, 19]), [0; 0]);
    assert_eq!(
        culprits([10, 10], [9, 10]),
        [0; 0],
        "rank 0 has not printed that step yet"
    );
}
