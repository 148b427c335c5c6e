// Two functions that return their argument, with the prologues that compilers emit without and with
// -fcf-protection. The labels mark where the floor's probes go.

.macro callee name, landing_pad
    .globl \name, \name\()_body, \name\()_exit
    .hidden \name\()_body, \name\()_exit
    .type \name, @function
    .p2align 6
\name:
    .cfi_startproc
    \landing_pad
\name\()_body:
    push %rbx
    .cfi_adjust_cfa_offset 8
    mov %rdi, %rax
    pop %rbx
    .cfi_adjust_cfa_offset -8
\name\()_exit:
    ret
    .cfi_endproc
    .size \name, . - \name
.endm

    .text
    callee plain_callee
    callee padded_callee, endbr64

    .section .note.GNU-stack, "", @progbits
