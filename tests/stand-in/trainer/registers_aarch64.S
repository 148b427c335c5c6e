// The aarch64 half of registers.h.
#include "trainer/registers.h"

#define SAVED_GENERAL 16
#define SAVED_FLOATS 96
#define SAVED_AFTER 160
#define SAVED_FPCR 168
#define FRAME 176

#define FIRST_31 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, \
    27, 28, 29, 30
#define CALLEE_SAVED 19, 20, 21, 22, 23, 24, 25, 26, 27, 28

    .arch_extension sve
    .text

    .macro enter_frame
    stp x29, x30, [sp, -FRAME]!
    .cfi_def_cfa_offset FRAME
    .cfi_rel_offset x29, 0
    .cfi_rel_offset x30, 8
    mov x29, sp
    .irp n, CALLEE_SAVED
    str x\n, [sp, SAVED_GENERAL + 8 * (\n - 19)]
    .cfi_rel_offset x\n, SAVED_GENERAL + 8 * (\n - 19)
    .endr
    .irp n, 8, 9, 10, 11, 12, 13, 14, 15
    str d\n, [sp, SAVED_FLOATS + 8 * (\n - 8)]
    .endr
    .endm

    .macro leave_frame
    .irp n, 8, 9, 10, 11, 12, 13, 14, 15
    ldr d\n, [sp, SAVED_FLOATS + 8 * (\n - 8)]
    .endr
    .irp n, CALLEE_SAVED
    ldr x\n, [sp, SAVED_GENERAL + 8 * (\n - 19)]
    .cfi_restore x\n
    .endr
    ldp x29, x30, [sp], FRAME
    .cfi_restore x29
    .cfi_restore x30
    .cfi_def_cfa_offset 0
    ret
    .endm

    .globl call_with_registers
    .hidden call_with_registers
    .type call_with_registers, %function
call_with_registers:
    .cfi_startproc
    enter_frame
    mrs x9, fpcr
    stp x1, x9, [sp, SAVED_AFTER]

    .irp n, CALLEE_SAVED
    ldr x\n, [x0, REGISTERS_GENERAL + 8 * (\n - 19)]
    .endr
    ldr x9, [x0, REGISTERS_CONTROL]
    msr fpcr, x9
    .irp n, FIRST_31, 31
    ldr q\n, [x0, REGISTERS_VECTORS + 16 * \n]
    .endr

    mov x16, x2
    ldr x4, [x3, 32]
    ldp x0, x1, [x3]
    ldp x2, x3, [x3, 16]
    blr x16

    ldp x1, x10, [sp, SAVED_AFTER]
    .irp n, CALLEE_SAVED
    str x\n, [x1, REGISTERS_GENERAL + 8 * (\n - 19)]
    .endr
    mrs x9, fpcr
    str x9, [x1, REGISTERS_CONTROL]
    .irp n, FIRST_31, 31
    str q\n, [x1, REGISTERS_VECTORS + 16 * \n]
    .endr
    msr fpcr, x10
    leave_frame
    .cfi_endproc
    .size call_with_registers, . - call_with_registers

    .globl churn
    .hidden churn
    .type churn, %function
churn:
    .cfi_startproc
    // Each round is run twice, so that it undoes itself.
    lsl x0, x0, 1
    .irp n, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17
    mov x\n, x19
    .endr
.Lchurn_neon:
    .irp n, FIRST_31
    eor v\n\().16b, v\n\().16b, v31.16b
    .endr
    subs x0, x0, 1
    b.ne .Lchurn_neon
    .irp n, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17
    eor x\n, x\n, x19
    orr x0, x0, x\n
    .endr
    ret
    .cfi_endproc
    .size churn, . - churn

    .globl churn_sve
    .hidden churn_sve
    .type churn_sve, %function
churn_sve:
    .cfi_startproc
    enter_frame
    lsl x2, x2, 1
    .irp n, FIRST_31, 31
    ldr z\n, [x0, \n, mul vl]
    .endr
.Lchurn_sve:
    .irp n, FIRST_31
    eor z\n\().d, z\n\().d, z31.d
    .endr
    subs x2, x2, 1
    b.ne .Lchurn_sve
    .irp n, FIRST_31, 31
    str z\n, [x1, \n, mul vl]
    .endr
    leave_frame
    .cfi_endproc
    .size churn_sve, . - churn_sve

    .section .note.GNU-stack, "", %progbits
