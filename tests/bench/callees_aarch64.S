// Two functions that return their argument, with the prologues that compilers emit without and with
// -mbranch-protection=bti. The labels mark where the floor's probes go.

.macro callee name, landing_pad
    .globl \name, \name\()_body, \name\()_exit
    .hidden \name\()_body, \name\()_exit
    .type \name, %function
    .p2align 6
\name:
    .cfi_startproc
    \landing_pad
\name\()_body:
    stp x29, x30, [sp, -16]!
    .cfi_adjust_cfa_offset 16
    ldp x29, x30, [sp], 16
    .cfi_adjust_cfa_offset -16
\name\()_exit:
    ret
    .cfi_endproc
    .size \name, . - \name
.endm

    .text
    callee plain_callee
    callee padded_callee, "bti c"

    .section .note.GNU-stack, "", %progbits
