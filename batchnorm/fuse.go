package batchnorm

// WithReLU returns a layer that shares l's parameters and ends in a fused ReLU. It is l if that already does.
func (l *Layer) WithReLU() *Layer {
	if l == nil || l.cfg.ReLU {
		return l
	}
	fused := *l
	fused.cfg.ReLU = true
	return &fused
}
