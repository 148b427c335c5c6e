// The x86-64 half of registers.h.
#include "trainer/registers.h"

#define SAVED_AFTER 8
#define SAVED_HAS_AVX 16
#define SAVED_MXCSR 24
#define FRAME 40

    .text

    .globl call_with_registers
    .hidden call_with_registers
    .type call_with_registers, @function
call_with_registers:
    .cfi_startproc
    .irp register, rbx, rbp, r12, r13, r14, r15
    push %\register
    .cfi_adjust_cfa_offset 8
    .cfi_rel_offset %\register, 0
    .endr
    sub $FRAME, %rsp
    .cfi_adjust_cfa_offset FRAME
    mov %rsi, SAVED_AFTER(%rsp)
    mov %r8b, SAVED_HAS_AVX(%rsp)
    stmxcsr SAVED_MXCSR(%rsp)

    .set word, 0
    .rept RED_ZONE_WORDS
    mov REGISTERS_RED_ZONE + 8 * word(%rdi), %rax
    mov %rax, -128 + 8 * word(%rsp)
    .set word, word + 1
    .endr
    .set word, 0
    .irp register, rbx, rbp, r12, r13, r14, r15
    mov REGISTERS_GENERAL + 8 * word(%rdi), %\register
    .set word, word + 1
    .endr
    ldmxcsr REGISTERS_CONTROL(%rdi)
    test %r8b, %r8b
    jz .Lload_sse
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    vmovups REGISTERS_VECTORS + 32 * \n(%rdi), %ymm\n
    .endr
    jmp .Lcall
.Lload_sse:
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movups REGISTERS_VECTORS + 32 * \n(%rdi), %xmm\n
    .endr

.Lcall:
    mov %rdx, %r11
    mov 0(%rcx), %rdi
    mov 8(%rcx), %rsi
    mov 16(%rcx), %rdx
    mov 32(%rcx), %r8
    mov 24(%rcx), %rcx
    call *%r11

    mov SAVED_AFTER(%rsp), %rdi
    .set word, 0
    .rept RED_ZONE_WORDS
    mov -128 + 8 * word(%rsp), %rcx
    mov %rcx, REGISTERS_RED_ZONE + 8 * word(%rdi)
    .set word, word + 1
    .endr
    .set word, 0
    .irp register, rbx, rbp, r12, r13, r14, r15
    mov %\register, REGISTERS_GENERAL + 8 * word(%rdi)
    .set word, word + 1
    .endr
    stmxcsr REGISTERS_CONTROL(%rdi)
    cmpb $0, SAVED_HAS_AVX(%rsp)
    je .Lstore_sse
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    vmovups %ymm\n, REGISTERS_VECTORS + 32 * \n(%rdi)
    .endr
    vzeroupper
    jmp .Lreturn
.Lstore_sse:
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movups %xmm\n, REGISTERS_VECTORS + 32 * \n(%rdi)
    .endr

.Lreturn:
    ldmxcsr SAVED_MXCSR(%rsp)
    add $FRAME, %rsp
    .cfi_adjust_cfa_offset -FRAME
    .irp register, r15, r14, r13, r12, rbp, rbx
    pop %\register
    .cfi_adjust_cfa_offset -8
    .cfi_restore %\register
    .endr
    ret
    .cfi_endproc
    .size call_with_registers, . - call_with_registers

    .globl churn
    .hidden churn
    .type churn, @function
churn:
    .cfi_startproc
    // Each round is run twice, so that it undoes itself.
    add %rdi, %rdi
    .irp register, rax, rcx, rdx, r8, r9, r10, r11
    mov %rbx, %\register
    .endr
    test %sil, %sil
    jz .Lchurn_sse
    .p2align 5
.Lchurn_avx:
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14
    vxorps %ymm15, %ymm\n, %ymm\n
    .endr
    dec %rdi
    jnz .Lchurn_avx
    jmp .Lcompare
.Lchurn_sse:
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14
    xorps %xmm15, %xmm\n
    .endr
    dec %rdi
    jnz .Lchurn_sse
.Lcompare:
    xor %rbx, %rax
    .irp register, rcx, rdx, r8, r9, r10, r11
    xor %rbx, %\register
    or %\register, %rax
    .endr
    ret
    .cfi_endproc
    .size churn, . - churn

    .section .note.GNU-stack, "", @progbits
