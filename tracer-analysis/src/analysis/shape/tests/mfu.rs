use super::jobs::{Program, job};
use crate::analysis::shape::Mfu;
use crate::analysis::{FlopsSource, Peak};
use crate::model::{Category, MILLISECOND, Slice, Track, key, name};

/// Half of what an Ascend910B3 can do in the 1 ms of a kernel.
const FLOPS: i64 = 147_456_000_000;

fn cube_kernel(program: &mut Program) -> &mut Slice {
    let kernel = program.kernel("MatMulV2");
    kernel.set(key::KERNEL_TYPE, name!("KERNEL_AICORE"));
    kernel
}

/// Adds a slice of 1 ms on the host.
fn on_host<'a>(program: &'a mut Program, category: Category, name: &str) -> &'a mut Slice {
    let thread = Track::Thread {
        id: 1,
        name: name!("main"),
    };
    program.push(category, name, thread)
}

fn mfu(chips: [&str; 2], program: impl Fn(&mut Program)) -> Option<Mfu> {
    let mut ranks = job(2, program);
    for (rank, chip) in ranks.iter_mut().zip(chips) {
        rank.rank.chip.name = Some(chip.into());
    }
    Mfu::of(&ranks)
}

fn permille(mfu: &Mfu) -> Option<f64> {
    mfu.utilisation().map(|share| (1e3 * share).round())
}

#[test]
fn the_flops_are_divided_by_the_whole_step_and_the_peak() {
    let program = |program: &mut Program| {
        cube_kernel(program).set(key::FLOPS, FLOPS);
        program.kernel("Add");
    };
    let known = mfu(["Ascend910B3"; 2], program).unwrap();
    assert_eq!((permille(&known), known.is_lower_bound()), (Some(250.0), false));

    for chips in [["Ascend910B"; 2], ["Ascend910B3", "Ascend910B1"]] {
        let mut unknown = mfu(chips, program).unwrap();
        assert_eq!(permille(&unknown), None);
        unknown.peak = Some(Peak::Given(147.456e12));
        assert_eq!(permille(&unknown), Some(500.0));
    }
}

#[test]
fn cube_kernels_without_flops_make_it_a_lower_bound() {
    let without_flops = |program: &mut Program| {
        cube_kernel(program);
    };
    assert_eq!(mfu(["910B3"; 2], without_flops), None);
    let half_known = mfu(["910B3"; 2], |program| {
        without_flops(program);
        cube_kernel(program).set(key::FLOPS, FLOPS);
    })
    .unwrap();
    assert_eq!(
        (half_known.counted_share, half_known.is_lower_bound()),
        (Some(0.5), true)
    );
}

#[test]
fn of_several_sources_only_the_fullest_counts() {
    let with_range_of = |flops: i64| {
        let program = |program: &mut Program| {
            let operator = on_host(program, Category::Framework, "aten::mm");
            operator.set(key::FLOPS, FLOPS);
            operator.set(key::DEVICE_TIME, MILLISECOND);
            cube_kernel(program);
            on_host(program, Category::Marker, &format!("{flops}-torch.mm"))
                .set(key::DOMAIN, name!("mfu_flops"));
            on_host(program, Category::Marker, "900000000000000-of another domain");
        };
        let mfu = mfu(["910B3"; 2], program).unwrap();
        (mfu.source, permille(&mfu), mfu.is_lower_bound())
    };
    assert_eq!(
        with_range_of(FLOPS / 2),
        (FlopsSource::Operators, Some(125.0), false)
    );
    assert_eq!(with_range_of(2 * FLOPS), (FlopsSource::Ranges, Some(250.0), true));
}
