package kernels

import "github.com/safednn/safednn/internal/op"

func (b *builder) batchNorm(*op.Key) { b.fail("no batch norm kernel") }

func (b *builder) groupNorm(*op.Key) { b.fail("no group norm kernel") }
