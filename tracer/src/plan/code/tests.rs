use super::sites::{FunctionSites, choose_with};
use super::{aarch64, x86_64};

fn x86(code: &[u8]) -> Result<FunctionSites, &'static str> {
    choose_with(x86_64::decode, code, true)
}

fn arm(words: &[u32]) -> Result<FunctionSites, &'static str> {
    choose_with(
        aarch64::decode,
        &words
            .iter()
            .flat_map(|word| word.to_le_bytes())
            .collect::<Vec<_>>(),
        true,
    )
}

#[test]
fn x86_exits_are_found_and_a_return_byte_in_an_operand_or_in_data_is_not() {
    let code = [
        &[0xf3, 0x0f, 0x1e, 0xfa][..],   //  0 endbr64
        &[0x53],                         //  4 push rbx
        &[0xb8, 0xc3, 0xc3, 0xc3, 0xc3], //  5 mov eax, ...
        &[0x5b, 0x74, 0x02],             // 10 pop rbx; je 15
        &[0xc3, 0xc3],                   // 13 ret; data
        &[0xe9, 0x00, 0x10, 0x00, 0x00], // 15 jmp far away
    ];
    assert_eq!(
        x86(&code.concat()),
        Ok(FunctionSites {
            entry: 4,
            returns: vec![13],
            jumps: vec![15],
            ..FunctionSites::default()
        })
    );
}

#[test]
fn an_x86_entry_moves_to_an_emulated_instruction_only_past_those_that_keep_the_arguments() {
    // test rdi, rdi; mov r10, rsi; push rbx
    assert_eq!(
        x86_64::first_emulated_instruction(&[0x48, 0x85, 0xff, 0x49, 0x89, 0xf2, 0x53]),
        Some(6)
    );
    // mov edi, esi; push rbx   and   sub rsp, 8; push rbx
    assert_eq!(x86_64::first_emulated_instruction(&[0x89, 0xf7, 0x53]), None);
    assert_eq!(
        x86_64::first_emulated_instruction(&[0x48, 0x83, 0xec, 0x08, 0x53]),
        None
    );
}

#[test]
fn an_x86_indirect_jump_is_an_exit_once_the_frame_is_gone() {
    // To rax, to r11, through an object's table, and through the offset table.
    for jump in [
        &[0xff, 0xe0][..],
        &[0x41, 0xff, 0xe3],
        &[0xff, 0x60, 0x20],
        &[0xff, 0x25, 0, 1, 0, 0],
    ] {
        // pop rbx; leave; add rsp, 8; sub rsp, -128
        for epilogue in [
            &[0x5b][..],
            &[0xc9],
            &[0x48, 0x83, 0xc4, 0x08],
            &[0x48, 0x83, 0xec, 0x80],
        ] {
            let sites = x86(&[&[0x53], epilogue, jump].concat()).unwrap();
            assert_eq!(
                sites.jumps,
                [1 + epilogue.len() as u64],
                "{epilogue:x?} {jump:x?}"
            );
        }
        // push rbx; sub rsp, 8; push rbx and a call, after an argument is popped
        for prologue in [
            &[0x53][..],
            &[0x48, 0x83, 0xec, 0x08],
            &[0x53, 0x50, 0x58, 0xff, 0xd0],
        ] {
            let sites = x86(&[prologue, jump].concat()).unwrap();
            assert_eq!(
                sites,
                FunctionSites {
                    has_jump_table: true,
                    ..FunctionSites::default()
                }
            );
        }
    }
}

#[test]
fn an_x86_jump_with_a_prefix_that_the_kernel_refuses_is_not_probed() {
    // nop; notrack jmp rax
    assert_eq!(x86(&[0x90, 0x3e, 0xff, 0xe0]), Ok(FunctionSites::default()));
}

#[test]
fn an_aarch64_jump_to_any_register_is_an_exit_once_the_frame_is_gone() {
    // stp x29, x30, [sp, -16]!; str x30, [sp, -16]!; sub sp, sp, 16; sub sp, sp, x12
    let prologues = [0xa9bf_7bfd, 0xf81f_0ffe, 0xd100_43ff, 0xcb2c_63ff];
    // ldp x29, x30, [sp], 16; ldr x30, [sp], 16; add sp, sp, 16; add sp, sp, x12; mov sp, x29; addvl sp, sp, 1
    let epilogues = [
        0xa8c1_7bfd,
        0xf841_07fe,
        0x9100_43ff,
        0x8b2c_63ff,
        0x9100_03bf,
        0x043f_503f,
    ];
    for (prologue, register) in prologues.into_iter().zip([16, 1, 3, 17]) {
        let nop = 0xd503_201f;
        let jump = 0xd61f_0000 | register << 5;
        for epilogue in epilogues {
            assert_eq!(
                arm(&[nop, prologue, epilogue, jump]).unwrap().jumps,
                [12],
                "{epilogue:x}"
            );
        }
        assert_eq!(
            arm(&[nop, prologue, jump]),
            Ok(FunctionSites {
                has_jump_table: true,
                ..FunctionSites::default()
            })
        );
    }
}

#[test]
fn a_forwarder_has_an_entry_and_no_exit_of_its_own() {
    assert_eq!(x86(&[0xe9, 0x00, 0x10, 0x00, 0x00]), Ok(FunctionSites::default()));
    assert_eq!(arm(&[0x1400_0400]), Ok(FunctionSites::default()));
}

#[test]
fn a_function_that_loops_to_its_start_is_refused() {
    assert!(
        x86(&[0x53, 0x5b, 0x75, 0xfc, 0xc3])
            .unwrap_err()
            .contains("loops back")
    );
}

#[test]
fn a_vector_instruction_is_not_probed() {
    assert!(
        x86(&[0xc5, 0xfe, 0x7f, 0x07, 0xc3])
            .unwrap_err()
            .contains("not known to be safe")
    );
}

#[test]
fn aarch64_exits_are_found() {
    // bti c; stp x29, x30, [sp, -16]!; ldp x29, x30, [sp], 16; cbz w0, +8; ret; b far away
    let code = [
        0xd503_245f,
        0xa9bf_7bfd,
        0xa8c1_7bfd,
        0x3400_0040,
        0xd65f_03c0,
        0x1400_0400,
    ];
    assert_eq!(
        arm(&code),
        Ok(FunctionSites {
            entry: 4,
            returns: vec![16],
            jumps: vec![20],
            ..FunctionSites::default()
        })
    );
}

#[test]
fn an_aarch64_literal_load_is_never_probed() {
    // ldr w0, ldr x0, ldrsw x0, prfm and ldr q0, each from a literal.
    for load in [0x1800_0040, 0x5800_0040, 0x9800_0040, 0xd800_0040, 0x9c00_0040] {
        assert!(arm(&[load, 0xd65f_03c0]).is_err());
        assert_eq!(arm(&[0xd503_245f, load, 0xd65f_03c0]).unwrap().entry, 0);
    }
}

proptest::proptest! {
    #![proptest_config(crate::testing::seeded(2000))]

    #[test]
    fn whatever_the_bytes_only_safe_instructions_are_chosen(code in proptest::collection::vec(0..=255u8, 0..64)) {
        for decode in [x86_64::decode, aarch64::decode] {
            let Ok(sites) = choose_with(decode, &code, true) else { continue };
            for offset in [&[sites.entry][..], &sites.returns, &sites.jumps].concat() {
                proptest::prop_assert!(decode(&code, offset).is_some_and(|instruction| instruction.is_safe));
            }
        }
    }
}

#[test]
fn an_authenticated_return_is_not_probed() {
    assert_eq!(arm(&[0xd503_233f, 0xd65f_0bff]), Ok(FunctionSites::default()));
}
