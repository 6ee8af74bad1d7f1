#include "textflag.h"

// func returnAddresses(pcs *[siteDepth]uintptr)
// It follows frame pointers only upwards and within the goroutine's stack, so a C frame ends the walk.
// No stack moves while assembly runs.
TEXT ·returnAddresses(SB), NOSPLIT|NOFRAME, $0-8
	MOVQ pcs+0(FP), DI
	MOVQ (TLS), DX
	MOVQ 8(DX), DX  // the top of the stack, at an offset that cgo fixes too
	SUBQ $16, DX
	MOVQ SP, BX     // below the next frame
	MOVQ BP, SI
	XORL CX, CX
walk:
	XORL AX, AX
	CMPQ SI, BX
	JLS  store
	CMPQ SI, DX
	JHI  store
	MOVQ 8(SI), AX
	MOVQ SI, BX
	MOVQ (SI), SI
store:
	MOVQ AX, (DI)(CX*8)
	INCQ CX
	CMPQ CX, $24    // siteDepth
	JLT  walk
	RET
