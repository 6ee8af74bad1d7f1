package kernels

import "github.com/safednn/safednn/internal/op"

func (b *builder) conv(*op.Key) { b.fail("no convolution kernel") }

func (l *Library) specializedConv(*op.Key) []Variant { return nil }
